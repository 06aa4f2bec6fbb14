"""Other people's clients and test suites."""

import asyncio
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx2
import pytest
import typesafe_sdk as sdk

from tests.server.harness import ANSWER, KEY, TICKET, need, program

JS = Path(__file__).with_name("js")
STATE = {"subject": "Charged twice", "messages": ["Où est mon remboursement ? " * 50]}  # enough to be compressed
QUESTIONS = {
    "team": sdk.Choice(instructions="Which team?", criteria={"billing": "Money", "shipping": None}),
    "urgent": sdk.Noul(instructions="Is it urgent?", criteria={"true": "Today"}),
    "mood": sdk.Score(instructions="How upset?", criteria=["calm", {"level": "angry"}]),
}
PNG = b"\x89PNG\r\n\x1a\n" + bytes(2000)


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def tool(name):
    return Path(sys.executable).with_name(name)


@pytest.fixture(scope="module")
def expected(client):
    questions = {name: question.model_dump() for name, question in QUESTIONS.items()}
    return client.post(ANSWER, json={"state": STATE, "questions": questions}).json()["answers"]


def assert_matches(answers, expected):
    assert answers["team"]["choice"] == expected["team"]["choice"]
    assert answers["team"]["probabilities"] == pytest.approx(expected["team"]["probabilities"], abs=1.0001e-4)
    assert answers["urgent"]["noul"] == pytest.approx(expected["urgent"]["noul"], abs=1.0001e-4)
    assert answers["mood"]["score"] == pytest.approx(expected["mood"]["score"], abs=1.0001e-4)
    assert list(answers["mood"]["legend"].values()) == ["calm", {"level": "angry"}]


def test_python_sdk_needs_only_its_variables(server, expected, monkeypatch):
    monkeypatch.setenv("TYPESAFE_BASE_URL", server.url)
    monkeypatch.setenv("TYPESAFE_API_KEY", "any-word")
    sent = []
    with sdk.TypeSafeClient(http_client=httpx2.Client(event_hooks={"request": [sent.append]})) as client:
        response = client.system_one(STATE, QUESTIONS)
        assert [model.name for model in client.models.list().models][:2] == ["kev-latest", "jev-latest"]
    assert sent[0].headers["content-encoding"] == "zstd"
    assert response.model == "jev-latest" and len(response.request_id) == 32
    assert_matches(response.model_dump()["answers"], expected)


def test_async_python_sdk(keyed, expected):
    async def ask():
        async with sdk.AsyncTypeSafeClient(base_url=keyed.url, api_key=KEY, compression="zstd") as client:
            with pytest.raises(sdk.TypeSafeUnprocessableEntityError, match="box question"):
                await client.system_one("A dog.", {"dog": sdk.Box(instructions="Where?")})
            return await asyncio.gather(client.models.list(), *(client.system_one(STATE, QUESTIONS) for _ in range(4)))

    listing, *responses = asyncio.run(ask())
    assert listing.models[0].release_date.count("-") == 2
    for response in responses:
        assert_matches(response.model_dump()["answers"], expected)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        ({"extra_headers": {"content-encoding": "gzip"}}, sdk.TypeSafeBadRequestError, "not valid gzip"),
        ({"extra_headers": {"origin": "https://example.com"}}, sdk.TypeSafePermissionDeniedError, "--allow-origin"),
        ({"model": "kev-27b"}, sdk.TypeSafeNotFoundError, "qwen2-lora"),
        ({"state": "7" * 5_000_000}, sdk.TypeSafeAPIError, "4,194,304 bytes"),
        ({"state": "7" * 70_000}, sdk.TypeSafeBadRequestError, "65,536-token limit"),
        ({"state": {"photo": sdk.Image(PNG)}}, sdk.TypeSafeUnprocessableEntityError, "text only"),
        ({"questions": {"dog": sdk.Box(instructions="Where?")}}, sdk.TypeSafeUnprocessableEntityError, "dog"),
    ],
)
def test_python_sdk_raises_the_right_error(server, call, error, words):
    with (
        sdk.TypeSafeClient(base_url=server.url, api_key="unused") as client,
        pytest.raises(error, match=words) as caught,
    ):
        client.system_one(**TICKET | call)
    assert type(caught.value) is error and caught.value.request_id


