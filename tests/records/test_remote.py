import threading
import time
from contextlib import closing

import pytest

from kev_mlx.clients.client import Reply
from kev_mlx.clients.connection import ATTEMPTS
from kev_mlx.clients.remote import READ_AHEAD, RemoteModel
from kev_mlx.errors import KevError
from kev_mlx.protocol.request import Request
from tests.evaluation.material import labelled, respond


def requests(count):
    return [Request.parse(labelled(f"ticket {index}")) for index in range(count)]


def ask(url, count=1, **options):
    with closing(RemoteModel(url, **options)) as client:
        return list(client.answer(requests(count)))


def test_replies_keep_their_order_while_a_bounded_number_overlap(server):
    together, running, most = threading.Barrier(3, timeout=20), set(), []

    def overlap(body):
        running.add(body["state"])
        most.append(len(running))
        together.wait()
        running.remove(body["state"])

    server.interfere = overlap
    replies = ask(server.url, 30, concurrency=3)
    assert [reply.response for reply in replies] == [respond(request.model_dump()) for request in requests(30)]
    assert max(most) == 3


def test_it_reads_only_a_little_ahead(server):
    unread = iter(requests(100))
    with closing(RemoteModel(server.url, concurrency=1)) as client, closing(client.answer(unread)) as replies:
        next(replies)
    assert len(list(unread)) == 100 - READ_AHEAD


@pytest.mark.parametrize("suffix", ["/", "/v1", "/v1/systemone"])
def test_labels_stay_here_and_the_key_and_model_are_sent(server, suffix):
    ask(server.url + suffix, key="secret\n")
    [body] = server.bodies
    assert (set(body), body["model"], server.keys) == ({"model", "state", "questions"}, "jev-latest", {"Bearer secret"})
    assert body["questions"]["urgent"] == {"type": "noul"}


@pytest.mark.parametrize("headers", [{"retry-after": "0.2"}, {"retry-after-ms": "200", "retry-after": "9999"}])
def test_a_retry_waits_as_long_as_the_server_asks(server, headers):
    times = []
    server.interfere = lambda body: times.append(time.monotonic()) or (len(times) == 1 and (429, headers, "busy"))
    assert isinstance(ask(server.url)[0], Reply)
    assert times[1] - times[0] >= 0.2


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((422, {}, "too \x1b[31mlong"), "answered 422: too  [31mlong"),
        ((500, {}, "failed"), "answered 500"),
        ((200, {}, '{"answers": {}}'), "no answer to 'team'"),
        ((200, {}, '{"answers": {"team": {"probabilities": {"billing": 1}}}}'), "each of its options"),
    ],
)
def test_a_fault_of_one_request_spares_the_others(server, reply, cause):
    server.interfere = lambda body: body["state"] == "ticket 1" and reply
    first, second, third = ask(server.url, 3)
    assert (type(first), type(third)) == (Reply, Reply)
    assert cause in str(second)


@pytest.mark.parametrize(
    ("reply", "cause", "sent"),
    [
        ((401, {}, "no"), "TYPESAFE_API_KEY", 1),
        ((503, {}, "down"), "answered 503", ATTEMPTS),
        ((500, {}, "broken"), "answered 500", 2 * ATTEMPTS),
        ((429, {"retry-after": "86400"}, "quota"), "answered 429: quota", 1),
        ((307, {"location": "/elsewhere"}, ""), "answered 307", 1),
        ((200, {}, "<html>"), "does not answer in JSON", 1),
    ],
)
def test_a_fault_of_the_server_stops_the_run(server, reply, cause, sent):
    server.interfere = lambda body: reply
    with pytest.raises(KevError, match=cause):
        ask(server.url)
    assert len(server.bodies) == sent


def test_a_server_that_has_gone_is_named_without_its_password(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(KevError, match=f"No answer from {server.url}:"):
        ask(server.url.replace("//", "//user:password@"))


def test_a_bad_address_or_key_is_refused(server):
    with pytest.raises(KevError, match="must be a server's address"):
        RemoteModel(server.url.removeprefix("http://"))
    with pytest.raises(KevError, match="API key holds"):
        RemoteModel(server.url, key="a\nb")
