"""Accuracy and calibration of labelled questions. Confidence here is the largest probability.

Each metric is a function of how many times each question counts. A bootstrap resample is then only a vector of
weights, and many are measured at once. A metric with nothing to measure is NaN, or None in results.
"""

import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from typing import TypeVar

import numpy as np

from kev_mlx.arrays import Doubles, Integers
from kev_mlx.errors import KevError
from kev_mlx.evaluation.scored import FLOOR, ScoredQuestion, indices_by
from kev_mlx.records.record import Record

RecordOrQuestion = TypeVar("RecordOrQuestion", ScoredQuestion, Record)
Values = dict[str, Doubles]  # each [resamples]
Statistic = Callable[[Doubles], Values]  # of weights [resamples, questions]
SourceGroups = Mapping[str, Sequence[str]]  # a name and its sources

BINS = 10
CONFIDENT = 0.9
ERROR_BUDGETS = {"coverage_at_5pct_error": 0.05, "coverage_at_1pct_error": 0.01}


def metrics(scored: Sequence[ScoredQuestion], groups: SourceGroups | None = None) -> dict[str, float | None]:
    """Every metric by name, without intervals."""
    return {name: number(value[0]) for name, value in overall(scored, groups)(np.ones((1, len(scored)))).items()}


def uniform_metrics(scored: Sequence[ScoredQuestion], groups: SourceGroups | None = None) -> dict[str, float]:
    """The log scores of uniform guessing, which gives every option the same probability."""
    losses = np.log([len(one.keys) for one in scored])
    [macro] = _macro_score(scored, losses, groups)(np.ones((1, len(scored))))
    return {"nll": float(losses.mean()), "exp_neg_macro_nll": float(macro)}


def headline_only(items: Iterable[RecordOrQuestion]) -> list[RecordOrQuestion]:
    if not (chosen := [item for item in items if item.headline]):
        raise KevError('Nothing to measure: every record has a variant other than "clean" or the source "unknowable".')
    return chosen


def overall(scored: Sequence[ScoredQuestion], groups: SourceGroups | None = None) -> Statistic:
    """The pooled metrics, and the score that weighs sources and their groups equally."""
    pooled, macro = PooledMetrics(scored), _macro_score(scored, np.array([log_loss(one) for one in scored]), groups)
    return lambda weights: pooled(weights) | {"exp_neg_macro_nll": macro(weights)}


def _macro_score(
    scored: Sequence[ScoredQuestion], losses: Doubles, groups: SourceGroups | None
) -> Callable[[Doubles], Doubles]:
    """exp(−loss), averaged within each source, then over a group's sources, then over the groups."""
    sources = {source: np.array(found) for source, found in indices_by(scored, lambda one: one.source).items()}
    grouped = source_groups(sources, groups)

    def measure(weights: Doubles) -> Doubles:
        nll = {name: ratio(weights[:, at] @ losses[at], weights[:, at].sum(1)) for name, at in sources.items()}
        score: Doubles = np.exp(-np.mean([np.mean([nll[source] for source in group], 0) for group in grouped], 0))
        return score

    return measure


def accuracy_by_question(scored: Sequence[ScoredQuestion]) -> Statistic:
    questions = indices_by(scored, lambda one: one.question)
    order = np.concatenate(list(questions.values()))
    firsts = np.cumsum([0, *map(len, questions.values())])[:-1]
    correct = confidence_and_correct(scored)[1][order]

    def measure(weights: Doubles) -> Values:
        weights = weights.take(order, 1)
        accuracies = ratio(np.add.reduceat(weights * correct, firsts, 1), np.add.reduceat(weights, firsts, 1))
        return dict(zip(questions, accuracies.T, strict=True))

    return measure


def over_tasks(scored: Sequence[ScoredQuestion]) -> Statistic:
    """Each metric's mean over the tasks that have it."""
    tasks = [PooledMetrics(scored, found) for found in indices_by(scored, lambda one: one.task).values()]

    def measure(weights: Doubles) -> Values:
        measured = [task(weights) for task in tasks]
        stacked = {name: np.array([values[name] for values in measured]) for name in measured[0]}
        return {name: ratio(np.nansum(v, 0), np.isfinite(v).sum(0)) for name, v in stacked.items()}

    return measure


