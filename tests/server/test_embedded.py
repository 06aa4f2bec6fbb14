"""The server inside another program: mounted in its app, or as a client's transport."""

import asyncio
import gc
import os
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx2
import openai
import pytest
import typesafe_sdk as sdk
from prometheus_client import Counter
from pydantic import BaseModel
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Mount
from starlette.testclient import TestClient

import kev_mlx
from kev_server import create_app
from tests.server.harness import ANSWER, KEY, NOUL, TICKET, refusal


@pytest.fixture(scope="module")
def kev():
    with kev_mlx.load("demo") as kev:
        yield kev


def expected(kev, state=TICKET["state"], questions=TICKET["questions"]):
    return kev.decide(state, questions).model_dump()["answers"]


def assert_same(answers, others):
    assert answers["urgent"]["noul"] == pytest.approx(others["urgent"]["noul"], abs=1.0001e-4)
    assert answers["team"]["probabilities"] == pytest.approx(others["team"]["probabilities"], abs=1.0001e-4)


def test_app_stands_alone_through_lifespan_events(kev):
    with TestClient(create_app(kev), base_url="https://kev.example.com") as client:
        response = client.post(ANSWER, json=TICKET)
    assert_same(response.json()["answers"], expected(kev))
    assert (response.headers["x-kev-model"], response.headers["x-kev-fingerprint"]) == ("demo", kev.fingerprint)
    assert expected(kev)  # it is still the caller's


def test_mounted_app_keeps_its_guard_errors_and_metrics(kev):
    outer = Starlette(routes=[Mount("/kev", create_app({"triage": kev}, key=KEY))])
    with TestClient(outer) as client:
        assert [client.get(f"/kev/{path}").status_code for path in ("", "healthz", "metrics")] == [200, 200, 401]
        assert client.post("/kev/v1/decisions", json={}).json()["error"]["code"] == "invalid_api_key"
        client.headers["authorization"] = f"Bearer {KEY}"
        assert_same(client.post("/kev" + ANSWER, json=TICKET | {"model": "triage"}).json()["answers"], expected(kev))
        assert "The path is /kev/v1/systemone" in refusal(client.post("/kev/systemone"), 404)
        assert 'kev_requests_total{route="/v1/systemone",status="200"} 1' in client.get("/kev/metrics").text
        assert client.get("/kev/openapi.json").json()["servers"] == [{"url": "/kev"}]


def test_mounted_app_without_a_key_refuses_other_sites(kev):
    response = TestClient(create_app(kev)).post(ANSWER, json=TICKET, headers={"origin": "https://example.com"})
    assert "other sites" in refusal(response, 403)


def test_empty_key_does_not_open_the_app(kev):
    with pytest.raises(kev_mlx.KevError, match="key is empty"):
        create_app(kev, key="")


def test_middleware_that_replays_the_body_is_not_taken_for_a_caller_who_left(kev):
    inner = create_app(kev)

    async def outer(scope, receive, send):
        body = await Request(scope, receive).body()

        async def replay():
            return {"type": "http.request", "body": body}

        await inner(scope, replay, send)

    assert_same(TestClient(outer).post(ANSWER, json=TICKET).json()["answers"], expected(kev))


def test_outer_programs_own_metrics_are_left_as_they_are(kev):
    create_app(kev)
    [family] = Counter("orders", "Of the shop.", registry=None).collect()
    assert [sample.name for sample in family.samples] == ["orders_total", "orders_created"]


def test_model_whose_folder_is_gone_can_still_be_served(converted, tmp_path):
    folder = shutil.copytree(converted["qwen2-lora"], tmp_path / "triage")
    with kev_mlx.load(folder) as kev:
        shutil.rmtree(folder)
        assert TestClient(create_app(kev)).post(ANSWER, json=TICKET).headers["x-kev-model"] == "triage"


def test_one_transport_serves_every_client_without_a_connection(kev, monkeypatch):
    class Urgency(BaseModel):
        urgent: sdk.NoulAnswer

    class Triage(BaseModel):
        answers: Urgency

    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("It used the network"))
    transport, answers = kev.transport(), expected(kev)
    options = {"api_key": "unused", "transport": transport, "base_url": "http://127.0.0.1:9/gateway"}

    def ask(_):
        with sdk.TypeSafeClient(**options) as client:  # closing one client leaves the transport to the others
            return client.system_one(TICKET["state"], TICKET["questions"])

    async def ask_async():
        async with sdk.AsyncTypeSafeClient(**options) as client:
            calls = (client.system_one(TICKET["state"], TICKET["questions"]) for _ in range(3))
            return [ask(0), *await asyncio.gather(*calls)]  # a sync call inside a running loop, as in a notebook

    with ThreadPoolExecutor(3) as threads:
        for response in [*threads.map(ask, range(3)), *asyncio.run(ask_async()), *asyncio.run(ask_async())]:
            assert isinstance(response, sdk.SystemOneResponse) and response.request_id
            assert_same(response.model_dump()["answers"], answers)
    with sdk.TypeSafeClient(**options) as client:
        typed = client.system_one(TICKET["state"], TICKET["questions"], response_model=Triage)
        assert typed.answers.urgent.noul == pytest.approx(answers["urgent"]["noul"], abs=1.0001e-4)
        assert client.models.list().models[0].name == "kev-latest"
    other = openai.OpenAI(base_url="http://127.0.0.1:9/v1", api_key="x", http_client=httpx2.Client(transport=transport))
    question = {"type": "predicate", "instructions": "Late?"}
    [answer] = other.decisions.create(model="gpt-6-luna", input="Hi.", questions=[question]).answers
    assert answer.probability == expected(kev, "Hi.", NOUL)["q"]["noul"]


@pytest.mark.parametrize(
    ("call", "error"),
    [
        ({"model": "my_router"}, sdk.TypeSafeNotFoundError),
        ({"state": "a b " * 70_000}, sdk.TypeSafeBadRequestError),
        ({"state": {"photo": sdk.Image(b"\x89PNG\r\n\x1a\n")}}, sdk.TypeSafeUnprocessableEntityError),
    ],
)
def test_transport_raises_the_servers_errors(kev, call, error):
    client = sdk.TypeSafeClient(base_url="http://127.0.0.1:9", api_key="unused", transport=kev.transport())
    with pytest.raises(error):
        client.system_one(**TICKET | call)


def test_transport_in_a_forked_child_fails_instead_of_hanging(kev, monkeypatch):
    client = httpx2.Client(transport=kev.transport())
    with monkeypatch.context() as patch, pytest.raises(kev_mlx.KevError, match="forked"):
        patch.setattr(os, "getpid", lambda: -1)
        client.post(f"http://localhost{ANSWER}", json=TICKET)


def test_dropped_transport_ends_its_thread(kev):
    before = set(threading.enumerate())
    transport = kev.transport()
    [thread] = set(threading.enumerate()) - before
    del transport
    gc.collect()
    thread.join(30)
    assert not thread.is_alive()
