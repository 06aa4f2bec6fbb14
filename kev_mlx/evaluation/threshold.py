"""The confidence above which answers keep within an error budget, with 95% certainty.

Trying every threshold and keeping the lowest that passes a 95% test would be wrong far more often than 1 time in 20.
So five are tried, each with an exact binomial test at 99%. The lowest that passes is then lowered one step at a time,
until a step fails the same test. This is fixed-sequence testing from several starts.
"""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist, fmean
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from kev_mlx.arrays import Doubles
from kev_mlx.evaluation.metrics import cuts
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.protocol.response import DECIMALS, round_probabilities
from kev_mlx.records.record import own_id

STARTING_SHARES = (0.1, 0.3, 0.5, 0.7, 0.9)  # of answers automated, surest first
CERTAINTY = 1 - 0.05 / len(STARTING_SHARES)  # of each test
MAX_LABELS = 1_000_000  # a threshold that would take more is out of reach
TWO_SIDED = NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Automated:
    """The answers at or above a threshold."""

    threshold: float
    questions: int
    errors: int
    coverage: float  # their share of all answers
    error_rate: float
    error_bound: float  # the true error rate is at most this


@dataclass(frozen=True)
class LabelsNeeded:
    """How many more labels would certify a threshold, if errors stayed as rare as they have been."""

    more: int
    coverage: float


@dataclass(frozen=True)
class Recommendation:
    error_budget: float
    threshold: float | None  # None if none can be certified
    in_sample: Automated | None  # at that threshold
    table: list[Automated]  # at the starting thresholds and that one, highest first
    labels_needed: LabelsNeeded | None  # None if there is a threshold, or if more labels would not give one
    too_inaccurate: bool  # the labels show that even the surest answers break the budget


class CoverageCurve(NamedTuple):
    """One entry for each possible threshold, highest first."""

    thresholds: Doubles
    accepted: Doubles
    errors: Doubles
    independent: Doubles  # how many independent answers the accepted ones are worth

    @classmethod
    def of(cls, confidence: Doubles, correct: Doubles, groups: Sequence[object] | None = None) -> "CoverageCurve":
        confidence = confidence.round(DECIMALS)
        order = np.argsort(-confidence)
        ends = cuts(confidence[order])
        accepted = ends.astype(np.float64) + 1
        independent = accepted if groups is None else _effective_sizes([groups[index] for index in order])[ends]
        return cls(confidence[order][ends], accepted, (1 - correct[order]).cumsum()[ends], independent)

    @property
    def starts(self) -> list[int]:
        counts = np.multiply(STARTING_SHARES, self.accepted[-1]).round(6)
        return sorted(set(np.searchsorted(self.accepted, counts).tolist()))

    def bounds(self, at: slice | list[int] | int) -> Doubles:
        return error_bound(self.errors[at] / self.accepted[at], self.independent[at])

    def point(self, index: int) -> Automated:
        count, errors = int(self.accepted[index]), int(self.errors[index])
        coverage, bound = count / int(self.accepted[-1]), float(self.bounds(index))
        return Automated(float(self.thresholds[index]), count, errors, coverage, errors / count, bound)

    def lowest_certified(self, budget: float) -> int | None:
        if not (passed := [start for start in self.starts if self.bounds(start) <= budget]):
            return None
        passing = np.logical_and.accumulate(self.bounds(slice(passed[-1], None)) <= budget)
        return passed[-1] + int(passing.sum()) - 1


def coverage_curve(scored: Sequence[ScoredQuestion]) -> CoverageCurve:
    """The curve over the rounded probabilities, since a threshold is applied to what a response holds."""
    sent = np.array([max(round_probabilities(one.keys, one.probabilities).values()) for one in scored])
    correct = np.array([one.correct for one in scored], float)
    return CoverageCurve.of(sent, correct, _groups(scored))


def accuracy_interval(scored: Sequence[ScoredQuestion]) -> tuple[float, float]:
    size = _effective_sizes(_groups(scored))[-1]
    return share_interval(size * fmean(one.correct for one in scored), size)


def recommend(scored: Sequence[ScoredQuestion], budget: float) -> Recommendation:
    curve = coverage_curve(scored)
    starts = curve.starts
    if (index := curve.lowest_certified(budget)) is not None:
        chosen, table = curve.point(index), [curve.point(at) for at in sorted({*starts, index})]
        return Recommendation(budget, chosen.threshold, chosen, table, None, False)
    estimates = [needed for start in starts if (needed := _labels_needed(curve, start, budget))]
    fewest = min(estimates, key=lambda needed: needed.more, default=None)
    lowest_rates = wilson(curve.errors / curve.accepted * curve.independent, curve.independent)[0][starts]
    too_inaccurate = bool((lowest_rates > budget).all() and curve.errors[starts[0]] > 1)
    return Recommendation(budget, None, None, [curve.point(start) for start in starts], fewest, too_inaccurate)


def error_bound(rate: ArrayLike, count: ArrayLike) -> Doubles:
    """The one-sided Clopper-Pearson bound on an error rate that was seen in `count` independent answers."""
    errors, right = np.multiply(rate, count), np.multiply(np.subtract(1, rate), count)
    return np.where(right > 0, betaincinv(errors + 1, right, CERTAINTY), 1.0)


def fewest_labels(budget: float) -> int:
    """How many answers above a threshold it takes to certify it, when none is wrong."""
    return math.ceil(math.log(1 - CERTAINTY) / math.log1p(-budget))


def wilson(count: ArrayLike, total: ArrayLike, z: float = TWO_SIDED) -> tuple[Doubles, Doubles]:
    """The Wilson score interval of a share."""
    k, n = np.asarray(count, float), np.asarray(total, float)
    middle, half = k + z * z / 2, z * np.sqrt(k * (n - k) / n + z * z / 4)
    return np.maximum(0, (middle - half) / (n + z * z)), np.minimum(1, (middle + half) / (n + z * z))


def share_interval(count: float, total: float) -> tuple[float, float]:
    low, high = wilson(count, total)
    return float(low), float(high)


def _labels_needed(curve: CoverageCurve, index: int, budget: float) -> LabelsNeeded | None:
    point, labels = curve.point(index), int(curve.accepted[-1])

    def enough(more: int) -> bool:
        return bool(error_bound(point.error_rate, curve.independent[index] * (1 + more / labels)) <= budget)

    if not enough(MAX_LABELS):
        return None
    return LabelsNeeded(bisect_left(range(MAX_LABELS), True, key=enough), point.coverage)


def _groups(scored: Sequence[ScoredQuestion]) -> list[tuple[str, str]]:
    """A key for each answer's group. Duplicate rows are no further evidence, and are found by id or else content."""
    return [(one.source, own_id(one.group) or own_id(one.id) or one.digest or one.group) for one in scored]


def _effective_sizes(groups: Sequence[object]) -> Doubles:
    """Kish's effective size of the first 1, 2, 3... answers, as if a group's were all right or all wrong together."""
    sizes, growth = Counter[object](), []
    for group in groups:
        growth.append(2 * sizes[group] + 1)  # of the sum of squared group sizes
        sizes[group] += 1
    effective: Doubles = np.arange(1.0, len(groups) + 1) ** 2 / np.cumsum(growth)
    return effective
