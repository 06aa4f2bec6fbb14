"""What the server's tests share."""

import json
import os
import shutil
import sys
from pathlib import Path

import httpx2
import pytest

ROOT = Path(__file__).parents[2]
TICKET = json.loads((ROOT / "examples" / "ticket.json").read_text())
NOUL = {"q": {"type": "noul", "instructions": "Late?"}}
ANSWER = "/v1/systemone"
KEY = "fixture-key"
PAGE_ORIGIN = "https://app.example.com"
RIGGED = (sys.executable, str(Path(__file__).with_name("rigged.py")))


def client_of(server, **options):
    headers = {"authorization": f"Bearer {server.key}"} if server.key else {}
    return httpx2.Client(**{"base_url": server.url, "headers": headers, "timeout": 120, "trust_env": False} | options)


def state_of(tokens, letter="x"):
    """A state of about this many tokens: each digit is one. States with different letters share no prefix."""
    return letter + "7" * (tokens - 2)


def need(present, what):
    if present:
        return present
    if os.environ.get("CI") == "true" and sys.platform == "linux":
        pytest.fail(f"{what} is missing, and .ci/run should have installed it")
    return pytest.skip(f"{what} is not installed")


def program(name):
    return need(shutil.which(name), name)


def refusal(response, status):
    """The message of an error, once its status, shape and headers are checked."""
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/json"
    assert response.headers["x-typesafe-request-id"]
    detail = response.json()["detail"]
    if status != 422:
        assert list(detail) == ["error_type", "message"]
        return detail["message"]
    assert all(list(problem) == ["loc", "msg", "type"] and problem["loc"][0] == "body" for problem in detail)
    return "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in detail)
