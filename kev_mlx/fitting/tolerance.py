"""The lowest confidence at which a cheaper stage may answer, so that the harm stays within a tolerance."""

import math
from statistics import NormalDist

import numpy as np

from kev_mlx.arrays import Doubles, Integers
from kev_mlx.evaluation.metrics import cuts

RISK = 0.05  # that the true harm is over the tolerance
# A rare answer could vanish within the tolerance, so none may lose more rows than the larger of these allows.
MOST_LOST_SHARE = 0.25
MOST_LOST_ROWS = 2


def lowest_safe_threshold(
    confidence: Doubles,
    harm: Doubles,
    harm_otherwise: Doubles,
    truth: Integers,
    groups: Integers,
    tolerance: float,
    risk: float = RISK,
) -> float | None:
    """All are [N], of held-out rows. A row's harm is 1 for a spoilt answer, -1 for a mended one, and otherwise 0.

    `harm` applies where the stage answers, and `harm_otherwise` where it passes. Thresholds are tested from the
    highest down until one fails, so the many tests share one `risk`. A group of rows counts as one row.
    `truth` is each row's right option.
    """
    order, weights = np.argsort(-confidence), 1 / np.bincount(groups)[groups]

    def count(outcome: int) -> Doubles:
        taken, passed = weights * (harm == outcome), weights * (harm_otherwise == outcome)
        counts: Doubles = np.maximum(0, passed.sum() + (taken - passed)[order].cumsum())
        return counts

    ends = cuts(confidence[order])
    scores = _score(count(1)[ends], count(-1)[ends], weights.sum(), tolerance)
    lost = (np.eye(truth.max() + 1)[truth] * (harm - harm_otherwise)[:, None])[order].cumsum(0)[ends]  # [ends, K]
    keeps_every_option = (lost <= np.maximum(MOST_LOST_ROWS, MOST_LOST_SHARE * np.bincount(truth))).all(1)
    safe = ends[np.logical_and.accumulate((scores <= NormalDist().inv_cdf(risk)) & keeps_every_option)]
    return float(confidence[order][safe[-1]]) if len(safe) else None


def fewest_rows(tolerance: float, risk: float = RISK) -> int:
    """The fewest rows on which a stage can be shown to be safe, even if it harms none of them."""
    return math.ceil(NormalDist().inv_cdf(risk) ** 2 * (1 - tolerance) / tolerance)


def _score(spoilt: Doubles, mended: Doubles, rows: float, tolerance: float) -> Doubles:
    """Tango's (1998) score statistic for a difference of paired shares: standard errors above the tolerance."""
    linear = (2 * rows - spoilt + mended) * tolerance - spoilt - mended
    variance = tolerance * (1 - tolerance)
    # The likeliest share of mended answers, if the harm were exactly the tolerance.
    mended_share = (np.sqrt(linear**2 + 8 * rows * mended * variance) - linear) / (4 * rows)
    score: Doubles = (spoilt - mended - rows * tolerance) / np.sqrt(rows * (2 * mended_share + variance))
    return score
