"""Results in words and figures, the same in the terminal and in the report."""

from kev_mlx.evaluation.bootstrap import Estimate
from kev_mlx.evaluation.summary import HEADLINE, Slice, Summary
from kev_mlx.evaluation.threshold import Recommendation
from kev_mlx.reports.table import span

SHORT_NAMES = {"confident_error_rate": "conf. err", "coverage_at_5pct_error": "cov. 5%", "score_mae": "score mae"}


def headline(summary: Summary) -> dict[str, Estimate]:
    """Those of the main metrics that these questions have."""
    estimates = summary.whole.estimates
    return {name: estimates[name] for name in HEADLINE if estimates[name].value is not None}


def breakdowns(summary: Summary) -> dict[str, dict[str, Slice]]:
    """Without those that only repeat the whole, or the types under their default task names."""
    named_tasks = any(row.task != f"custom_{row.type}" for row in summary.rows)
    return {by: found for by, found in summary.slices.items() if len(found) > 1 and (by != "task" or named_tasks)}


def findings(summary: Summary) -> list[str]:
    found = [_advice(summary.recommendation)]
    if check := summary.order_check:
        found.append(
            f"Shuffling the options changed {check.changed:,} of {check.questions:,} choice answers "
            f"({check.changed_rate:.1%}; {span(check.interval, '.1%')}) and moved a probability by "
            f"{check.mean_shift:.3f} on average, {check.worst_shift:.3f} at most."
        )
    for name, aside in summary.set_aside.items():
        found.append(f"Set aside from these figures: {aside['questions']:,} {name} questions, acc {aside['acc']:.4f}.")
    return found


def _advice(advice: Recommendation) -> str:
    budget, here, check = f"{advice.error_budget * 100:g}%", advice.in_sample, advice.out_of_sample
    if here is None:
        return (
            f"No threshold can be shown to keep errors within {budget}: "
            "the model is wrong too often when confident, or there are too few labels."
        )
    rule = (
        f"For at most {budget} errors, automate answers whose largest probability is {advice.threshold:.4f} or more: "
        f"{here.coverage:.1%} of these questions, with {here.error_rate:.1%} wrong."
    )
    if check is None:
        return f"{rule} There are too few labels to check that out of sample, so do not rely on it."
    return (
        f"{rule} Chosen the same way and tried out of sample, it automated {check.coverage:.1%}, with "
        f"{check.error_rate:.1%} wrong ({span(check.error_interval, '.1%')}): "
        + ("within the budget." if advice.holds else "over the budget, so do not rely on it.")
    )
