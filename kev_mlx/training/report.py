"""What a run changed: before against after, on records that it never saw."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from kev_mlx.evaluation.bootstrap import Difference, paired_differences
from kev_mlx.evaluation.scored import ScoredQuestion, indices_by


@dataclass(frozen=True)
class Change:
    data: str
    questions: int
    metrics: dict[str, Difference]
    accuracy_by_source: dict[str, Difference]  # empty if there is one source

    @property
    def verdict(self) -> str:
        """Accuracy alone would miss a model that grew overconfident."""
        moved: dict[bool, list[str]] = {True: [], False: []}
        for name, change, good_sign in (("accuracy", self.metrics["acc"], 1), ("log loss", self.metrics["nll"], -1)):
            if not change.noise:
                moved[change.difference * good_sign > 0].append(name)
        better, worse = " and ".join(moved[True]), " and ".join(moved[False])
        if worse:
            return f"WORSE than before in {worse}" + (f", though better in {better}." if better else ".")
        if better:
            rest = " The change in accuracy is within noise." if self.metrics["acc"].noise else ""
            return f"Better than before in {better}.{rest}"
        return "The change is within noise: these records do not show that training helped."


@dataclass(frozen=True)
class TrainingReport:
    temperature: float
    fitted_temperature: float  # the best single one, which is not used if too few answers were wrong to trust it
    calibration: Literal["temperature", "local"]
    changes: list[Change]  # the held-out records first
    losses: list[float]  # of each step
    tokens: int


def measure_change(data: str, before: Sequence[ScoredQuestion], after: Sequence[ScoredQuestion]) -> Change:
    sources = indices_by(before, lambda row: row.source)
    by_source = {
        source: paired_differences([before[i] for i in found], [after[i] for i in found], macro=False)["acc"]
        for source, found in sources.items()
        if len(sources) > 1
    }
    return Change(data, len(before), paired_differences(before, after, macro=False), by_source)
