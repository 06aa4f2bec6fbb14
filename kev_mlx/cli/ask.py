"""`kev-mlx ask`: one request, from a file or straight from options."""

import json
import sys
from typing import Annotated, Any

from typer import Argument, Option

import kev_mlx
from kev_mlx.cli.options import Base, Bits, Dtype, Model, Orders
from kev_mlx.errors import KevError

SEPARATOR = "|"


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
    as_json: Annotated[bool, Option("--json", help="Print JSON even in a terminal.")] = False,
    model: Model = None,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
) -> None:
    """Answer one request: bars in a terminal, JSON when piped.

    \b
    Examples:
      kev-mlx ask request.json
      kev-mlx ask --state "I was charged twice." --noul "Is this urgent?" --choice "Which team?|billing|shipping"
    """
    from kev_mlx.protocol.request import Request

    if (source is None) == (state is None):
        raise KevError("Give either a file (- for standard input) or --state. See kev-mlx ask --help.")
    questions = _questions(noul or [], choice or [], score or [])
    if source is None and not questions:
        raise KevError("--state needs at least one --noul, --choice or --score.")
    text = _read(source) if source is not None else state or ""
    request = Request.parse({"state": text, "questions": questions} if questions else _decode(text))

    [response] = kev_mlx.load(model, base=base, dtype=dtype, bits=bits, orders=orders).decide_many([request])
    if as_json or not sys.stdout.isatty():
        sys.stdout.buffer.write(response.model_dump_json().encode() + b"\n")
    else:
        from kev_mlx.reports.bars import print_bars

        print_bars(response)


def _questions(nouls: list[str], choices: list[str], scores: list[str]) -> dict[str, Any]:
    """Each question's text is also its id."""
    questions: dict[str, Any] = {}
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


def _read(source: str) -> str:
    """Without the final newline that editors and `echo` add: the model would read it as part of the state."""
    try:
        with open(0 if source == "-" else source, encoding="utf-8-sig", closefd=source != "-") as file:
            return file.read().removesuffix("\n")
    except UnicodeDecodeError:
        raise KevError(f"{source} is not UTF-8 text. Save it as UTF-8.") from None


def _decode(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise KevError(
            f"The request is not valid JSON: {error}. To ask about plain text, add --noul, --choice or --score."
        ) from None
