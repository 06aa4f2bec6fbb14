"""Bodies, headers and errors."""

import asyncio
import gzip
import json
import re
import socket
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack

import psutil
import pytest
from starlette.requests import Request

from kev_mlx.errors import BusyError
from kev_server.body import MAX_BODY_BYTES, MAX_HELD_BYTES, SMALL_BODY_BYTES, BodyReader, zstd
from tests.server.harness import ANSWER, NOUL, TICKET, client_of, refusal

JSON = {"content-type": "application/json"}
SENT = json.dumps(TICKET).encode()
SECRET = "the-patient-is-called-Quince"


def with_state(state):
    return b'{"questions": %b, "state": %b}' % (json.dumps(NOUL).encode(), state)


@pytest.mark.parametrize(
    ("content", "headers"),
    [
        (zstd.compress(SENT), {"content-encoding": "zstd"}),
        (zstd.compress(SENT[:50]) + zstd.compress(SENT[50:]), {"content-encoding": "zstd"}),
        (zstd.compress(SENT + b" " * 100_000), {"content-encoding": "zstd"}),
        (gzip.compress(SENT, mtime=0), {"content-encoding": "GZIP"}),
        (SENT, {"content-type": "application/json; charset=utf-8"}),
        (b"\xef\xbb\xbf" + SENT.replace(b", ", b",\r\n").replace(b"today,\r\n", b"today, "), JSON),
        (SENT.ljust(MAX_BODY_BYTES), JSON),
        ([SENT[:50], SENT[50:]], JSON),
        (json.dumps(TICKET | {"note": '\\"[{' * 200_000}).encode(), JSON),
    ],
    ids=["zstd", "two-frames", "large-zstd", "gzip", "charset", "windows-file", "at-the-limit", "chunked", "brackets"],
)
def test_any_form_of_a_body_gets_the_same_answer(client, content, headers):
    response = client.post(ANSWER, content=content if isinstance(content, bytes) else iter(content), headers=headers)
    assert response.json()["answers"] == client.post(ANSWER, json=TICKET).json()["answers"]


REFUSED = {
    "brotli": (SENT, {"content-encoding": "br"}, 415, "zstd, gzip"),
    "not-zstd": (SENT, {"content-encoding": "zstd"}, 400, "not valid zstd"),
    "cut-zstd": (zstd.compress(SENT)[:-9], {"content-encoding": "zstd"}, 400, "not valid zstd"),
    "not-gzip": (SENT, {"content-encoding": "gzip"}, 400, "not valid gzip"),
    "damaged-gzip": (gzip.compress(SENT)[:10] + b"\xff" * 50, {"content-encoding": "gzip"}, 400, "not valid gzip"),
    "empty": (b"", JSON, 422, "Invalid JSON"),
    "array": (b"[]", JSON, 422, "dictionary"),
    "latin-1": (with_state(b'"caf\xe9"'), JSON, 400, "UTF-8"),
    "long-integer": (with_state(b"1" * 5000), JSON, 400, "4,300 digits"),
    "form": (SENT, {"content-type": "application/x-www-form-urlencoded"}, 422, "Content-Type: application/json"),
    "multipart": (b"--x--", {"content-type": "multipart/form-data; boundary=x"}, 422, "text only"),
    "assets": (json.dumps(TICKET | {"assets": {"a": {"data": "AA=="}}}), JSON, 422, "text only"),
    "images": (json.dumps(TICKET | {"images": ["AA=="]}), JSON, 422, "text only"),
    "box": ('{"state": "", "questions": {"dog": {"type": "box"}}}', JSON, 422, "questions.dog: A box question"),
    "list-as-type": ('{"state": "", "questions": {"q": {"type": []}}}', JSON, 422, "type must be"),
    "nan-and-invalid": ('{"state": NaN, "questions": NaN}', JSON, 422, "questions"),
    "nan": (with_state(b"NaN"), JSON, 422, "NaN"),
    "surrogate-id": (r'{"state": "", "questions": {"\ud800": {"type": "noul"}}}', JSON, 422, "questions"),
    "surrogate-model": (json.dumps(TICKET | {"model": "\ud800"}), JSON, 422, "model"),
    "surrogate-option": (
        r'{"state": "", "questions": {"q": {"type": "choice", "criteria": {"\udc00": 1}}}}',
        JSON,
        422,
        "questions.q",
    ),
}


@pytest.mark.parametrize(("content", "headers", "status", "words"), REFUSED.values(), ids=REFUSED)
def test_bad_body_is_refused_with_its_cause(client, content, headers, status, words):
    assert words in refusal(client.post(ANSWER, content=content, headers=headers), status)


