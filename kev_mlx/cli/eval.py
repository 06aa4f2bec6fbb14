"""`kev-mlx eval`: accuracy, calibration and a threshold, on labelled requests."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Option

from kev_mlx.cli import answerers
from kev_mlx.cli.options import Asking, DataFile, Json, Reading, with_groups
from kev_mlx.errors import KevError


@with_groups
def evaluate(
    data: DataFile,
    json: Json = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with charts and errors.")] = None,
    error_budget: Annotated[float, Option(metavar="SHARE", help="The error rate to recommend a threshold for.")] = 0.05,
    group: Annotated[
        list[str] | None, Option(metavar="NAME=SOURCE,...", help="Sources to average as one group. Repeatable.")
    ] = None,
    order_check: Annotated[
        int, Option(min=0, metavar="N", help="Ask up to N records again with their options shuffled.")
    ] = 500,
    locked: Annotated[bool, Option("--locked", help="Let this checkpoint read this test file only once.")] = False,
    *,
    reading: Reading,
    asking: Asking,
) -> None:
    """Measure how often the answers are right, and where to put the threshold.

    \b
    Example:
      kev-mlx eval labelled.jsonl --report report.html --json run.json
    """
    from kev_mlx.clients.opening import open_client
    from kev_mlx.evaluation.answering import answer_records
    from kev_mlx.evaluation.lock import ReadLock
    from kev_mlx.evaluation.metrics import headline_only, source_groups
    from kev_mlx.evaluation.order_check import check_order
    from kev_mlx.evaluation.summary import summarize
    from kev_mlx.records.dataset import read_labelled
    from kev_mlx.reports.html import write_report
    from kev_mlx.reports.tables import print_summary, say

    if not 0 < error_budget < 1:
        raise KevError(f"--error-budget must be a share between 0 and 1, such as 0.05 for 5%, not {error_budget:g}.")
    answerers.require_outputs([json, report], [data])
    records, groups = read_labelled(data, **reading), _groups(group or [])
    counted = headline_only(records)
    source_groups((record.source for record in counted), groups)

    with open_client(**asking) as answerer:
        lock = ReadLock(answerer, records)
        if locked:
            lock.require_unread()
        elif lock.path.exists():
            print("This checkpoint has had its one --locked read of this file. This is another.", file=sys.stderr)
        rows = answer_records(answerer, data, records)
        summary = summarize(rows, groups, error_budget, check_order(answerer, data, counted, rows, order_check))
    if locked:
        lock.record(str(data))  # only now, so that a run that fails does not use up the read

    title = f"{answerer.name} on {data.name}: {len(counted):,} records, {summary.whole.questions:,} questions"
    answerers.write_results(json, answerers.provenance(answerer, data) | {"records": len(records)} | summary.to_json())
    if report:
        write_report(report, title, summary, records)
    say(title)
    print_summary(summary)


def _groups(specifications: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for specification in specifications:
        name, _, sources = specification.partition("=")
        if not name or not sources:
            raise KevError(f"--group must be NAME=SOURCE,SOURCE..., not {specification!r}.")
        groups.setdefault(name, []).extend(source.strip() for source in sources.split(","))
    return groups
