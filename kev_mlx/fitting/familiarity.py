"""Learns which states are like the fitted ones."""

import numpy as np

from kev_kernels.tree import Floats
from kev_mlx.arrays import Mask
from kev_mlx.fitted.readouts import FAMILIARITY_BLOCK, Familiarity
from kev_mlx.fitting.regression import Split, standard_spread

MOST_DIRECTIONS = 128
FAMILIAR_SHARES = (0.998, 0.97)  # of new states from the same source, which each limit lets through
POWER_ITERATIONS = 4


def fit_familiarity(state_means: Floats, split: Split) -> tuple[Familiarity, Mask]:
    """Fit to `state_means` [N, depths, H]. Also returns which rows are familiar when they are held out."""
    states, novelty = state_means[:, FAMILIARITY_BLOCK], np.empty((len(state_means), 2), np.float32)
    rank = max(1, min(MOST_DIRECTIONS, *(size // 4 for size in states.shape)))
    for held in split.held_out():
        novelty[held] = _principal_directions(states[~held], rank).novelty(state_means[held])
    limits = np.array([np.quantile(*pair) for pair in zip(novelty.T, FAMILIAR_SHARES, strict=True)], np.float32)
    return _principal_directions(states, rank)._replace(limits=limits), np.asarray((novelty <= limits).all(1))


def _principal_directions(states: Floats, rank: int) -> Familiarity:
    """Find them by power iteration: only their span matters, and a full decomposition is slow at real sizes."""
    mean, spread = states.mean(0), standard_spread(states)
    standard = (states - mean) / spread
    directions = np.random.default_rng(0).standard_normal((len(mean), rank), np.float32)
    for _ in range(POWER_ITERATIONS):
        directions = np.linalg.qr(standard.T @ (standard @ directions)).Q
    return Familiarity(mean, spread, directions, np.zeros(2, np.float32))
