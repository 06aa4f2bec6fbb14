"""`kev-mlx batch`: a file of rows to a file of answers."""

from json import dumps
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from kev_mlx.cli.options import ClientGroup, DataFile, JsonFile, ReadGroup, with_groups

SOME_ROWS_FAILED = 3


@with_groups
def batch(
    data: DataFile,
    out: Annotated[
        Path | None, Option(metavar="FILE", help="A .csv, .tsv, .xlsx or .jsonl file. Default: standard output.")
    ] = None,
    *,
    read_options: ReadGroup,
    thresholds: Annotated[
        Path | None, Option(metavar="RUN.json", help="A run of eval: mark each answer automatic or review.")
    ] = None,
    format: Annotated[str | None, Option(metavar="jsonl|csv|tsv", help="Of standard output. Default: jsonl.")] = None,
    json: JsonFile = None,
    client_options: ClientGroup,
) -> None:
    """Answer every row of a file. Run it again to resume, or to answer new rows. Exits with 3 if some rows were bad.

    \b
    Examples:
      kev-mlx batch tickets.csv --questions questions.json --column subject --column body --out answers.xlsx
      kev-mlx batch requests.jsonl --out answers.jsonl
    """
    from kev_convert.console import say
    from kev_convert.files import ResultFile, ResultKind, require_apart
    from kev_mlx.batch.run import answer_file

    require_apart({"--json": json, "--out": out})
    counts_file = json and ResultFile(json, ResultKind.json("a batch's counts", "answered", "failed"), [data])
    try:
        result = answer_file(data, out, format=format, thresholds=thresholds, **read_options, **client_options)
    except (KeyboardInterrupt, OSError):  # such as a full disk
        if out and out.exists():
            say("Stopped, and the answers so far are kept. The same command resumes.")
        raise
    kept = f", {result.resumed:,} of them in an earlier run" if result.resumed else ""
    say(f"Answered {result.answered:,} of {result.rows:,} rows{kept}, in {result.seconds:.1f} s.")
    if result.failed:
        say(f"Failed: {result.failed:,}. Each has its cause under `error`.")
    if counts_file:
        counts = {name: value for name, value in vars(result).items() if name != "identity"}
        counts_file.write(dumps(result.identity | {"data": str(data)} | counts, indent=2) + "\n")
    if result.failed:
        raise Exit(SOME_ROWS_FAILED)
