"""An evaluation as one page, with no script and nothing to fetch."""

import heapq
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from kev_mlx.evaluation.metrics import confidence_and_correct, confidence_bins, headline_only
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.summary import HEADLINE, Summary
from kev_mlx.evaluation.threshold import coverage_curve, share_interval
from kev_mlx.records.files import excerpt, printable
from kev_mlx.records.record import Record
from kev_mlx.reports import findings
from kev_mlx.reports.table import figure, span

WORST_ERRORS = 25
CURVE_POINTS = 500
ERROR_AXES = (0.04, 0.08, 0.12, 0.2, 0.4, 0.6, 0.8, 1.0)  # each has round quarters


class Bin(NamedTuple):
    questions: int
    confidence: float
    accuracy: float
    interval: tuple[float, float]


def write_report(path: Path, title: str, summary: Summary, records: Sequence[Record]) -> None:
    rows, budget = headline_only(summary.rows), summary.recommendation.error_budget
    curve = _curve(rows)
    # The first few answers can have any error rate, so they do not set the scale.
    highest = max(budget, *(error for coverage, error in curve if coverage >= 0.05))
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(figure=figure, span=span, excerpt=excerpt)
    page = environment.get_template("report.html").render(
        title=printable(title),
        summary=summary,
        headline=findings.headline(summary),
        meanings=HEADLINE,
        short_names=findings.SHORT_NAMES,
        breakdowns=findings.breakdowns(summary),
        findings=findings.findings(summary),
        bins=reliability(rows),
        curve=curve,
        error_axis=next((top for top in ERROR_AXES if top > highest), 1.0),
        errors=heapq.nlargest(WORST_ERRORS, (row for row in rows if row.answer != row.label), lambda r: r.confidence),
        records={record.line: record for record in records},
    )
    path.write_text(page, encoding="utf-8")


def reliability(rows: Sequence[ScoredQuestion]) -> list[Bin]:
    confidence, correct = confidence_and_correct(rows)
    bin_of, bins = confidence_bins(confidence), []
    for inside in (bin_of == index for index in np.unique(bin_of)):
        count, right = int(inside.sum()), int(correct[inside].sum())
        bins.append(Bin(count, float(confidence[inside].mean()), right / count, share_interval(right, count)))
    return bins


def _curve(rows: Sequence[ScoredQuestion]) -> list[tuple[float, float]]:
    """Coverage and the error rate within it."""
    _, accepted, errors = coverage_curve(*confidence_and_correct(rows))
    shown = np.unique(np.linspace(0, len(accepted) - 1, CURVE_POINTS).round().astype(int))
    return list(zip((accepted / len(rows))[shown].tolist(), (errors / accepted)[shown].tolist(), strict=True))
