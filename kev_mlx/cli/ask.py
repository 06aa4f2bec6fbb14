"""`kev-mlx ask`: one request, from a file or straight from options."""

import json
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Exit, Option

from kev_mlx.cli.options import ClientGroup, Encoding, QuestionsFile, with_groups
from kev_mlx.errors import KevError

if TYPE_CHECKING:
    from kev_mlx.protocol.request import Request

SEPARATOR = "|"
NO, FAILED = 1, 2  # with --exit-status, as grep has them


@with_groups
def ask(
    source: Annotated[
        str | None, Argument(metavar="[FILE]", help="A JSON request or, with questions below, the state. - is stdin.")
    ] = None,
    state: Annotated[str | None, Option(metavar="TEXT", help="The state, in place of a file.")] = None,
    noul: Annotated[list[str] | None, Option(metavar="QUESTION", help="A yes/no question. Repeatable.")] = None,
    choice: Annotated[
        list[str] | None, Option(metavar="'QUESTION|A|B'", help="A question and its options. Repeatable.")
    ] = None,
    score: Annotated[
        list[str] | None, Option(metavar="'QUESTION|LOW|HIGH'", help="A question and its levels. Repeatable.")
    ] = None,
    questions: QuestionsFile = None,
    encoding: Encoding = None,
    as_json: Annotated[bool, Option("--json", help="Print JSON even in a terminal.")] = False,
    value: Annotated[bool, Option("--value", help="Print only the answer, a line for each question.")] = False,
    exit_status: Annotated[
        bool, Option("--exit-status", help="For one yes/no question: exit with 0 for yes, 1 for no, 2 for an error.")
    ] = False,
    *,
    client_options: ClientGroup,
) -> None:
    """Answer one request: bars in a terminal, JSON when piped.

    \b
    Examples:
      kev-mlx ask request.json
      kev-mlx ask --state "I was charged twice." --noul "Is this urgent?" --choice "Which team?|billing|shipping"
      kev-mlx ask mail.txt --noul "Is this spam?" --exit-status && mv mail.txt spam/
    """
    with _errors_apart_from_no() if exit_status else nullcontext():
        from kev_mlx.clients.client import top_options
        from kev_mlx.clients.opening import open_client
        from kev_mlx.text import printable

        request = _request(source, state, encoding, _questions(questions, noul or [], choice or [], score or []))
        if value and as_json:
            raise KevError("Give --value or --json, not both.")
        if exit_status and [question.type for question in request.questions.values()] != ["noul"]:
            raise KevError("--exit-status needs exactly one question, and a yes/no one.")
        with open_client(**client_options) as client:
            response = client.respond(request)
        answers = [top_options(response["answers"][name])[0][0] for name in request.questions]
        if value:
            print(*map(printable, answers), sep="\n")
        elif as_json or not (exit_status or sys.stdout.isatty()):
            text = json.dumps(response, ensure_ascii=False, separators=(",", ":"))
            sys.stdout.buffer.write(text.encode(errors="replace") + b"\n")
        elif not exit_status:
            from kev_mlx.reports.bars import print_bars

            print_bars(request, response)
    if exit_status and answers != ["true"]:
        raise Exit(NO)


@contextmanager
def _errors_apart_from_no() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        print(f"kev-mlx: {error}" if isinstance(error, KevError | OSError) else traceback.format_exc(), file=sys.stderr)
        raise Exit(FAILED) from None


def _request(source: str | None, state: str | None, encoding: str | None, questions: dict[str, Any]) -> "Request":
    from kev_mlx.protocol.request import Request
    from kev_mlx.records.files import InputFile, decode_json

    if (source is None) == (state is None):
        raise KevError("Give either a file (- for standard input) or --state. See kev-mlx ask --help.")
    # Without the final newline that editors and `echo` add: the model would read it as part of the state.
    text = state or "" if source is None else InputFile(source, encoding).text().removesuffix("\n")
    if questions:
        return Request.parse({"state": text, "questions": questions})
    if source is None:
        raise KevError("--state needs --questions, --noul, --choice or --score.")
    try:
        data = decode_json(text)
    except KevError as error:
        raise KevError(f"{error}. To ask about plain text, add --questions, --noul, --choice or --score.") from None
    return Request.parse(data)


def _questions(file: Path | None, nouls: list[str], choices: list[str], scores: list[str]) -> dict[str, Any]:
    """The file's, then those of the options, where each question's text is also its id."""
    from kev_mlx.records.table import read_questions

    questions: dict[str, Any] = dict(read_questions(file).questions) if file else {}
    for kind, specifications in (("noul", nouls), ("choice", choices), ("score", scores)):
        for specification in specifications:
            text, *options = [specification] if kind == "noul" else map(str.strip, specification.split(SEPARATOR))
            if kind != "noul" and (len(set(options)) < max(2, len(options)) or "" in options):
                raise KevError(f"--{kind} needs a question and two or more different options: 'Question?|a|b'.")
            if text in questions:
                raise KevError(f"The question {text!r} is given twice.")
            criteria = {"noul": None, "choice": dict.fromkeys(options), "score": options}[kind]
            questions[text] = {"type": kind, "instructions": text, "criteria": criteria}
    return questions
