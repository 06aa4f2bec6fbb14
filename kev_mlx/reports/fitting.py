"""A fit's findings, for the terminal."""

from kev_convert.store.releases import NOT_KEV
from kev_mlx.evaluation.bootstrap import Estimate
from kev_mlx.fitting.correction import FEWEST_FOR_HIDDEN_STATES, FEWEST_ROWS
from kev_mlx.fitting.summary import FitSummary, QuestionSummary
from kev_mlx.reports.findings import MAX_QUESTIONS
from kev_mlx.reports.table import figure, print_table, print_text, span
from kev_mlx.text import excerpt

METHODS = {
    "correction": "A correction from the hidden states helps.",
    "temperature": "A temperature helps, and nothing clearly beats it.",
    "unchanged": "Nothing clearly helps, so the model's own answers are kept.",
}


def print_fit(summary: FitSummary) -> None:
    print_text(f"{summary.parent} on {summary.data}. Every figure is of held-out rows, with its 95% interval.")
    if summary.demo:
        print_text(NOT_KEV)
    if summary.logged:
        print_text("The logged answers stand for the model's own: changes are counted against them.")
    for question in summary.questions[:MAX_QUESTIONS]:
        print()
        _print_question(question, summary)
    if (more := len(summary.questions) - MAX_QUESTIONS) > 0:
        print_text(f"... and {more:,} more questions. --json has them all.")
    print()
    if summary.speed_up:
        times = ", ".join(f"{stage} {seconds * 1000:.3g} ms" for stage, seconds in summary.seconds_a_row.items())
        against = summary.larger or summary.parent
        print_text(
            f"Measured, a row: {times}. At these shares that is {summary.speed_up:.1f} times as fast as {against}."
        )
    print_text(f"Saved as {summary.out}. Use it with --model {summary.out}.")


def _print_question(question: QuestionSummary, summary: FitSummary) -> None:
    method = METHODS[question.method]
    if question.labels < FEWEST_ROWS:
        method = f"Improving its answers takes {FEWEST_ROWS} labels, so the model's own are kept."
    elif question.labels < FEWEST_FOR_HIDDEN_STATES:
        method += f" A correction from the hidden states needs {FEWEST_FOR_HIDDEN_STATES} labels."
    print_text(
        f"{excerpt(question.name, 60)}: {question.rows:,} different rows, {question.labels:,} labelled. {method}"
    )
    if question.metrics:
        rows = [
            (
                name,
                _estimate(before, ".3f"),
                _estimate(after, ".3f"),
                f"{change.difference:+.3f} ({span(change.interval, '+.3f')})",
            )
            for name, (before, after, change) in question.metrics.items()
        ]
        print_table(("metric", "before", "after", "change"), rows)
    if share := question.shortcut_share:
        layers = f"{summary.shortcut_depth} of {summary.layers} layers"
        print_text(f"A shortcut, the state alone through {layers}, answers {_estimate(share, '.0%')}.")
    elif summary.fast:
        tested = question.labels if question.tolerance_bounds == "accuracy" else question.rows
        needed = f"It takes at least {summary.rows_for_a_shortcut:,} rows to show that one is safe"
        reason = needed if tested < summary.rows_for_a_shortcut else "None is both safe and worth its time"
        print_text(f"No shortcut. {reason}, at a --tolerance of {summary.tolerance:g}.")
    if share := question.escalated_share:
        why = f" {summary.parent} is not shown to be safe on enough rows to save time." if share.value == 1 else ""
        print_text(f"{summary.larger} answers {_estimate(share, '.0%')}.{why}")
    elif summary.larger:
        print_text(f"Nothing goes to {summary.larger}: without it the answers stay within the tolerance.")
    if question.shortcut_share or summary.larger:
        against = f"Against {summary.larger or 'the full path'} on every row"
        if question.tolerance_bounds == "accuracy":
            found, bound = f"accuracy moves by {0 - question.harm:+.3f}", f"it falls by at most {summary.tolerance:g}"
        else:
            found, bound = f"{question.harm:.1%} of answers change", f"at most {summary.tolerance * 100:g}% do"
        print_text(f"{against}, {found}. With 95% confidence {bound}.")


def _estimate(estimate: Estimate, form: str) -> str:
    return f"{figure(estimate.value, form)} ({span(estimate.interval, form)})"
