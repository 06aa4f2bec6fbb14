"""A comparison in a terminal."""

from collections.abc import Mapping
from itertools import islice

from kev_convert.store.releases import NOT_KEV
from kev_mlx.evaluation.agreement import Agreement
from kev_mlx.evaluation.bootstrap import Difference
from kev_mlx.evaluation.comparison import Comparison, QuestionChange
from kev_mlx.records.record import own_id
from kev_mlx.reports.findings import HEADLINE, MAX_QUESTIONS, option_name, percent
from kev_mlx.reports.table import figure, print_table, print_text, span
from kev_mlx.text import excerpt, plural

HIGHER_IS_BETTER = ("acc", "coverage_at_5pct_error", "exp_neg_macro_nll")


def print_comparison(comparison: Comparison) -> None:
    print_text(f"Reference: {comparison.reference}")
    print_text(f"Candidate: {comparison.candidate}")
    if comparison.same_model:
        print_text("Both are the same model, with the same settings.")
    if comparison.reworded:
        print_text("The questions are not worded alike.")
    if comparison.seen:
        rows = plural(comparison.seen, "row")
        print_text(f"Left out because a model was trained, calibrated or fitted on them: {rows}.")
    if comparison.demo:
        print_text(NOT_KEV)
    for name, change in islice(comparison.changes.items(), MAX_QUESTIONS):
        _print_change(name, change)
    if comparison.labelled:
        _print_differences(comparison.differences, comparison.uniform)
        weighing = "pooled" if comparison.average == "micro" else "each task weighing equally (--micro pools them)"
        questions = f"{comparison.labelled:,} of {comparison.overall.questions:,} questions"
        print_text(f"On {questions}, {weighing}. Noise is what chance could explain.")
    _print_agreement(comparison)
    _print_disagreements(comparison)


def _print_differences(differences: Mapping[str, Difference], uniform: Mapping[str, float]) -> None:
    rows = []
    for name in (name for name in HEADLINE if name in differences):
        found = differences[name]
        guessing = figure(uniform[name]) if name in uniform else ""
        change = f"{found.difference:+.4f}", span(found.interval, "+.4f"), _verdict(name, found)
        rows.append((name, guessing, figure(found.reference), figure(found.candidate), *change))
    headings = ("metric", "guessing", "reference", "candidate", "change", "95% interval", "")
    print_table(headings, rows, left=(0, len(headings) - 1))


def _verdict(metric: str, found: Difference) -> str:
    return "noise" if found.noise else "better" if (found.difference > 0) == (metric in HIGHER_IS_BETTER) else "worse"


def _print_change(name: str, change: QuestionChange) -> None:
    right = change.right_before + change.fixed - change.broken
    verdict = "within noise" if change.accuracy.noise else _verdict("acc", change.accuracy)
    print()
    print_text(
        f"{excerpt(name, 60)}: the candidate is right on {right:,} of {change.labelled:,}, and the reference on "
        f"{change.right_before:,}: {verdict}. It mends {change.fixed:,} and breaks {change.broken:,}."
    )
    moved = sorted(
        ((key, option) for key, option in change.options.items() if option.reference != option.candidate),
        key=lambda item: -abs(item[1].gain),
    )
    rows = [
        (
            excerpt(option_name(change.type, key), 40),
            f"{option.reference.labelled:,}",
            f"{option.reference.right:,} to {option.candidate.right:,}",
            f"{option.gain:+,}" if option.gain else "0",
            f"{percent(option.reference.precision)} to {percent(option.candidate.precision)}",
        )
        for key, option in moved
    ]
    if rows:
        print_table(("label", "rows", "right", "gain", "precision"), rows)


def _print_agreement(comparison: Comparison) -> None:
    def row(name: str, found: Agreement) -> tuple[str, ...]:
        shares = found.agreement, found.on_probability.reference_share, found.on_probability.unchanged_share
        thresholds = (
            figure(match.threshold if match else None) for match in (found.on_probability, found.on_confidence)
        )
        return excerpt(name, 30), f"{found.questions:,}", *(f"{share:.1%}" for share in shares), *thresholds

    automated = "automated\nnow", "if threshold\nis kept", "match with\nprobability", "or with\nconfidence"
    rows = [row("(all)", comparison.overall), *(row(*item) for item in comparison.by_question.items())]
    print_table(("question", "n", "agree", *automated), rows)
    print_text(
        f"The reference automates answers at {comparison.overall.on_probability.reference_threshold:g} or more. "
        "The last two columns are the candidate's thresholds that automate the same share."
    )


def _print_disagreements(comparison: Comparison) -> None:
    rows = [
        (
            str(found.line),
            excerpt(own_id(found.id), 20),
            excerpt(found.question, 30),
            *(f"{excerpt(answer, 30)} {p:.2f}" for answer, p in (found.reference, found.candidate)),
            excerpt(comparison.states.get(found.line, ""), 60),
        )
        for found in comparison.largest_disagreements
    ]
    if rows:
        headings = "line", "id" if any(row[1] for row in rows) else "", "question", "reference", "candidate"
        print_table((*headings, "state" if comparison.states else ""), rows, left=range(1, 6))
