import json

import pytest
from typer.main import get_command

from kev_mlx.cli import app
from tests.evaluation.material import EXAMPLES, respond


@pytest.fixture
def ask(run, server):
    return lambda *arguments, **expected: run("ask", "--state", "Late.", "--url", server.url, *arguments, **expected)


def test_a_file_of_questions_goes_to_a_server(ask, server):
    response = json.loads(ask("--questions", EXAMPLES / "questions.json", "--noul", "Spam?").out)
    assert list(server.bodies[0]["questions"]) == ["team", "urgent", "mood", "Spam?"]
    assert response == respond(server.bodies[0])


def test_only_the_values_are_printed(ask, server):
    server.probabilities = lambda state, name, keys: [0.0] * (len(keys) - 1) + [1.0]
    assert ask("--questions", EXAMPLES / "questions.json", "--value").out == "technical\ntrue\n2\n"


@pytest.mark.parametrize(("yes", "status"), [(0.9, 0), (0.1, 1)])
def test_yes_or_no_is_the_exit_status(ask, server, yes, status):
    server.probabilities = lambda state, name, keys: [1 - yes, yes]
    result = ask("--noul", "Spam?", "--exit-status", status=status)
    assert (result.out, result.err) == ("", "")


def test_an_error_is_never_taken_for_no(ask, server):
    assert "exactly one question" in ask("--choice", "Team?|a|b", "--exit-status", status=2).err
    server.interfere = lambda body: (401, {}, "no")
    assert "answered 401" in ask("--noul", "Spam?", "--exit-status", status=2).err


def single_valued_options(command, path=()):
    for name, inner in getattr(command, "commands", {}).items():
        options = [p for p in inner.params if p.param_type_name == "option" and not (p.multiple or p.is_flag)]
        yield from ((*path, name, option.opts[0], "1", option.opts[-1], "2") for option in options)
        yield from single_valued_options(inner, (*path, name))


def test_no_command_drops_an_option_that_is_given_twice(capsys):
    command = get_command(app)
    every = list(single_valued_options(command))
    assert len(every) > 50
    for arguments in every:
        with pytest.raises(SystemExit, match="2"):
            command.main(list(arguments))
        assert f"{arguments[-4]} can be given only once" in capsys.readouterr().err
