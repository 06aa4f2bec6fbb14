"""Starting, stopping and dying."""

import json
import os
import pty
import signal
import socket
import subprocess
import time

import httpx2
import psutil
import pytest
from typesafe_sdk import TypeSafeClient

from kev_bench.server_process import KEV_MLX
from tests.server.harness import ANSWER, TICKET, client_of, refusal
from tests.support import golden


def failure_of(server):
    assert server.process.wait(60) == 1
    [message] = server.log.splitlines()
    return message


@pytest.fixture
def hub():
    """A mock Hub that nothing may connect to."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield listener.getsockname()[1]
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


@pytest.mark.parametrize(
    ("arguments", "env", "words"),
    [
        ("--port {port}", {}, "is in use"),
        ("--model 4bb", {}, "Did you mean 4b?"),
        ("--host 0.0.0.0", {}, "Set KEV_API_KEY"),
        ("--allow-origin *", {}, "--allow-origin cannot be '*'"),
        ("--no-key", {"KEV_API_KEY": "k"}, "Remove one"),
        ("", {"KEV_API_KEY": "clé"}, "only ASCII"),
        ("", {"KEV_TEMPERATURE": "-1"}, "KEV_TEMPERATURE cannot be"),
        ("--key-file /dev/null", {}, "holds no key"),
        ("--dtype half", {}, "dtype cannot be 'half'"),
    ],
)
def test_bad_start_gets_one_message_before_any_download(start, hub, arguments, env, words):
    env = env | {"HF_ENDPOINT": f"http://127.0.0.1:{hub}"}
    with socket.create_server(("127.0.0.1", 0)) as busy:
        arguments = arguments.format(port=busy.getsockname()[1]).split()
        assert words in failure_of(start("--model", "0.8b", *arguments, env=env))


def test_damaged_model_ends_the_server(start, tmp_path):
    (tmp_path / "head.pt").write_text("not a checkpoint")
    server = start("--model", tmp_path)
    assert server.process.wait(60) == 1
    assert "head.pt" in server.log.splitlines()[-1] and "Traceback" not in server.log


def test_upstreams_flag_with_a_base_bits_and_orders(start):
    model, base = golden.checkpoint_folder("qwen3-lora"), golden.base_folder("qwen3-lora")
    with client_of(start("--run", model, "--base", base, "--bits", "8", "--orders", "4").ready()) as client:
        cards = client.get("/v1/models").json()["models"]
        assert [(card["name"], card["bits"], card["orders"]) for card in cards] == [
            ("kev-latest", 8, 4),
            ("jev-latest", 8, 4),
        ]
        response = client.post(ANSWER, json=TICKET, headers={"origin": str(client.base_url)})
        assert response.status_code == 200 and "access-control-allow-origin" not in response.headers


def test_503_while_loading_and_sigterm_drains(start_rigged, tmp_path):
    (tmp_path / "loading").touch()
    server = start_rigged().listening()
    with client_of(server) as client:
        for response in (client.post(ANSWER, json=TICKET), client.get("/v1/models")):
            assert "loading" in refusal(response, 503) and int(response.headers["retry-after-ms"]) > 0
        health = client.get("/healthz")
        assert (health.status_code, health.json()) == (503, {"status": "loading"})
        assert client.get("/").status_code == 200
        (tmp_path / "loading").unlink()
        server.ready()
        assert client.get("/healthz").json() == {"status": "ok"}

        (tmp_path / "hold").touch()
        waiting = server.connect()
        server.send(waiting, ANSWER, TICKET)
        server.wait_until(lambda: server.metric("kev_queue_requests"))
        server.process.terminate()
        server.wait_until(lambda: "Stopping" in server.log)
        with pytest.raises(httpx2.TransportError):
            server.wait_until(lambda: client.get("/healthz").status_code != 503)
    (tmp_path / "hold").unlink()
    assert waiting.getresponse().status == 200
    assert server.process.wait(60) == 0 and "Traceback" not in server.log


def test_ctrl_c_while_loading_stops_quietly(start_rigged, tmp_path):
    (tmp_path / "loading").touch()
    server = start_rigged()
    server.wait_until((tmp_path / "loading-seen").exists)
    server.process.send_signal(signal.SIGINT)
    (tmp_path / "loading").unlink()
    assert server.process.wait(60) == 130 and "Traceback" not in server.log and "Ready" not in server.log


def test_dead_worker_is_reported_and_ends_the_process(start_rigged, tmp_path):
    server = start_rigged().ready()
    (tmp_path / "die").write_text("the GPU fell over")
    with client_of(server) as client:
        assert "GPU" not in refusal(client.post(ANSWER, json=TICKET), 503)
        health = client.get("/healthz")
    assert (health.status_code, health.json()) == (503, {"status": "failed"})
    assert server.process.wait(60) == 1 and "the GPU fell over" in server.log


def test_stuck_worker_ends_the_process(start_rigged, tmp_path):
    server = start_rigged(RIG_STUCK_SECONDS="1").ready()
    (tmp_path / "hold").touch()
    waiting = server.connect()
    server.send(waiting, ANSWER, TICKET)
    assert server.process.wait(60) == 1 and "stuck" in server.log
    waiting.close()


def test_sighup_reloads_even_while_starting_and_an_idle_model_unloads(start_rigged, tmp_path):
    (tmp_path / "loading").touch()
    server = start_rigged("--keep-alive", "0").listening()
    server.process.send_signal(signal.SIGHUP)
    (tmp_path / "loading").unlink()
    server.wait_until(lambda: server.metric("kev_model_loads_total") == 2 and not server.metric("kev_model_loaded"))
    with TypeSafeClient(base_url=server.url, api_key="unused") as sdk:
        assert sdk.system_one(**TICKET).answers
    server.process.send_signal(signal.SIGHUP)
    server.wait_until(lambda: server.metric("kev_model_loads_total") == 4)
    assert "Unloaded qwen2-lora" in server.log and "Traceback" not in server.log
    server.process.terminate()
    assert server.process.wait(60) == 0


def test_closing_its_terminal_stops_the_server(smallest):
    terminal, its_end = pty.openpty()
    with subprocess.Popen([*KEV_MLX, "serve", "--port", "0", *smallest], stderr=its_end) as server:
        try:
            os.close(its_end)
            with open(terminal, "rb", buffering=0) as screen:  # noqa: PTH123
                assert any(b"Ready on" in line for line in screen)
            server.send_signal(signal.SIGHUP)  # as the shell does
            assert server.wait(60) in (0, 120)  # 120 is Python's, for a standard stream that it cannot flush
        finally:
            server.kill()


def test_terminal_that_closes_after_its_signal_stops_a_server_that_logs_to_a_file(smallest, tmp_path):
    (terminal, its_end), log = pty.openpty(), tmp_path / "log"
    command = [*KEV_MLX, "serve", "--port", "0", *smallest]

    def wait_for(words):
        while words not in log.read_text():
            assert server.poll() is None
            time.sleep(0.05)

    with log.open("w") as file, subprocess.Popen(command, stdin=its_end, stdout=file, stderr=file) as server:
        try:
            os.close(its_end)
            wait_for("Ready on")
            server.send_signal(signal.SIGHUP)
            wait_for("Loaded qwen2-lora")
            os.close(terminal)
            assert server.wait(60) == 0
        finally:
            server.kill()


def test_clients_that_stall_are_dropped_and_cannot_keep_it_from_stopping(start_rigged):
    server = start_rigged(RIG_CONNECTION_SECONDS="1.5").ready()
    address = "127.0.0.1", server.port
    many_long_ids = {f"{number:01000}": {"type": "noul"} for number in range(200)}
    body = json.dumps({"state": "", "questions": many_long_ids}).encode()
    request = b"POST /v1/systemone HTTP/1.1\r\nhost: localhost\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)

    def is_dropped(connection, trickle):
        try:
            connection.send(trickle)
            return not connection.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            return False
        except ConnectionError:
            return True

    def leave_a_response_unread():
        answered, connection = server.metric("kev_input_tokens_total"), socket.socket()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        connection.connect(address)
        connection.sendall(request)
        server.wait_until(lambda: server.metric("kev_input_tokens_total") > answered)
        return connection

    with socket.create_connection(address) as silent, socket.create_connection(address) as trickling:
        trickling.send(b"GET /healthz HTTP/1.1\r\nx: ")
        server.wait_until(lambda: is_dropped(silent, b""), seconds=30)
        server.wait_until(lambda: is_dropped(trickling, b"x"), seconds=30)
    with leave_a_response_unread() as deaf:
        process = psutil.Process(server.process.pid)
        peers = lambda: [connection.raddr for connection in process.net_connections()]  # noqa: E731
        server.wait_until(lambda: deaf.getsockname() not in peers(), seconds=30)
        assert 0 < len(b"".join(iter(lambda: deaf.recv(2**16), b""))) < len(body)
    with leave_a_response_unread():
        server.process.terminate()
        assert server.process.wait(30) == 0
