"""Options that several commands share, each declared once. None leaves a setting to its variable."""

import inspect
from collections import Counter
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option
from typer.core import TyperGroup

from kev_mlx.clients import DEFAULT_CONCURRENCY, KEY_VARIABLE, ClientOptions
from kev_mlx.errors import KevError
from kev_mlx.records import ReadOptions

MODEL_HELP = "A short name (4b), a Hub id[@revision], or a folder: a release, a conversion or a fit. Default: KEV_MODEL, else 4b if it fits this Mac, else 0.8b."  # noqa: E501

DataFile = Annotated[Path, Argument(metavar="DATA", help="CSV, TSV, .xlsx, JSONL or a JSON array. - is stdin.")]
JsonFile = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the results as JSON too.")]
QuestionsFile = Annotated[Path | None, Option(metavar="FILE", help="JSON: the questions to ask.")]
Encoding = Annotated[str | None, Option(metavar="NAME", help="Such as windows-1252. Default: UTF-8.")]
Model = Annotated[str | None, Option("--model", "--run", metavar="MODEL", help=MODEL_HELP)]
Base = Annotated[Path | None, Option(metavar="DIR", help="A local copy of the checkpoint's base model.")]
Dtype = Annotated[
    str | None,
    Option(metavar="TYPE", help="float16, bfloat16 or float32. Default: float16 on a GPU, float32 on the CPU."),
]
Bits = Annotated[int | None, Option(metavar="8|6|4", help="Quantize the weights. Saves memory, and moves answers.")]
Orders = Annotated[int | None, Option(metavar="N", help="Average each choice question over N option orders.")]
Concurrency = Annotated[
    int | None, Option(min=1, max=256, metavar="N", help=f"Requests sent at once. Default: {DEFAULT_CONCURRENCY}.")
]


def _reading(
    questions: QuestionsFile = None,
    columns: Annotated[
        list[str] | None,
        Option("--column", metavar="NAME", help="A column to read. Repeatable. Default: all but the id and labels."),
    ] = None,
    labels: Annotated[
        list[str] | None,
        Option("--label", metavar="QUESTION=COLUMN", help="Repeatable. Default: the column named like the question."),
    ] = None,
    id_column: Annotated[str | None, Option("--id", metavar="COLUMN", help="The rows' own ids. Default: id.")] = None,
    sheet: Annotated[str | None, Option(metavar="NAME", help="The sheet, in a workbook that has several.")] = None,
    encoding: Encoding = None,
    skip_unknown_labels: Annotated[
        bool, Option("--skip-unknown-labels", help="Leave out rows whose label is no option.")
    ] = False,
) -> None: ...


def _loading(
    model: Model = None, base: Base = None, dtype: Dtype = None, bits: Bits = None, orders: Orders = None
) -> None: ...


def _connecting(
    url: Annotated[str | None, Option("--url", metavar="URL", help="A System One server, in place of a model.")] = None,
    api_key: Annotated[str | None, Option(metavar="KEY", help=f"The server's key. Default: {KEY_VARIABLE}.")] = None,
    url_model: Annotated[
        str | None, Option(metavar="NAME", help="The model to ask the server for. Default: the request's, or its own.")
    ] = None,
    concurrency: Concurrency = None,
) -> None: ...


# Groups of options, each listed by the signatures above. A command gets a group as one dict of the library's keywords.
ReadGroup = Annotated[ReadOptions, _reading]
ClientGroup = Annotated[ClientOptions, _loading, _connecting]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer each group's options in its place. One that the command declares itself is left out of its group."""
    own = inspect.signature(command).parameters
    groups = {name: members for name, parameter in own.items() if (members := _members(parameter))}
    groups = {name: [member for member in members if member.name not in own] for name, members in groups.items()}

    @wraps(command)
    def run(**values: Any) -> None:
        for name, members in groups.items():
            given = {member.name: value for member in members if (value := values.pop(member.name)) is not None}
            values[name] = given | ({"labels": _label_columns(given["labels"])} if "labels" in given else {})
        command(**values)

    shown = [member for name, parameter in own.items() for member in groups.get(name, [parameter])]
    run.__signature__ = inspect.Signature([p.replace(kind=p.KEYWORD_ONLY) for p in shown])  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in shown}
    return run


def _members(parameter: inspect.Parameter) -> list[inspect.Parameter]:
    lists = filter(inspect.isfunction, get_args(parameter.annotation))
    return [member for listing in lists for member in inspect.signature(listing).parameters.values()]


def _label_columns(specifications: list[str]) -> dict[str, str]:
    columns: dict[str, str] = {}
    for specification in specifications:
        question, _, column = (part.strip() for part in specification.partition("="))
        if not question or not column or question in columns:
            raise KevError(f"--label must be QUESTION=COLUMN, once for a question, not {specification!r}.")
        columns[question] = column
    return columns


class NoRepeatsGroup(TyperGroup):
    """Refuses an option that takes one value and is given twice. The parser would keep the last and say nothing."""

    def resolve_command(self, ctx: Any, args: list[str]) -> Any:
        name, command, rest = super().resolve_command(ctx, args)
        if command is not None:
            _, _, used = command.make_parser(command.context_class(command, ctx, name)).parse_args(list(rest))
            for option, count in Counter(used).items():
                if count > 1 and not option.multiple:
                    ctx.fail(f"{'/'.join([*option.opts[:1], *option.secondary_opts])} can be given only once.")
        return name, command, rest
