"""The confidence above which answers keep within an error budget."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kev_mlx.evaluation.metrics import confidence_and_correct, cuts
from kev_mlx.evaluation.scored import ScoredQuestion, folds
from kev_mlx.protocol.response import DECIMALS
from kev_mlx.result import Doubles

ONE_SIDED, TWO_SIDED = NormalDist().inv_cdf(0.95), NormalDist().inv_cdf(0.975)


@dataclass(frozen=True)
class Automated:
    questions: int
    coverage: float
    error_rate: float
    error_interval: tuple[float, float]


@dataclass(frozen=True)
class Recommendation:
    error_budget: float
    threshold: float | None  # None if the data show no threshold to be safe
    in_sample: Automated | None
    out_of_sample: Automated | None  # each fold at the threshold chosen on the others
    holds: bool  # out of sample


def recommend(rows: Sequence[ScoredQuestion], budget: float) -> Recommendation:
    confidence, correct = confidence_and_correct(rows)
    confidence = confidence.round(DECIMALS)  # the threshold will be applied to responses
    if (threshold := _lowest_safe(confidence, correct, budget)) is None:
        return Recommendation(budget, None, None, None, False)
    fold_of, accepted = folds(rows), np.zeros(len(rows), bool)
    for fold in np.unique(fold_of):
        held = fold_of == fold
        if (chosen := _lowest_safe(confidence[~held], correct[~held], budget)) is not None:
            accepted[held] = confidence[held] >= chosen
    check = _automated(accepted, correct)
    holds = check is not None and check.error_rate <= budget
    return Recommendation(budget, threshold, _automated(confidence >= threshold, correct), check, holds)


def coverage_curve(confidence: Doubles, correct: Doubles) -> tuple[Doubles, Doubles, Doubles]:
    """Each threshold from the highest down, how many rows it accepts, and how many of those are wrong."""
    order = np.argsort(-confidence)
    ends = cuts(confidence[order])
    return confidence[order][ends], (ends + 1).astype(np.float64), (1 - correct[order]).cumsum()[ends]


def wilson(count: ArrayLike, total: ArrayLike, z: float = TWO_SIDED) -> tuple[Doubles, Doubles]:
    """The Wilson score interval of a share."""
    k, n = np.asarray(count, float), np.asarray(total, float)
    middle, half = k + z * z / 2, z * np.sqrt(k * (n - k) / n + z * z / 4)
    return np.maximum(0, (middle - half) / (n + z * z)), np.minimum(1, (middle + half) / (n + z * z))


def share_interval(count: int, total: int) -> tuple[float, float]:
    low, high = wilson(count, total)
    return float(low), float(high)


def _lowest_safe(confidence: Doubles, correct: Doubles, budget: float) -> float | None:
    """The cut that only just meets the budget here would miss it on new data half the time, so bound the error."""
    thresholds, accepted, errors = coverage_curve(confidence, correct)
    safe = thresholds[wilson(errors, accepted, ONE_SIDED)[1] <= budget]
    return float(safe[-1]) if len(safe) else None


def _automated(accepted: NDArray[np.bool_], correct: Doubles) -> Automated | None:
    if not (count := int(accepted.sum())):
        return None
    errors = count - int(correct[accepted].sum())
    return Automated(count, count / len(accepted), errors / count, share_interval(errors, count))
