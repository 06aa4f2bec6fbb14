"""Replicas behind the real Caddy, with the Caddyfile that ships."""

import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx2
from typesafe_sdk import RetryPolicy, TypeSafeClient

from tests.server.harness import KEY, NOUL, RIGGED, ROOT, program

REPLAYS_SINCE = (2, 11, 2)


@contextmanager
def caddy_before(replicas, folder):
    """Its address, and whether it can send a POST twice. An older one leaves that to the SDK's retries."""
    caddy = program("caddy")
    version = subprocess.run([caddy, "version"], capture_output=True, text=True, check=True).stdout
    replays = tuple(map(int, re.search(r"(\d+)\.(\d+)\.(\d+)", version).groups())) >= REPLAYS_SINCE
    config = (ROOT / "server" / "deploy" / "Caddyfile").read_text()
    if not replays:
        config = re.sub(r"request_buffers .*|lb_try_.*", "", config)
    (folder / "Caddyfile").write_text(config)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    env = {
        **dict.fromkeys(["HOME", "XDG_DATA_HOME", "XDG_CONFIG_HOME"], str(folder)),
        "KEV_ADDRESS": f":{port}",
        "KEV_REPLICAS": " ".join(f"127.0.0.1:{replica.port}" for replica in replicas),
    }
    with subprocess.Popen([caddy, "run", "--config", "Caddyfile"], cwd=folder, env=os.environ | env) as process:
        try:
            yield f"http://127.0.0.1:{port}", replays
        finally:
            process.kill()


def healthy(url):
    with suppress(httpx2.TransportError):
        return httpx2.get(url + "/healthz", trust_env=False).is_success
    return False


def test_no_request_is_lost_when_one_of_three_replicas_is_killed(start, smallest, tmp_path):
    program("caddy")
    env = {"KEV_API_KEY": KEY, "KEV_REMEMBERED_ANSWERS": "0"}  # or a request would need no pass to be held in
    victim = start(*smallest, env=env | {"RIG": str(tmp_path)}, command=RIGGED)
    replicas = [victim, start(*smallest, env=env), start(*smallest, env=env)]
    with caddy_before([replica.ready() for replica in replicas], tmp_path) as (url, replays):
        victim.wait_until(lambda: healthy(url))
        retry = RetryPolicy(max_retries=0) if replays else None
        with TypeSafeClient(base_url=url, api_key=KEY, retry=retry, timeout=60) as sdk, ThreadPoolExecutor(12) as pool:

            def ask(number, **options):
                return sdk.system_one(f"Ticket {number % 10}.", NOUL, **options).answers["q"].noul

            expected = [ask(number, extra_headers={"X-Kev-Affinity": "one-customer"}) for number in range(10)]
            answered = [replica.metric("kev_requests_total", route="/v1/systemone") for replica in replicas]
            assert sorted(answered) == [0, 0, 10]

            (tmp_path / "hold").touch()  # so that it dies with requests in hand
            answers = pool.map(ask, range(200))
            victim.wait_until(lambda: victim.metric("kev_queue_requests") >= 6)
            victim.process.kill()
            assert all(abs(answer - expected[number % 10]) <= 1.0001e-4 for number, answer in enumerate(answers))