def test_python_sdk_with_a_wrong_key(keyed):
    with (
        sdk.TypeSafeClient(base_url=keyed.url, api_key="wrong") as client,
        pytest.raises(sdk.TypeSafeAuthenticationError),
    ):
        client.models.list()


def test_javascript_sdk(server, keyed, rigged, expected):
    node = program("node")
    need((JS / "node_modules").is_dir(), "The JavaScript SDK (npm install, in tests/server/js)")
    (rigged.rig / "no-memory").touch()
    setup = {"state": STATE, "keyed": keyed.url, "rigged": rigged.url, "hold": str(rigged.rig / "hold")}
    env = os.environ | {"TYPESAFE_BASE_URL": server.url, "TYPESAFE_API_KEY": "any-word"}
    report = json.loads(run(node, JS / "calls.js", json.dumps(setup), env=env))
    assert_matches(report["answers"], expected)
    assert report["models"][:2] == ["kev-latest", "jev-latest"]
    assert report["errors"] == {
        "damaged": "BadRequestError",
        "key": "AuthenticationError",
        "origin": "PermissionDeniedError",
        "release": "NotFoundError",
        "box": "UnprocessableEntityError",
        "image": "UnprocessableEntityError",
        "memory": "InternalServerError",
        "busy": "RateLimitError",
    }


@pytest.mark.parametrize("with_key", [False, True])
def test_jevcompat(server, keyed, with_key, tmp_path):
    arguments = [keyed.url, "--key", KEY] if with_key else [server.url]
    run(tool("jevcompat"), "test", *arguments, "--json", tmp_path / "report.json")
    report = json.loads((tmp_path / "report.json").read_text(encoding="utf-8"))
    others = {result["id"]: result["status"] for result in report["results"] if result["status"] != "pass"}
    untested = ["auth.ignored-when-off"] if with_key else ["auth.bearer", "auth.missing", "auth.invalid"]
    assert others == {"response.extensions": "fail", **dict.fromkeys(untested, "skip")}  # upstream's latency_ms


def test_schemathesis_finds_no_fault(keyed, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = f"--checks {checks} --max-examples 15 --generation-deterministic --request-timeout 60 --no-color"
    key = ["--header", f"Authorization: Bearer {KEY}"]
    output = run(tool("schemathesis"), "run", f"{keyed.url}/openapi.json", *key, *options.split(), cwd=tmp_path)
    assert "Tested: 7" in output


def test_trained_checkpoint_gives_its_recorded_answers_and_then_its_memory(start, shared, stand_in):
    def lines(path):
        return [json.loads(line) for line in path.read_text(encoding="utf-8").splitlines()]

    def ask(record):
        return client.system_one(record["state"], record["questions"]).answers

    records, recorded = lines(shared / "data" / "test.jsonl"), lines(shared / "trained" / "expected-test.jsonl")
    server = start("--model", stand_in.model, "--base", stand_in.base, "--dtype=float32", "--keep-alive=2").ready()
    with (
        sdk.TypeSafeClient(base_url=server.url, api_key="unused", timeout=600) as client,
        ThreadPoolExecutor(8) as pool,
    ):
        replies = list(pool.map(ask, records))
    loaded, weights = (server.metric("kev_memory_bytes", kind=kind) for kind in ("resident", "mlx_active"))
    server.wait_until(lambda: loaded - server.metric("kev_memory_bytes", kind="resident") >= weights > 4e8)
    worst, right = 0, []
    for record, answers, expected in zip(records, replies, recorded, strict=True):
        for name, answer in answers.items():
            found = {False: 1 - answer.noul, True: answer.noul} if answer.type == "noul" else answer.probabilities
            worst = max(worst, *(abs(p - q) for p, q in zip(found.values(), expected[name], strict=True)))
            right.append(max(found, key=found.get) == record["questions"][name]["label"])
    assert worst <= 2e-4 and (len(right), round(sum(right) / len(right), 4)) == (570, 0.9456)
