"""An evaluation as one page, with no script and nothing to fetch."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jinja2 import Environment, PackageLoader, StrictUndefined

from kev_convert.files import ResultFile, ResultKind
from kev_convert.store.releases import NOT_KEV
from kev_mlx.evaluation.metrics import confidence_and_correct, confidence_bins, headline_only
from kev_mlx.evaluation.questions import QuestionResult
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.summary import Evaluation
from kev_mlx.evaluation.threshold import coverage_curve, share_interval
from kev_mlx.records.record import own_id
from kev_mlx.reports import findings
from kev_mlx.reports.table import figure, span
from kev_mlx.text import excerpt, plural, printable

REPORT = ResultKind.marked("a report", b":root { color-scheme: light dark; --accent: #2f7fd8;")  # its style sheet
MAX_ERRORS = 25
MAX_OPTIONS = 24
STATE_CHARACTERS, STATE_LINES = 600, 12
CURVE_POINTS = 300
ERROR_AXES = (0.04, 0.08, 0.12, 0.2, 0.4, 0.6, 0.8, 1.0)  # each has round quarters


class Bin(NamedTuple):
    questions: int
    confidence: float
    accuracy: float
    interval: tuple[float, float]


class CoverageChart(NamedTuple):
    rates: list[tuple[float, float]]  # the share automated, and the error rate within it
    bounds: list[tuple[float, float]]
    top: float  # of the error axis


class HtmlReport:
    """Make it before the work, so that a wrong path is refused at once."""

    def __init__(self, path: str | Path) -> None:
        self._file = ResultFile(Path(path), REPORT)

    def write(self, evaluation: Evaluation) -> None:
        replace(self._file, sources=evaluation.sources).write(_page(evaluation))


def _page(evaluation: Evaluation) -> str:
    run, counted, questions = evaluation.run, headline_only(evaluation.run.rows), findings.main_questions(evaluation)
    environment = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    environment.filters.update(figure=figure, span=span, excerpt=excerpt, printable=printable, lines=_first_lines)
    environment.filters.update(percent=findings.percent, upper_bound=findings.upper_bound, thousands="{:,}".format)
    environment.filters.update(own_id=own_id)
    return environment.get_template("report.html").render(
        evaluation=evaluation,
        run=run,
        findings=findings,
        plural=plural,
        not_kev=NOT_KEV,
        option_name=lambda question, kind, key: findings.option_name(kind, key, run.wordings.get(question)),
        questions=questions,
        options={name: _main_options(result) for name, result in questions.items()},
        charts={name: _chart([one for one in counted if one.question == name], run.error_budget) for name in questions},
        bins=_reliability(counted),
        errors=evaluation.errors,
        max_errors=MAX_ERRORS,
    )


def _main_options(result: QuestionResult) -> list[str]:
    """The options that are part of the most errors, in the question's order."""
    options = result.options
    errors = {key: option.labelled + option.answered - 2 * option.right for key, option in options.items()}
    shown = sorted(options, key=lambda key: -errors[key])[:MAX_OPTIONS]
    return [key for key in options if key in shown]


def _chart(scored: Sequence[ScoredQuestion], budget: float) -> CoverageChart:
    curve = coverage_curve(scored)
    shown = np.unique(np.linspace(0, len(curve.accepted) - 1, CURVE_POINTS).round().astype(int)).tolist()
    coverage, rates = curve.accepted[shown] / len(scored), (curve.errors / curve.accepted)[shown]
    bounds = curve.bounds(shown)
    # The first few answers can have any error rate, so they do not set the scale.
    highest = max(budget, bounds[-1], *rates[coverage >= 0.1])
    top = next((top for top in ERROR_AXES if top > highest), 1.0)
    return CoverageChart(list(zip(coverage, rates, strict=True)), list(zip(coverage, bounds, strict=True)), top)


def _reliability(scored: Sequence[ScoredQuestion]) -> list[Bin]:
    confidence, correct = confidence_and_correct(scored)
    bin_of, bins = confidence_bins(confidence), []
    for inside in (bin_of == index for index in np.unique(bin_of)):
        count, right = int(inside.sum()), int(correct[inside].sum())
        bins.append(Bin(count, float(confidence[inside].mean()), right / count, share_interval(right, count)))
    return bins


def _first_lines(state: str) -> str:
    """The start of a state, with an ellipsis if there is more."""
    lines = state[:STATE_CHARACTERS].splitlines()
    is_cut = len(state) > STATE_CHARACTERS or len(lines) > STATE_LINES
    return "\n".join(map(printable, lines[:STATE_LINES])) + ("…" if is_cut else "")
