"""How two runs differ where nobody knows the right answers."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kev_mlx.arrays import Doubles
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.threshold import CoverageCurve, share_interval
from kev_mlx.protocol.response import DECIMALS

LARGEST = 10


@dataclass(frozen=True)
class MatchedThreshold:
    reference_threshold: float
    reference_share: float  # of decisions automated
    unchanged_share: float  # the candidate's, at the reference's threshold
    threshold: float | None  # None if the reference automates nothing
    share: float
    agreement: float | None  # among those that the candidate then automates


@dataclass(frozen=True)
class Agreement:
    questions: int
    agreement: float
    interval: tuple[float, float]
    mean_distance: float  # total variation between the two distributions
    on_probability: MatchedThreshold
    on_confidence: MatchedThreshold | None  # on the response's `confidence`, which a noul lacks


@dataclass(frozen=True)
class Disagreement:
    line: int
    id: str
    question: str
    distance: float
    reference: tuple[str, float]  # the answer and its probability
    candidate: tuple[str, float]


def largest_disagreements(pairs: Sequence[tuple[ScoredQuestion, ScoredQuestion]]) -> list[Disagreement]:
    differing = ((a, b) for a, b in pairs if a.answer_key != b.answer_key)
    return [
        Disagreement(a.line, a.id, a.question, _distance(a, b), _verdict(a), _verdict(b))
        for a, b in heapq.nlargest(LARGEST, differing, lambda pair: _distance(*pair))
    ]


def agreement(pairs: Sequence[tuple[ScoredQuestion, ScoredQuestion]], threshold: float) -> Agreement:
    same = np.array([a.answer_key == b.answer_key for a, b in pairs], float)
    probabilities = np.array([(a.confidence, b.confidence) for a, b in pairs])
    confidences = np.array([(a.api_confidence, b.api_confidence) for a, b in pairs], float)  # None becomes NaN
    return Agreement(
        len(pairs),
        float(same.mean()),
        share_interval(int(same.sum()), len(pairs)),
        float(np.mean([_distance(a, b) for a, b in pairs])),
        _match(probabilities, same, threshold),
        None if np.isnan(confidences).any() else _match(confidences, same, threshold),
    )


def _match(values: Doubles, same: Doubles, threshold: float) -> MatchedThreshold:
    """The candidate's threshold that automates nearest to as many decisions; the higher one of two as near."""
    reference, candidate = values.round(DECIMALS).T
    share, unchanged = float((reference >= threshold).mean()), float((candidate >= threshold).mean())
    if not share:
        return MatchedThreshold(threshold, share, unchanged, None, 0.0, None)
    thresholds, accepted, differing, _ = CoverageCurve.of(candidate, same)
    best = np.abs(accepted - (reference >= threshold).sum()).argmin()
    matched_share, agreeing = float(accepted[best] / len(same)), float(1 - differing[best] / accepted[best])
    return MatchedThreshold(threshold, share, unchanged, float(thresholds[best]), matched_share, agreeing)


def _distance(a: ScoredQuestion, b: ScoredQuestion) -> float:
    """Total variation. Options are matched by name, since two wordings may list different ones."""
    others = dict(zip(b.keys, b.probabilities, strict=True))
    return sum(max(0.0, p - others.get(key, 0.0)) for key, p in zip(a.keys, a.probabilities, strict=True))


def _verdict(one: ScoredQuestion) -> tuple[str, float]:
    return one.answer_key, one.confidence
