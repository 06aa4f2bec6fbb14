"""What a fit learns, and how it is applied. Plain numpy, because this runs for every request.

Shapes: H is the hidden size and K a question's options. Leading axes are rows, or absent for one row.
"""

from typing import NamedTuple

import numpy as np

from kev_kernels.tree import Floats
from kev_mlx.arrays import Doubles, Mask, softmax

POOLED_FRACTIONS = (1 / 8, 1 / 4, 1 / 2, 4 / 5)
FAMILIARITY_BLOCK = 1  # the first pooled depth after the embeddings; deeper ones tell topics apart less well


def pooled_depths(layers: int) -> tuple[int, ...]:
    """The numbers of layers after which a state's rows are averaged. 0 is the embeddings."""
    return (0, *sorted({max(1, round(layers * part)) for part in POOLED_FRACTIONS}))


def model_features(state_means: Floats, decide_rows: Floats) -> Floats:
    """What a correction reads, [..., depths + 1, H]: the state's mean at each pooled depth, then the DECIDE row."""
    return np.concatenate([state_means, decide_rows[..., None, :]], -2)


class Readout(NamedTuple):
    """Logits as a linear function of B hidden vectors, and of the model's own logits where it has run."""

    weights: Floats  # [B, H, K]; B is 0 for a temperature alone
    bias: Floats  # [K]
    scale: Floats  # [], of the model's logits

    def __call__(self, features: Floats, logits: Doubles | float = 0.0) -> Doubles:
        """Reads the first B of `features` [..., blocks, H]."""
        blocks, hidden, options = self.weights.shape
        flat = features[..., :blocks, :].reshape(*features.shape[:-2], blocks * hidden)
        linear = flat @ self.weights.reshape(blocks * hidden, options) + self.bias
        return np.asarray(linear + self.scale * logits, np.float64)


class Familiarity(NamedTuple):
    """The main directions in which the fitted states vary. One on another subject points elsewhere; noise lies far."""

    mean: Floats  # [H]
    spread: Floats  # [H]
    directions: Floats  # [H, rank], orthonormal
    limits: Floats  # [2]: the most of each kind of `novelty` that a familiar state has

    def novelty(self, state_means: Floats) -> Floats:
        """[..., 2]: the squared distance from the mean, and the share of it that lies outside the directions."""
        offset = (state_means[..., FAMILIARITY_BLOCK, :] - self.mean) / self.spread
        inside, whole = np.square(offset @ self.directions).sum(-1), np.square(offset).sum(-1)
        return np.stack([whole, 1 - inside / np.maximum(whole, 1e-12)], -1)

    def knows(self, state_means: Floats) -> Mask:
        return np.asarray((self.novelty(state_means) <= self.limits).all(-1))


class Shortcut(NamedTuple):
    readout: Readout
    familiarity: Familiarity
    threshold: float  # the least confidence at which it answers
    longest_state: int  # in tokens

    def accepts(self, state_means: Floats, logits: Doubles) -> Mask:
        return (confidence(logits) >= self.threshold) & self.familiarity.knows(state_means)


def confidence(logits: Doubles) -> Doubles:
    largest: Doubles = softmax(logits).max(-1)
    return largest


class ModelStage(NamedTuple):
    """A whole model's answer to a fitted question."""

    correction: Readout | None
    threshold: float  # below this confidence the next model answers; 0 if this is the last

    def logits(self, features: Floats, logits: Doubles) -> Doubles:
        return logits if self.correction is None else self.correction(features, logits)


class Chain(NamedTuple):
    """The stages that may answer one question, in the order in which they are tried. At least one model is there."""

    shortcut: Shortcut | None
    parent: ModelStage | None
    larger: ModelStage | None
