"""The key, foreign hosts and origins, and CORS. Every name here is only a header sent to our own loopback server."""

import socket

import pytest
from starlette.responses import Response
from starlette.testclient import TestClient

from kev_server.access import Guard
from kev_server.config import Access, Address
from tests.server.harness import ANSWER, KEY, PAGE_ORIGIN, TICKET, client_of, refusal

PREFLIGHT = {
    "access-control-request-method": "POST",
    "access-control-request-headers": "authorization,content-type,x-typesafe-sdk,x-typesafe-retry-count",
}


@pytest.fixture
def stranger(keyed):
    with client_of(keyed, headers={}) as client:
        yield client


@pytest.mark.parametrize("path", [ANSWER, "/v1/models", "/metrics", "/openapi.json", "/other", "/healthz/../metrics"])
def test_key_guards_everything_else(stranger, path):
    response = stranger.get(path)
    assert "KEV_API_KEY" in refusal(response, 401)
    assert response.headers["www-authenticate"] == "Bearer"


@pytest.mark.parametrize("path", ["/healthz", "/", "/playground/main.js"])
def test_health_and_page_need_no_key(stranger, path):
    assert stranger.get(path).status_code == 200


@pytest.mark.parametrize(
    "sent", [KEY, f"Bearer {KEY}x", f"Bearer {KEY[:-1]}", "Bearer", "Bearer clé".encode(), b"\xff"]
)
def test_wrong_key_is_refused(stranger, sent):
    assert refusal(stranger.post(ANSWER, json=TICKET, headers={"authorization": sent}), 401)


def test_with_the_key_any_host_name_works(keyed):
    with client_of(keyed) as client:
        assert client.post(ANSWER, json=TICKET, headers={"host": "kev.example.com"}).status_code == 200
    assert KEY not in keyed.log


@pytest.mark.parametrize("host", ["example.com", "localhost.example.com", "127.0.0.1.example.com:80", "192.0.2.1", "["])
def test_foreign_host_is_refused(client, host):
    assert "KEV_API_KEY" in refusal(client.get("/v1/models", headers={"host": host}), 403)


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:8009", "127.0.0.1:1", "[::1]:8009"])
def test_own_host_and_origin_pass(client, host):
    assert client.get("/v1/models", headers={"host": host, "origin": f"http://{host}"}).status_code == 200


@pytest.mark.parametrize("origin", ["https://example.com", "null", "http://127.0.0.1:1", PAGE_ORIGIN + ".example.net"])
def test_foreign_origin_is_refused(client, origin):
    response = client.post(ANSWER, json=TICKET, headers={"origin": origin})
    assert "--allow-origin" in refusal(response, 403)
    preflight = client.options(ANSWER, headers={"origin": origin, **PREFLIGHT})
    assert preflight.is_client_error
    assert "access-control-allow-origin" not in {*response.headers, *preflight.headers}


def test_listed_origin_gets_cors_even_on_a_401(client, stranger):
    preflight = stranger.options(ANSWER, headers={"origin": PAGE_ORIGIN, **PREFLIGHT})
    assert preflight.status_code == 200 and "x-typesafe-sdk" in preflight.headers["access-control-allow-headers"]
    for caller, status in ((client, 200), (stranger, 401)):
        response = caller.post(ANSWER, json=TICKET, headers={"origin": PAGE_ORIGIN})
        assert (response.status_code, response.headers["access-control-allow-origin"]) == (status, PAGE_ORIGIN)
        exposed = set(response.headers["access-control-expose-headers"].split(", "))
        assert {"x-typesafe-request-id", "retry-after-ms", "x-kev-model"} <= exposed


@pytest.mark.parametrize(
    ("host", "status"), [("192.0.2.1:8009", 200), (socket.gethostname(), 200), ("example.com", 403)]
)
def test_waiving_the_key_admits_addresses_and_the_machines_name(host, status):
    """In process, so that the tests never listen beyond loopback."""
    access = Access(address=Address("0.0.0.0", 0), no_key=True)
    assert TestClient(Guard(Response(), access, ())).get("/", headers={"host": host}).status_code == status
