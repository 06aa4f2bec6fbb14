"""`kev-mlx fit`: better and quicker answers to the questions that you ask of every row."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kev_mlx.cli.options import Base, Bits, DataFile, Dtype, JsonFile, Model, ReadGroup, with_groups
from kev_mlx.fitting import DEFAULT_TOLERANCE


@with_groups
def fit(
    data: DataFile,
    out: Annotated[Path, Option(metavar="DIR", help="A folder for the fit, which --model then takes.")],
    fast: Annotated[bool, Option("--fast", help="Add a shortcut for the easy rows. It needs no labels.")] = False,
    escalate: Annotated[str | None, Option(metavar="MODEL", help="A larger model, for the doubtful rows.")] = None,
    tolerance: Annotated[
        float,
        Option(metavar="SHARE", help="The accuracy that those two may cost; with no labels, the answers changed."),
    ] = DEFAULT_TOLERANCE,
    answers: Annotated[
        Path | None, Option(metavar="FILE", help="A .jsonl from batch on these rows, for --fast to learn from.")
    ] = None,
    json: JsonFile = None,
    *,
    read_options: ReadGroup,
    model: Model = None,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
) -> None:
    """Learn, in one pass over the rows, to answer their questions better and sooner.

    \b
    Examples:
      kev-mlx fit labelled.csv --questions questions.json --out router
      kev-mlx fit tickets.csv --questions questions.json --model 0.8b --fast --escalate 4b --out router
    """
    from kev_mlx.fitting.run import fit
    from kev_mlx.reports.fitting import print_fit

    summary = fit(
        data, out, model=model, fast=fast, escalate=escalate, tolerance=tolerance, answers=answers, save=json,
        base=base, dtype=dtype, bits=bits, **read_options,
    )  # fmt: skip
    print_fit(summary)
