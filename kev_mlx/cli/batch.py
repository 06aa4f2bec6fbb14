"""`kev-mlx batch`: a file of requests to a file of answers."""

import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from kev_mlx.cli import answerers
from kev_mlx.cli.answerers import ApiKey, Concurrency, Json, Url, UrlModel
from kev_mlx.cli.options import Base, Bits, Dtype, Model, Orders

SOME_ROWS_FAILED = 3


def batch(
    source: Annotated[Path, Argument(metavar="INPUT", help="JSONL requests, or a .csv or .tsv file.")],
    out: Annotated[Path, Option(metavar="FILE", help="A .jsonl or .csv file: new, or this batch's own to resume.")],
    questions: Annotated[Path | None, Option(metavar="FILE", help="JSON: the questions to ask of every row.")] = None,
    column: Annotated[str | None, Option(metavar="NAME", help="The state's column. Default: the whole row.")] = None,
    json: Json = None,
    model: Model = None,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
    url: Url = None,
    api_key: ApiKey = None,
    url_model: UrlModel = None,
    concurrency: Concurrency = 8,
) -> None:
    """Answer every row of a file. Run it again to resume. Exits with 3 if some rows were bad.

    \b
    Examples:
      kev-mlx batch requests.jsonl --out answers.jsonl
      kev-mlx batch tickets.csv --questions questions.json --column text --out answers.csv
    """
    from kev_mlx.batch import Batch
    from kev_mlx.records.inputs import Input
    from kev_mlx.reports.tables import print_table, say

    answerers.require_outputs([out, json], [source, questions])
    rows = Input(source, questions, column)
    job = Batch(rows, out)
    if rows.sheet and rows.sheet.titled:
        print(f"Reading line {rows.sheet.header.line} as the header, and what is above it as a title.", file=sys.stderr)
    local = {"model": model, "base": base, "dtype": dtype, "bits": bits, "orders": orders}
    with answerers.open_answerer(url, api_key, url_model, concurrency, **local) as answerer:
        try:
            tally = job.run(answerer)
        except KeyboardInterrupt:
            print("Interrupted. The same command resumes.", file=sys.stderr)
            raise

    counts = (f"{count:,}" for count in (tally.rows, tally.answered, tally.failed, tally.resumed))
    print_table(
        ("rows", "answered", "failed", "from an earlier run", "seconds"), [(*counts, f"{tally.seconds:.1f}")], ()
    )
    say(f"Wrote {out}." + " Each failed row has its cause under `error`." * bool(tally.failed))
    answerers.write_results(json, answerers.provenance(answerer, source) | asdict(tally))
    if tally.failed:
        raise Exit(SOME_ROWS_FAILED)
