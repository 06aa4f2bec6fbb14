"""`kev-mlx service`, with a fake `launchctl` and a home folder of the test's own."""

import os
import plistlib
import socket
import stat
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from kev_bench.server_process import KEV_MLX
from kev_mlx.cli import app
from kev_mlx.errors import KevError
from kev_server.launchd import LaunchAgent
from tests.server.harness import ANSWER, KEY, TICKET, client_of

DOMAIN = f"gui/{os.getuid()}"
TARGET = f"{DOMAIN}/local.kev-mlx"
# It takes only the forms in launchctl(1). Like the real one, it lists a job for a moment after `bootout`.
LAUNCHCTL = f"""#!/bin/sh
cd "$HOME"
echo "$1" >> calls
case "$*" in
  "print {TARGET}") [ -e loaded ] || rm leaving 2>/dev/null || exit 113 ;;
  "bootout {TARGET}") mv loaded leaving || exit 3 ;;
  "enable {TARGET}") ;;
  "bootstrap {DOMAIN} $HOME/Library/LaunchAgents/local.kev-mlx.plist")
    [ ! -e no-desktop ] || {{ echo "Bootstrap failed: 125: Domain does not support specified action" >&2; exit 125; }}
    [ -f "$3" ] && [ ! -e loaded ] && [ ! -e leaving ] && touch loaded || exit 5 ;;
  *) exit 64 ;;
esac
"""
DOCUMENTED_TYPES = {  # in launchd.plist(5)
    "Label": str,
    "ProgramArguments": list,
    "EnvironmentVariables": dict,
    "KeepAlive": bool,
    "ProcessType": str,
    "ExitTimeOut": int,
    "StandardOutPath": str,
    "StandardErrorPath": str,
}


