"""The queue, callers who leave, long requests and failures, on a server whose passes the test controls."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from typesafe_sdk import RetryPolicy, TypeSafeClient, TypeSafeInternalServerError, TypeSafeRateLimitError

from kev_bench import soak
from tests.server.harness import ANSWER, NOUL, TICKET, client_of, refusal, state_of

PASS_TOKENS = 128
COMPUTED = "kev_computed_tokens_total"


def enqueue(server, state):
    """Send a request and wait until the engine has it. Returns its connection."""
    queued, connection = server.metric("kev_queue_requests"), server.connect()
    server.send(connection, ANSWER, {"state": state, "questions": NOUL})
    server.wait_until(lambda: server.metric("kev_queue_requests") > queued)
    return connection


def impatient(server):
    return TypeSafeClient(base_url=server.url, api_key="unused", retry=RetryPolicy(max_retries=0))


def test_full_queue_gives_429_and_work_leaves_with_its_caller(rigged):
    (rigged.rig / "hold").touch()
    computed = rigged.metric(COMPUTED)
    callers = [enqueue(rigged, state_of(4000, letter)) for letter in "abc"]
    with client_of(rigged) as client:
        response = client.post(ANSWER, json={"state": state_of(4000), "questions": NOUL})
        assert "queue is full" in refusal(response, 429)
        assert 100 <= int(response.headers["retry-after-ms"]) <= 10_000 and int(response.headers["retry-after"]) >= 1
        with impatient(rigged) as sdk, pytest.raises(TypeSafeRateLimitError):
            sdk.system_one(state_of(4000), NOUL)

        for connection in callers:
            connection.close()
        rigged.wait_until(lambda: rigged.metric("kev_queue_tokens") == 0)
        (rigged.rig / "hold").unlink()
        tokens = client.post(ANSWER, json=TICKET).json()["usage"]["input_tokens"]
    assert rigged.metric(COMPUTED) - computed <= PASS_TOKENS + tokens  # only the pass that had begun
    assert rigged.metric("kev_requests_total", status="499") >= 2


def test_request_larger_than_the_queue_does_not_shut_out_tickets(rigged):
    (rigged.rig / "hold").touch()
    document, ticket = enqueue(rigged, state_of(12_000, "c")), enqueue(rigged, "A ticket.")
    document.close()
    (rigged.rig / "hold").unlink()
    assert ticket.getresponse().status == 200
    ticket.close()


def test_large_permutes_do_not_shut_out_tickets(rigged):
    (rigged.rig / "hold").touch()
    question = {"type": "choice", "instructions": state_of(4000), "criteria": dict.fromkeys("abcdef")}
    permute = {"request": {"state": "", "questions": {"q": question}}, "question": "q", "n_perm": 64}
    callers, refused = [rigged.connect() for _ in range(6)], rigged.metric("kev_requests_total", status="429")
    for connection in callers:
        rigged.send(connection, ANSWER + "/permute", permute)
    rigged.wait_until(lambda: rigged.metric("kev_requests_total", status="429") == refused + 3)
    tickets = [enqueue(rigged, f"Ticket {number}.") for number in range(10)]
    (rigged.rig / "hold").unlink()
    assert [ticket.getresponse().status for ticket in tickets] == [200] * 10
    assert rigged.metric("kev_queue_requests") == 3  # the permutes are still running
    for connection in (*callers, *tickets):
        connection.close()


def test_state_that_needs_15_seconds_is_answered_by_the_default_sdk_and_computed_once(rigged):
    (rigged.rig / "seconds").write_text("0.75")
    computed, gave_up = rigged.metric(COMPUTED), rigged.metric("kev_requests_total", status="499")
    with TypeSafeClient(base_url=rigged.url, api_key="unused") as sdk, ThreadPoolExecutor() as pool:
        began = time.monotonic()
        document = pool.submit(sdk.system_one, state_of(20 * PASS_TOKENS - 40, "e"), NOUL)
        rigged.wait_until(lambda: rigged.metric(COMPUTED) > computed)

        # Passes are held while it is sent, so that they can be counted however slow this machine is.
        (rigged.rig / "hold").touch()
        rigged.wait_until((rigged.rig / "hold-seen").exists)
        connection, passes = enqueue(rigged, "A ticket."), rigged.metric("kev_batch_tokens_count")
        (rigged.rig / "hold").unlink()
        ticket = json.load(connection.getresponse())
        assert rigged.metric("kev_batch_tokens_count") - passes <= 2  # one chunk, and its own
        connection.close()

        tokens = document.result().usage.input_tokens + ticket["usage"]["input_tokens"]
    assert time.monotonic() - began > 15
    assert rigged.metric("kev_requests_total", status="499") > gave_up
    assert rigged.metric(COMPUTED) - computed == tokens


def test_request_that_exhausts_memory_fails_alone(rigged):
    (rigged.rig / "no-memory").touch()
    with impatient(rigged) as sdk:
        with pytest.raises(TypeSafeInternalServerError, match="Out of memory"):
            sdk.system_one("A ticket.", NOUL)
        (rigged.rig / "no-memory").unlink()
        assert sdk.system_one("A ticket.", NOUL).answers


def test_fault_of_our_own_is_logged_without_its_text(rigged):
    (rigged.rig / "bug").write_text("words of the request")
    with client_of(rigged) as client:
        response = client.post(ANSWER, json=TICKET)
    assert "words of the request" not in refusal(response, 500) + rigged.log
    assert f"id={response.headers['x-typesafe-request-id']} failed with KeyError" in rigged.log


def test_short_soak(smallest):
    report = soak.soak(smallest, clients=16, requests=200)
    assert (report["answered"], report["dropped"], report["queued_at_end"]) == (180, 20, 0)
    assert report["worst_distance"] <= soak.TOLERANCE and report["requests_per_pass"] > 1
    assert set(report["statuses"]) == {"200", "499"}
    spoilt = {"worst_distance": soak.distance({"p": 0.5}, {"p": 0.5002}), "queued_at_end": 1}
    assert (
        len(soak.faults(spoilt | {"peak_mb_by_quarter": {"outside_mlx": [100, 110, 120, 130], "mlx_peak": [40] * 4}}))
        == 3
    )
