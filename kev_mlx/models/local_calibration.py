"""A calibration that trusts an answer as far as the model was right on questions like it."""

from collections.abc import Mapping
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kev_convert.formats.head import LOCAL
from kev_kernels.tree import Floats

# Stored calibrations were fitted with these two, so changing either needs new tensor names.
SHARPNESS = 4  # the power of the cosine similarity: a question at 0.5 weighs a sixteenth of an identical one
PRIOR_GUESSES = 2  # a prior of identical questions answered by chance, so an unfamiliar question has no skill


class LocalCalibration(NamedTuple):
    """A question is represented by the mean of its options' read-out rows, [H]. N labelled questions are kept."""

    mean: Floats  # [H]
    spread: Floats  # [H]
    neighbours: Floats  # [N, H], standardized and of length 1
    skills: Floats  # [N]: 1 for a right answer; negative for a wrong one, so that guessing averages 0
    curve: Floats  # [2]: the intercept and the slope from skill to the logit of the factor

    @classmethod
    def from_head(cls, tensors: Mapping[str, Floats]) -> Self | None:
        found = {name.removeprefix(LOCAL): tensor for name, tensor in tensors.items() if name.startswith(LOCAL)}
        return cls(**found) if found else None

    def head_tensors(self) -> dict[str, Floats]:
        return {LOCAL + name: tensor for name, tensor in self._asdict().items()}

    def factors(self, rows: Floats) -> Floats:
        """[B, H] -> [B, 1]: what to multiply each question's logits by, from 0 (a guess) to 1."""
        return logistic(self.curve, self.skill(self.weights(rows)))[:, None]

    def weights(self, rows: Floats) -> Floats:
        """[B, H] -> [B, N]. Smooth in the rows, so that rounding cannot make an answer jump."""
        weights: Floats = np.maximum(directions(rows, self.mean, self.spread) @ self.neighbours.T, 0) ** SHARPNESS
        return weights

    def skill(self, weights: Floats) -> Floats:
        """[B, N] -> [B]."""
        skill: Floats = weights @ self.skills / (weights.sum(1) + PRIOR_GUESSES)
        return skill


def directions(rows: Floats, mean: Floats, spread: Floats) -> Floats:
    standardized = (rows - mean) / spread
    unit: Floats = standardized / np.maximum(np.linalg.norm(standardized, axis=1, keepdims=True), 1e-12)
    return unit


def logistic(curve: NDArray[np.floating], skill: Floats) -> Floats:
    factors: Floats = 1 / (1 + np.exp(-curve[0] - curve[1] * skill))
    return factors
