"""`kev-mlx eval`: accuracy, calibration and a threshold for each question, on labelled rows."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kev_mlx.cli.options import ClientGroup, ReadGroup, with_groups
from kev_mlx.errors import KevError


@with_groups
def evaluate(
    data: Annotated[
        Path, Argument(metavar="DATA", help="Labelled CSV, TSV, .xlsx, JSONL or JSON; - for stdin; or a saved run.")
    ],
    json: Annotated[Path | None, Option("--json", metavar="FILE", help="Save the run and its figures.")] = None,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with charts and errors.")] = None,
    errors: Annotated[Path | None, Option(metavar="FILE", help="Write all wrong answers: .csv, .tsv or .xlsx.")] = None,
    error_budget: Annotated[
        float | None, Option(metavar="SHARE", help="How many automated answers may be wrong. Default: 0.05.")
    ] = None,
    group: Annotated[
        list[str] | None, Option(metavar="NAME=SOURCE,...", help="Sources to average as one group. Repeatable.")
    ] = None,
    order_check: Annotated[
        int, Option(min=0, metavar="N", help="Ask up to N rows again, with their options in other orders.")
    ] = 100,
    locked: Annotated[bool, Option("--locked", help="Let this checkpoint read this test file only once.")] = False,
    *,
    read_options: ReadGroup,
    client_options: ClientGroup,
) -> None:
    """Measure how often the answers are right, and find a threshold for each question.

    \b
    Examples:
      kev-mlx eval export.csv --questions questions.json --json run.json --report report.html
      kev-mlx eval run.json --error-budget 0.1
    """
    from kev_convert.files import require_apart
    from kev_mlx.evaluation.evaluate import evaluate
    from kev_mlx.reports.errors import ErrorSheet
    from kev_mlx.reports.evaluation import print_evaluation
    from kev_mlx.reports.html import HtmlReport

    require_apart({"--json": json, "--report": report, "--errors": errors})
    pages = [kind(path) for kind, path in ((HtmlReport, report), (ErrorSheet, errors)) if path]
    evaluation = evaluate(
        data,
        error_budget=error_budget,
        groups=_groups(group or []),
        order_check=order_check,
        locked=locked,
        save=json,
        **read_options,
        **client_options,
    )
    print_evaluation(evaluation)
    for page in pages:
        page.write(evaluation)


def _groups(specifications: list[str]) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for specification in specifications:
        name, _, sources = specification.partition("=")
        if not name or not sources:
            raise KevError(f"--group must be NAME=SOURCE,SOURCE..., not {specification!r}.")
        groups.setdefault(name, []).extend(source.strip() for source in sources.split(","))
    return groups