@pytest.fixture
def home(tmp_path, monkeypatch):
    home = tmp_path / "Ann & Bo"
    (home / "bin").mkdir(parents=True)
    (home / "bin" / "launchctl").write_text(LAUNCHCTL)
    (home / "bin" / "launchctl").chmod(0o755)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("PATH", f"{home / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setattr(sys, "argv", list(KEV_MLX))
    monkeypatch.chdir(home)
    return home


@pytest.fixture
def port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def service(*arguments):
    result = CliRunner().invoke(app, ["service", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def job():
    return plistlib.loads(LaunchAgent().plist.read_bytes())


def changes(home):
    return [call for call in (home / "calls").read_text().split() if call != "print"]


def test_installed_job_runs_as_launchd_would_run_it(home, port, converted, monkeypatch, start):
    (home / "triage").symlink_to(converted["qwen2-lora"])
    for name, value in {"KEV_API_KEY": KEY, "KEV_DATE_FACTS": "1", "HF_TOKEN": "hub-secret"}.items():
        monkeypatch.setenv(name, value)
    options = "--model", "triage", "--model", "demo", "--dtype", "float32", "--port", port
    assert f"http://127.0.0.1:{port}, with a key" in service("install", *options)
    monkeypatch.delenv("KEV_API_KEY")
    agent, (program, command, *arguments), variables = (
        LaunchAgent(),
        job()["ProgramArguments"],
        job()["EnvironmentVariables"],
    )
    assert {key: type(value) for key, value in job().items()} == DOCUMENTED_TYPES
    assert (job()["Label"], job()["KeepAlive"], job()["ProcessType"]) == (agent.plist.stem, True, "Interactive")
    assert Path(program).is_absolute() and command == "serve" and "--keep-alive=900.0" in arguments
    assert changes(home) == ["enable", "bootstrap"]
    readable = [file for file in home.rglob("*") if file.is_file() and KEY.encode() in file.read_bytes()]
    assert readable == [agent.key_file] and stat.S_IMODE(agent.key_file.stat().st_mode) == 0o600
    assert b"hub-secret" not in agent.plist.read_bytes() and not agent.plist.stat().st_mode & 0o022

    with pytest.raises(KevError, match=r"No answer from .* its log is .*kev-mlx\.log"):
        service("status")
    monkeypatch.chdir("/")
    bare = ("env", "-i", *(f"{name}={value}" for name, value in variables.items()), f"HOME={home}", program)
    server = start(*arguments, command=bare).ready()
    with client_of(server) as client:
        assert client.post(ANSWER, json=TICKET).status_code == 401
        client.headers["authorization"] = f"Bearer {KEY}"
        assert client.post(ANSWER, json=TICKET).headers["x-kev-model"] == "triage"
        assert client.get("/v1/models").json()["models"][0]["date_facts"]
    rows = [line.split() for line in service("status").splitlines()]
    assert ["triage", "loaded", "float32", "1", "0"] in rows and ["demo", "loaded", "float32", "0", "0"] in rows
    monkeypatch.chdir(home)
    service("install", *options)  # its own port is no obstacle


def test_installing_again_replaces_the_job_and_keeps_the_key(home, port, monkeypatch):
    monkeypatch.setenv("KEV_API_KEY", KEY)
    service("install", "--model", "demo", "--port", port)
    monkeypatch.delenv("KEV_API_KEY")
    service("install", "--model", "demo", "--port", port, "--keep-alive", "60")
    assert "--keep-alive=60.0" in job()["ProgramArguments"] and LaunchAgent().key == KEY
    assert LaunchAgent().key_for(f"http://localhost:{port}/") == KEY
    assert LaunchAgent().key_for(f"http://127.0.0.1:{port + 1}") is None
    assert "with no key" in service("install", "--model", "demo", "--port", port, "--no-key")
    assert changes(home) == ["enable", "bootstrap", *["bootout", "enable", "bootstrap"] * 2]


def test_damaged_job_can_be_replaced(home, port):
    LaunchAgent().plist.parent.mkdir(parents=True)
    LaunchAgent().plist.write_text("<?xml version='1.0'?><plist><dict>")
    (home / "loaded").touch()
    assert f":{port}" in service("install", "--model", "demo", "--port", port)


def written_by_hand(home, port, key):
    """A running job in the form that kev-mlx 0.1.0's manual gave."""
    arguments = ["kev-mlx", "serve", "--model", "4b", "--port", str(port)]
    earlier = {"Label": "local.kev-mlx", "ProgramArguments": arguments, "EnvironmentVariables": {"KEV_API_KEY": key}}
    LaunchAgent().plist.parent.mkdir(parents=True)
    LaunchAgent().plist.write_bytes(plistlib.dumps(earlier))
    (home / "loaded").touch()


@pytest.mark.parametrize("key", [KEY, ""])
def test_job_written_by_hand_hands_over_its_key_and_its_port(home, port, key):
    written_by_hand(home, port, key)
    with socket.create_server(("127.0.0.1", port)):
        service("install", "--model", "demo", "--port", port)
    agent = LaunchAgent()
    assert agent.key == (key or None) and KEY.encode() not in agent.plist.read_bytes()
    assert (f"--key-file={agent.key_file}" in job()["ProgramArguments"]) == bool(key)


@pytest.mark.parametrize("loss", ["damaged plist", "deleted key file"])
def test_job_whose_key_is_lost_does_not_come_back_open(home, port, loss):
    agent, install = LaunchAgent(), ("install", "--model", "demo", "--port", port)
    written_by_hand(home, port, KEY)
    if loss == "damaged plist":
        agent.plist.write_bytes(agent.plist.read_bytes().replace(KEY.encode(), b"this&that"))
    else:
        service(*install)
        agent.key_file.unlink()
    before = agent.plist.read_bytes()
    with pytest.raises(KevError, match="Set KEV_API_KEY, or add --no-key"):
        service(*install)
    assert agent.plist.read_bytes() == before and (home / "loaded").exists()
    assert "with no key" in service(*install, "--no-key")


def test_uninstall_removes_the_job_and_the_key(home, port, monkeypatch):
    monkeypatch.setenv("KEV_API_KEY", KEY)
    service("install", "--model", "demo", "--port", port)
    assert "removed" in service("uninstall")
    assert not any(path.exists() for path in (LaunchAgent().plist, LaunchAgent().key_file, home / "loaded"))
    assert "not installed" in service("uninstall") and changes(home).count("bootout") == 1


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--model 4bb", "Did you mean 4b"),
        ("--model bin", "head.pt"),
        ("--model demo --host 0.0.0.0", "Set KEV_API_KEY"),
        ("--model demo --dtype half", "dtype cannot be"),
        ("--model demo --port {busy}", "is in use"),
    ],
)
def test_bad_install_leaves_the_earlier_one_alone(home, port, options, words):
    service("install", "--model", "demo", "--port", port)
    before = job()
    with socket.create_server(("127.0.0.1", 0)) as busy, pytest.raises(KevError, match=words):
        service("install", *options.format(busy=busy.getsockname()[1]).split())
    assert job() == before and changes(home) == ["enable", "bootstrap"]


def test_launchds_refusal_and_its_absence_are_explained(home, port, monkeypatch):
    (home / "no-desktop").touch()
    with pytest.raises(KevError, match=r"Bootstrap failed: 125.*logged in"):
        service("install", "--model", "demo", "--port", port)
    monkeypatch.setenv("PATH", str(home))
    with pytest.raises(KevError, match="needs macOS"):
        service("install", "--model", "demo", "--port", port)


def test_status_of_any_server(home, server, keyed, monkeypatch):
    assert "qwen3-lora" in (said := service("status", "--url", server.url)) and "MB resident" in said
    with pytest.raises(KevError, match="needs its key"):
        service("status", "--url", keyed.url)
    monkeypatch.setenv("KEV_API_KEY", KEY)
    assert "is ready" in service("status", "--url", keyed.url)
    with pytest.raises(KevError, match="no System One server"):
        service("status", "--url", f"{server.url}/elsewhere")


def test_status_while_loading_and_once_unloaded(home, start_rigged, tmp_path):
    (tmp_path / "loading").touch()
    server = start_rigged("--keep-alive", "0").listening()
    with pytest.raises(KevError, match="is loading"):
        service("status", "--url", server.url)
    (tmp_path / "loading").unlink()
    server.wait_until(lambda: "Unloaded" in server.log)
    assert "unloaded" in service("status", "--url", server.url) and server.metric("kev_model_loads_total") == 1