def test_half_an_emoji_is_read_as_the_replacement_character(client):
    states = (rb'"\ud800"', b'"\xed\xa0\x80"', rb'"\ufffd"')
    escaped, raw, replaced = (client.post(ANSWER, content=with_state(state)).json()["answers"] for state in states)
    assert escaped == raw == replaced


def peak_memory(server):
    """Linux keeps the high-water mark. Elsewhere the present size must do."""
    if not psutil.LINUX:
        return psutil.Process(server.process.pid).memory_info().rss
    with open(f"/proc/{server.process.pid}/status") as status:  # noqa: PTH123
        return int(re.search(r"VmHWM:\s+(\d+)", status.read())[1]) * 1024


def test_oversized_input_is_refused_before_memory_is_spent(start, smallest):
    server = start(*smallest).ready()
    zeros, before = bytes(2**23), peak_memory(server)
    questions = {str(number): {"type": "noul"} for number in range(100_000)}
    oversized = [
        (zstd.compress(zeros) * 2048, {"content-encoding": "zstd"}, 413),  # 16 GiB
        (gzip.compress(zeros) * 200, {"content-encoding": "gzip"}, 413),
        (SENT.ljust(MAX_BODY_BYTES + 1), JSON, 413),
        (iter([zeros] * 8), JSON, 413),
        (with_state(b"[" * 100_000 + b"]" * 100_000), JSON, 422),
        (with_state(b'"%b"' % (b"7" * 4_000_000)), JSON, 400),
        (with_state(b"[" * 32 + b"0," * 2_000_000 + b"0" + b"]" * 32), JSON, 400),
        (json.dumps({"state": "", "questions": questions}), JSON, 422),
        (with_state(b"[" + b"[[[]]]," * 500_000 + b"0]"), JSON, 413),
    ]
    with client_of(server) as client:
        for number, (content, headers, status) in enumerate(oversized):
            assert "limit" in refusal(client.post(ANSWER, content=content, headers=headers), status)
            assert peak_memory(server) - before < 300e6, number
        question = {"type": "predicate", "instructions": ""} | dict.fromkeys(map(hex, range(300_000)), 0)
        assert client.post("/v1/decisions", json={"input": "", "questions": [question]}).status_code == 400
        assert client.post(ANSWER, json=TICKET).status_code == 200 and peak_memory(server) - before < 300e6


def test_longest_ids_and_questions_cost_little_and_a_ticket_is_answered_meanwhile(start):
    server = start("--model", "demo").ready()
    before, questions = peak_memory(server), {f"{number:04}" + "😀" * 1020: {"type": "noul"} for number in range(1000)}
    body = gzip.compress(json.dumps({"state": "", "questions": questions}, ensure_ascii=False).encode())
    with client_of(server) as client, ThreadPoolExecutor() as pool:
        large = pool.submit(client.post, ANSWER, content=body, headers={"content-encoding": "gzip"})
        server.wait_until(lambda: server.metric("kev_computed_tokens_total"))
        assert client.post(ANSWER, json=TICKET).is_success and not large.done()
        assert list(large.result().json()["answers"]) == list(questions)
        long = {"q": {"type": "noul", "instructions": " a7" * 30_000}}  # its keys have another size in each pass
        assert client.post(ANSWER, json={"state": "", "questions": long}).is_success
    assert peak_memory(server) - before < 300e6


def test_permute_that_would_repeat_megabytes_of_names_is_refused(client):
    question = {"type": "choice", "criteria": {" " * 40_000: None, "-" * 40_000: None}}
    permute = {"request": {"state": "", "questions": {"q": question}}, "question": "q", "n_perm": 64}
    assert "n_perm: The runs would repeat" in refusal(client.post(ANSWER + "/permute", json=permute), 422)


def test_declared_length_is_refused_unread(server):
    with socket.create_connection(("127.0.0.1", server.port), timeout=30) as connection:
        connection.sendall(b"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\ncontent-length: 9999999999\r\n\r\n")
        assert connection.recv(4096).startswith(b"HTTP/1.1 413")


def test_caller_that_closes_its_connections_still_reads_the_refusal(server):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with pytest.raises(urllib.error.HTTPError) as caught:
        opener.open(urllib.request.Request(server.url + ANSWER, bytes(10 * MAX_BODY_BYTES), JSON))
    with caught.value as response:
        assert json.load(response)["detail"]["error_type"] == "request_too_large"


