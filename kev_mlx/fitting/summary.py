"""What a fit found. Every figure is of rows held out from the read-out that answered them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

from kev_mlx.arrays import Doubles, Mask, softmax
from kev_mlx.evaluation.bootstrap import Difference, Estimate, differences, estimate
from kev_mlx.evaluation.metrics import overall
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.threshold import share_interval
from kev_mlx.fitting.chains import ChosenChain, Examples

METRICS = ("acc", "exp_neg_macro_nll")
Method = Literal["unchanged", "temperature", "correction"]


class MetricChange(NamedTuple):
    before: Estimate
    after: Estimate
    difference: Difference


@dataclass(frozen=True)
class QuestionSummary:
    name: str  # its id in the first row that asks it
    rows: int
    labels: int
    method: Method  # of the parent's answers
    metrics: dict[str, MetricChange]  # from the unfitted parent to the whole chain; empty with no labels
    shortcut_share: Estimate | None  # None if it has no shortcut
    escalated_share: Estimate | None
    tolerance_bounds: Literal["accuracy", "changed answers"]
    harm: float  # by that measure, against the last model answering every row


@dataclass(frozen=True)
class FitSummary:
    out: str
    parent: str
    larger: str | None
    data: str
    demo: bool
    logged: bool  # logged answers stood for the parent's
    fast: bool
    tolerance: float
    rows_for_a_shortcut: int  # with fewer, none can be shown to be safe
    layers: int
    shortcut_depth: int | None
    seconds_a_row: dict[str, float]  # by stage, measured on a sample
    speed_up: float | None  # from those and the shares, against the last model answering every row
    questions: list[QuestionSummary]


def summarize_question(scored: Sequence[ScoredQuestion], examples: Examples, chosen: ChosenChain) -> QuestionSummary:
    """`scored` are the question's rows, with the unfitted parent's probabilities."""
    chain, labelled = chosen.chain, examples.labelled
    readout = chain.parent and chain.parent.correction
    return QuestionSummary(
        name=scored[0].question,
        rows=len(scored),
        labels=int(labelled.sum()),
        method="unchanged" if readout is None else "correction" if len(readout.weights) else "temperature",
        metrics=_changes([row for row in scored if row.label is not None], chosen.logits[labelled]),
        shortcut_share=_share(chosen.shortcut_rows) if chain.shortcut else None,
        escalated_share=_share(chosen.escalated_rows) if chain.larger else None,
        tolerance_bounds="accuracy" if examples.by_accuracy else "changed answers",
        harm=float(examples.harm(chosen.logits, chosen.reference)[examples.tested].mean()),
    )


def _changes(before: list[ScoredQuestion], logits: Doubles) -> dict[str, MetricChange]:
    if not before:
        return {}
    after = [replace(row, probabilities=p.tolist()) for row, p in zip(before, softmax(logits), strict=True)]
    statistics = overall(before), overall(after)
    (old, new), changes = estimate(before, statistics), differences(before, *statistics)
    return {name: MetricChange(old[name], new[name], changes[name]) for name in METRICS if name in changes}


def _share(rows: Mask) -> Estimate:
    return Estimate(float(rows.mean()), share_interval(int(rows.sum()), len(rows)))
