"""95% intervals from resampling whole groups within each source, and paired differences between two runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kev_mlx.arrays import Doubles
from kev_mlx.evaluation.metrics import Statistic, Values, number, over_tasks, overall
from kev_mlx.evaluation.pairing import paired
from kev_mlx.evaluation.scored import ScoredQuestion, clusters_by_source

RESAMPLES = 1000
WEIGHTS_AT_ONCE = 2**20
RESOLUTION = 5e-5  # responses have four decimals
FEWEST_GROUPS = 10  # with fewer to draw from, an interval is too narrow to show that a difference is real


class Estimate(NamedTuple):
    value: float | None
    interval: tuple[float, float] | None


@dataclass(frozen=True)
class Difference:
    reference: float
    candidate: float
    difference: float  # candidate minus reference
    interval: tuple[float, float]
    noise: bool


def estimate(scored: Sequence[ScoredQuestion], statistics: Sequence[Statistic]) -> list[dict[str, Estimate]]:
    """Each statistic on the whole data and its interval. All see the same resamples."""
    measured = [[statistic(weights) for statistic in statistics] for weights in _weights(scored)]
    return [
        {name: _estimate(value[0], np.concatenate([draw[name] for draw in draws])) for name, value in whole.items()}
        for whole, *draws in zip(*measured, strict=True)
    ]


def paired_differences(
    reference: Sequence[ScoredQuestion], candidate: Sequence[ScoredQuestion], *, macro: bool = True
) -> dict[str, Difference]:
    """The change in each metric that both runs have: averaged over tasks with `macro`, and otherwise pooled."""
    reference, candidate = paired(reference, candidate)
    return differences(reference, *map(over_tasks if macro else overall, (reference, candidate)))


def differences(reference: Sequence[ScoredQuestion], before: Statistic, after: Statistic) -> dict[str, Difference]:
    """The change from `before` to `after`, with an interval. Both see the same resamples of the paired questions."""

    def change(weights: Doubles) -> Values:
        old = before(weights)
        return {name: new - old[name] for name, new in after(weights).items()}

    [changes] = estimate(reference, [change])
    old, new = (statistic(np.ones((1, len(reference)))) for statistic in (before, after))
    few = sum(len(groups) - 1 for groups in clusters_by_source(reference)) < FEWEST_GROUPS

    def is_noise(value: float, low: float, high: float) -> bool:
        return few or low <= 0 <= high or abs(value) < RESOLUTION

    return {
        name: Difference(float(old[name][0]), float(new[name][0]), value, span, is_noise(value, *span))
        for name, (value, span) in changes.items()
        if value is not None and span is not None
    }


def _weights(scored: Sequence[ScoredQuestion]) -> Iterator[Doubles]:
    """[resamples, questions]: the whole data alone, and then the resamples, a few at a time."""
    yield np.ones((1, len(scored)))
    sources = clusters_by_source(scored)
    cluster_of = np.empty(len(scored), np.intp)
    for cluster, members in enumerate(members for source in sources for members in source):
        cluster_of[members] = cluster
    sizes = np.array([len(source) for source in sources])
    choices, first = np.repeat(sizes, sizes), np.repeat(sizes.cumsum() - sizes, sizes)  # for each draw
    random, step = np.random.default_rng(0), max(1, WEIGHTS_AT_ONCE // len(scored))
    for done in range(0, RESAMPLES, step):
        drawn = first + random.integers(choices, size=(min(step, RESAMPLES - done), len(choices)))
        yield np.array([np.bincount(draw, minlength=len(choices)) for draw in drawn], float).take(cluster_of, 1)


def _estimate(value: float, draws: Doubles) -> Estimate:
    if not len(draws := draws[~np.isnan(draws)]):
        return Estimate(number(value), None)
    low, high = np.quantile(draws, [0.025, 0.975])
    return Estimate(number(value), (float(low), float(high)))