def source_groups(sources: Iterable[str], groups: SourceGroups | None) -> list[Sequence[str]]:
    present = sorted(set(sources))
    if not groups:
        return [present]
    named = sorted(source for group in groups.values() for source in group)
    if named != present:
        raise KevError(f"The groups must name each of the sources {present} once, but they name {named}.")
    return list(groups.values())


class PooledMetrics:
    """The metrics of the questions at `indices`, as a `Statistic` of the weights of all questions."""

    def __init__(self, scored: Sequence[ScoredQuestion], indices: Iterable[int] | None = None) -> None:
        ranked = sorted(range(len(scored)) if indices is None else indices, key=lambda index: -scored[index].confidence)
        self._ranked = np.array(ranked)
        terms = np.array([_terms(scored[index]) for index in ranked])
        confidence, correct = terms[:, 0], terms[:, 1]
        gaps = np.eye(BINS)[confidence_bins(confidence)] * (correct - confidence)[:, None]
        self._terms = np.hstack([terms, gaps])
        self._wrong, self._cuts = 1 - correct, cuts(confidence)

    def __call__(self, weights: Doubles) -> Values:
        weights = weights.take(self._ranked, 1)
        confidence, correct, nll, brier, sure, sure_wrong, scores, distance, ranked, *gaps = (weights @ self._terms).T
        accepted = weights.cumsum(1).take(self._cuts, 1)
        errors = (weights * self._wrong).cumsum(1).take(self._cuts, 1)
        total = accepted[:, -1]
        sums = {
            "acc": correct,
            "nll": nll,
            "brier": brier,
            "ece": np.abs(gaps).sum(0),
            "confident_error_rate": sure_wrong,
            **{name: (accepted * (errors <= budget * accepted)).max(1) for name, budget in ERROR_BUDGETS.items()},
            "coverage_at_0_9": sure,
            "aurc": (np.diff(accepted, prepend=0) * errors / np.maximum(accepted, 1)).sum(1),
            "mean_conf": confidence,
            "confidence_bias": confidence - correct,
        }
        return {name: ratio(value, total) for name, value in sums.items()} | {
            "accuracy_at_0_9": ratio(sure - sure_wrong, sure),
            "error_rate_at_0_9": ratio(sure_wrong, sure),
            "score_mae": ratio(distance, scores),
            "ranked_probability_score": ratio(ranked, scores),
        }


def confidence_and_correct(scored: Sequence[ScoredQuestion]) -> tuple[Doubles, Doubles]:
    return np.array([one.confidence for one in scored]), np.array([one.correct for one in scored], float)


def confidence_bins(confidence: Doubles) -> Integers:
    return np.digitize(confidence, np.linspace(0, 1, BINS + 1)[1:-1])


def cuts(descending: Doubles) -> Integers:
    """The last index of each run of equal values: a threshold cannot part them."""
    return np.flatnonzero(np.diff(descending, append=-np.inf))


def ratio(top: Doubles, bottom: Doubles) -> Doubles:
    quotient: Doubles = top / np.where(bottom > 0, bottom, np.nan)
    return quotient


def number(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


def log_loss(one: ScoredQuestion) -> float:
    assert one.label is not None
    return -math.log(max(one.probabilities[one.label], FLOOR if one.logits is None else sys.float_info.min))


def _terms(one: ScoredQuestion) -> tuple[float, ...]:
    """What the question adds to each sum of `PooledMetrics`."""
    assert one.label is not None
    p, label, confidence, correct = one.probabilities, one.label, one.confidence, one.correct
    brier = sum((value - (index == label)) ** 2 for index, value in enumerate(p))
    sure, is_score, distance, ranked = confidence >= CONFIDENT, one.type == "score", 0.0, 0.0
    if is_score:
        distance = abs(sum(level * value for level, value in enumerate(p)) - label)
        ranked = sum((below - (level >= label)) ** 2 for level, below in enumerate(accumulate(p[:-1])))
        ranked /= max(1, len(p) - 1)
    return confidence, correct, log_loss(one), brier, sure, sure and not correct, is_score, distance, ranked
