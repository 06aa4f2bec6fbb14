"""Results as tables in a terminal."""

from collections.abc import Mapping

from kev_mlx.evaluation.agreement import Agreement, Comparison, MatchedThreshold
from kev_mlx.evaluation.bootstrap import Difference, Estimate
from kev_mlx.evaluation.summary import HEADLINE, Summary
from kev_mlx.evaluation.temperature import Calibration
from kev_mlx.records.files import excerpt, printable
from kev_mlx.reports.findings import SHORT_NAMES, breakdowns, findings, headline
from kev_mlx.reports.table import figure, print_table, span

HIGHER_IS_BETTER = ("acc", "coverage_at_5pct_error", "exp_neg_macro_nll")


def say(text: str) -> None:
    print(printable(text))


def print_summary(summary: Summary) -> None:
    main = headline(summary)
    rows = [(name, figure(value), span(interval), HEADLINE[name]) for name, (value, interval) in main.items()]
    print_table(("metric", "value", "95% interval", ""), rows, left=(0, 3))
    names = [name for name in main if name != "exp_neg_macro_nll"]
    for by, found in breakdowns(summary).items():
        print_table(
            (by, "n", *(SHORT_NAMES.get(name, name).replace(" ", "\n") for name in names)),
            (
                (excerpt(label, 30), f"{part.questions:,}", *(_stacked(part.estimates[name]) for name in names))
                for label, part in sorted(found.items(), key=lambda item: -item[1].questions)
            ),
        )
    for finding in findings(summary):
        say(finding)


def print_calibration(fit: Calibration) -> None:
    columns = {
        "raw\nT = 1": fit.raw,
        f"before\nT = {fit.shipped_temperature:.3f}": fit.before,
        f"after\nT = {fit.temperature:.3f}": fit.after,
        "out of fold": fit.out_of_fold or {},
    }
    names = [name for name in HEADLINE if fit.before[name] is not None]
    print_table(("metric", *columns), ((name, *(figure(c.get(name)) for c in columns.values())) for name in names))
    if fit.at_grid_end:
        say("That is the end of the range searched, 0.25 to 4. Check the labels, and add more of them.")
    if fit.out_of_fold is None:
        say("All questions are of one group, so the fit could not be checked out of fold.")
    elif (fit.out_of_fold["nll"] or 0) >= (fit.before["nll"] or 0):
        say("Out of fold the fit is no better than the present temperature, so there is no reason to change it.")


def print_differences(differences: Mapping[str, Difference]) -> None:
    rows = []
    for name in (name for name in HEADLINE if name in differences):
        found = differences[name]
        better = (found.difference > 0) == (name in HIGHER_IS_BETTER)
        verdict = "noise" if found.noise else "better" if better else "worse"
        change = f"{found.difference:+.4f}", span(found.interval, "+.4f"), verdict
        rows.append((name, figure(found.reference), figure(found.candidate), *change))
    print_table(("metric", "reference", "candidate", "change", "95% interval", ""), rows, left=(0, 5))


def print_comparison(comparison: Comparison, states: Mapping[int, str]) -> None:
    by_size = sorted(comparison.by_question.items(), key=lambda item: -item[1].questions)
    print_table(
        (
            "question",
            "n",
            "agree",
            "automated\nnow",
            "if threshold\nis kept",
            "match with\nprobability",
            "or with\nconfidence",
        ),
        (_agreement_row(name, found) for name, found in [("(all)", comparison.overall), *by_size]),
    )
    say(
        f"The reference automates answers at {comparison.overall.on_probability.reference_threshold:g} or more. "
        "The last two columns are the candidate's thresholds that automate the same share."
    )
    if comparison.largest_disagreements:
        print_table(
            ("line", "question", "reference", "candidate", "state" if states else ""),
            (
                (
                    str(found.line),
                    excerpt(found.question, 30),
                    *(f"{excerpt(answer, 30)} {p:.2f}" for answer, p in (found.reference, found.candidate)),
                    excerpt(states.get(found.line, ""), 60),
                )
                for found in comparison.largest_disagreements
            ),
            left=(1, 2, 3, 4),
        )


def _agreement_row(name: str, found: Agreement) -> tuple[str, ...]:
    shares = found.agreement, found.on_probability.reference_share, found.on_probability.unchanged_share
    thresholds = map(_matched, (found.on_probability, found.on_confidence))
    return excerpt(name, 30), f"{found.questions:,}", *(f"{share:.1%}" for share in shares), *thresholds


def _matched(match: MatchedThreshold | None) -> str:
    return figure(match.threshold if match else None)


def _stacked(estimate: Estimate) -> str:
    if estimate.value is None or estimate.interval is None:
        return figure(estimate.value)
    low, high = (f"{end:.2f}".removeprefix("0").removesuffix(".00") or "0" for end in estimate.interval)
    return f"{estimate.value:.3f}\n{low}–{high}"
