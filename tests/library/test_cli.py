import json
import os
import pty
import subprocess
import sys
from pathlib import Path

import pytest
from typer.main import get_command

from kev_mlx import KevError
from kev_mlx.cli import app, main
from kev_mlx.machine import require_mlx
from tests.support import golden

CASE = golden.cases("qwen3-lora")["noul-minimal"]
MODEL = ["--model", str(golden.checkpoint_folder("qwen3-lora")), "--base", str(golden.base_folder("qwen3-lora"))]
MODEL += ["--dtype", "float32"]
PROGRAM = Path(sys.executable).with_name("kev-mlx")


@pytest.fixture
def ask(monkeypatch, capsys):
    """Runs `kev-mlx ask`, and returns the response or the one error message."""

    def run(*arguments):
        model = [] if {"--model", "--dtype"} & {*arguments} else MODEL
        monkeypatch.setattr(sys, "argv", ["kev-mlx", "ask", *model, *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code or json.loads(capsys.readouterr().out)

    return run


def test_a_request_on_standard_input_is_answered_as_json():
    result = subprocess.run([PROGRAM, "ask", *MODEL, "-"], input=json.dumps(CASE["request"]).encode(), stdout=-1)
    assert json.loads(result.stdout) | {"latency_ms": 0} == CASE["response"]


@pytest.mark.parametrize("start", ["", "\ufeff"])
@pytest.mark.parametrize("ending", ["", "\n", "\r\n"])
def test_files_as_editors_save_them_give_the_same_answer(ask, tmp_path, start, ending):
    (tmp_path / "request").write_bytes((start + json.dumps(CASE["request"]) + ending).encode())
    (tmp_path / "state").write_bytes((start + CASE["request"]["state"] + ending).encode())
    for response in (ask(tmp_path / "request"), ask(tmp_path / "state", "--noul", "Is this about billing?")):
        assert list(response["answers"].values()) == list(CASE["response"]["answers"].values())


def test_questions_from_options(ask):
    answers = ask("--state", "x", "--choice", "Team? | a | b", "--score", "Mood?|low|mid|high")["answers"]
    assert list(answers["Team?"]["probabilities"]) == ["a", "b"]
    assert list(answers["Mood?"]["legend"].values()) == ["low", "mid", "high"]


@pytest.mark.parametrize(
    ("content", "arguments", "message"),
    [
        (b'{"state": ', [], "Not valid JSON"),
        (b"[" * 100_000, [], "nested too deeply"),
        (b'{"state": "x"}', [], "questions: Field required"),
        ("{}".encode("utf-16"), [], "not UTF-8"),
        (None, [], "does not exist"),
        (b"x", ["--choice", "Team?"], "two or more different options"),
        (b"x", ["--choice", "Team?|a|a"], "two or more different options"),
        (b"x", ["--noul", "a", "--noul", "a"], "given twice"),
        (b"x", ["--state", "y"], "either a file"),
        (b"x", ["--noul", "a", "--dtype", "int8"], "dtype cannot be 'int8'"),
        (b"x", ["--noul", "a", "--model", "4B!"], "4b"),
    ],
    ids=lambda value: "",
)
def test_a_mistake_gets_one_message(ask, tmp_path, content, arguments, message):
    if content is not None:
        (tmp_path / "input").write_bytes(content)
    assert message in ask(tmp_path / "input", *arguments)


def test_a_terminal_gets_bars_with_the_users_text_as_text():
    reader, terminal = pty.openpty()
    command = [PROGRAM, "ask", *MODEL, "--state", "x", "--choice", "[red]Team?|a\x1b]0;title\x07|[/b]"]
    subprocess.run(command, stdout=terminal, check=True, env=os.environ | {"COLUMNS": "100"})
    shown = os.read(reader, 10_000).decode()
    assert "[red]Team?" in shown and "[/b]" in shown and "█" in shown
    assert "\x1b]" not in shown


@pytest.mark.parametrize("command", get_command(app).commands.values(), ids=lambda command: command.name)
def test_every_command_has_an_example(command):
    assert f"kev-mlx {command.name}" in command.help


def test_help_imports_nothing_heavy():
    script = "import sys, kev_mlx.cli; print({'mlx', 'numpy', 'pydantic', 'rich', 'tokenizers'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


@pytest.mark.parametrize(("translated", "message"), [("1\n", "under Rosetta"), ("", "Intel Mac")])
def test_a_mac_that_cannot_run_mlx_is_told_why(monkeypatch, translated, message):
    monkeypatch.setattr("platform.system", lambda: "Darwin")
    monkeypatch.setattr("platform.machine", lambda: "x86_64")
    monkeypatch.setattr("subprocess.run", lambda command, **_: subprocess.CompletedProcess(command, 0, translated))
    with pytest.raises(KevError, match=message):
        require_mlx()