def test_bodies_held_at_once_are_bounded_and_small_ones_pass():
    reader = BodyReader()

    def hold(size):
        async def receive():
            return {"type": "http.request", "body": bytes(size)}

        return reader.read(Request({"type": "http", "headers": []}, receive))

    async def fill():
        async with AsyncExitStack() as held:
            for size in [MAX_BODY_BYTES] * (MAX_HELD_BYTES // MAX_BODY_BYTES) + [SMALL_BODY_BYTES]:
                await held.enter_async_context(hold(size))
            with pytest.raises(BusyError):
                await held.enter_async_context(hold(SMALL_BODY_BYTES + 1))

    for _ in range(2):  # the second fits only if the first gave everything back
        asyncio.run(fill())


@pytest.mark.parametrize(("path", "status"), [(ANSWER, 405), ("/v1/models/", 404), ("/playground/x.js", 404)])
def test_routing_errors_are_json(client, path, status):
    assert refusal(client.get(path), status)


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("/systemone", "The path is /v1/systemone. Add /v1"),
        ("/decisions", "The path is /v1/decisions. Add /v1"),
        ("/v1/v1/systemone", "The path is /v1/systemone. Remove /v1"),
        ("/v1/chat/completions", "has /v1/systemone, "),
    ],
)
def test_wrong_base_url_is_told_the_right_path(client, path, advice):
    assert advice in refusal(client.post(path, json=TICKET), 404)


def test_compressed_bodies_count_at_their_full_size():
    reader, sent = BodyReader(), gzip.compress(bytes(MAX_BODY_BYTES))

    async def receive():
        return {"type": "http.request", "body": sent}

    async def fill():
        async with AsyncExitStack() as held:
            for _ in range(MAX_HELD_BYTES // MAX_BODY_BYTES + 1):
                request = Request({"type": "http", "headers": [(b"content-encoding", b"gzip")]}, receive)
                await held.enter_async_context(reader.read(request))

    with pytest.raises(BusyError):
        asyncio.run(fill())


def test_request_id_is_echoed_if_plain(client):
    def answer_to(sent):
        return client.get("/healthz", headers={"x-typesafe-request-id": sent}).headers["x-typesafe-request-id"]

    assert answer_to("req_1-a") == "req_1-a"
    for unfit in ("", "two words", "x" * 200, "é".encode()):
        assert re.fullmatch("[0-9a-f]{32}", answer_to(unfit))


def test_answer_reports_its_stages_cache_use_and_metrics(server, client):
    request = {"state": "Reported once, then again from the cache. " * 5, "questions": NOUL, "model": "qwen3-lora"}
    names = ("kev_input_tokens_total", "kev_cached_tokens_total", "kev_cache_hits_total", "kev_batch_requests_count")
    before = [server.metric(name, model="qwen3-lora") for name in names]
    first, second = (client.post(ANSWER, json=request) for _ in range(2))
    tokens, cached = first.json()["usage"]["input_tokens"], int(second.headers["x-kev-cached-tokens"])
    assert first.headers["x-kev-cached-tokens"] == "0" and tokens / 2 < cached < tokens
    stages = re.findall(r"(\w+);dur=\d+\.\d(?:, |$)", first.headers["server-timing"])
    assert stages == ["app", "tokenize", "queue", "model", "respond"]
    grown = [server.metric(name, model="qwen3-lora") - old for name, old in zip(names, before, strict=True)]
    assert grown == [2 * tokens, cached, 1, 2]
    assert server.metric("kev_stage_seconds_count", stage="queue") and server.metric("kev_cache_bytes")
    assert server.metric("kev_memory_bytes", kind="resident") > server.metric("kev_cache_bytes")
    [line] = [line for line in server.log.splitlines() if second.headers["x-typesafe-request-id"] in line]
    assert "POST /v1/systemone 200" in line and f"model=qwen3-lora tokens={tokens} cached={cached}" in line


def test_no_error_log_or_metric_repeats_the_text(server, client):
    invalid = [
        {"state": SECRET},
        {"state": SECRET, "questions": SECRET},
        {"state": SECRET, "questions": {"q": {"type": SECRET}}},
        {"state": SECRET, "questions": {"q": {"type": "score", "criteria": {SECRET: SECRET}}}},
        {"state": SECRET, "questions": NOUL, "model": f"kev-4b@{SECRET}"},
        {"state": SECRET, "questions": NOUL, "model": SECRET},
    ]
    responses = [client.post(ANSWER, json=request) for request in invalid]
    responses += [client.post(ANSWER, content=f'{{"{SECRET}'), client.get(f"/{SECRET}?{SECRET}")]
    assert all(response.is_client_error and SECRET not in response.text for response in responses)
    assert client.post(
        ANSWER, json={"state": SECRET, "model": f"jev-{SECRET}", "questions": {SECRET: NOUL["q"]}}
    ).is_success
    assert SECRET not in client.get("/metrics").text + server.log
