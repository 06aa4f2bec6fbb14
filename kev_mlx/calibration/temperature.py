"""The one temperature with the lowest log loss."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from kev_mlx.arrays import Doubles, Integers, softmax
from kev_mlx.evaluation.scored import ScoredQuestion

GRID = 2 ** (-2 + np.arange(121) / 30)  # upstream's


class LogLoss:
    """Each question's log loss, as a function of its temperature."""

    def __init__(self, questions: Sequence[ScoredQuestion]) -> None:
        logits, by_shape = [question.raw_logits for question in questions], defaultdict(list)
        for index, values in enumerate(logits):
            by_shape[values.shape].append(index)
        self._labels = np.array([question.label for question in questions])
        self._stacks = [(np.array(found), np.array([logits[i] for i in found])) for found in by_shape.values()]

    def __call__(self, temperatures: float | Doubles) -> Doubles:
        right = np.empty(len(self._labels))
        for found, logits in self._stacks:  # [questions, orders, options]
            probabilities = softmax(logits / np.broadcast_to(temperatures, right.shape)[found, None, None]).mean(1)
            right[found] = probabilities[np.arange(len(found)), self._labels[found]]
        return -np.log(np.maximum(right, np.finfo(float).tiny))


def fit_temperatures(questions: Sequence[ScoredQuestion], fold_of: Integers) -> tuple[float, list[float]]:
    """The best temperature for all the questions and, if there are several folds, the best without each fold."""
    loss = LogLoss(questions)
    losses = np.array([np.bincount(fold_of, loss(temperature)) for temperature in GRID])  # [temperatures, folds]
    others = [np.delete(losses, fold, 1) for fold in range(losses.shape[1]) if fold_of.any()]
    best, *without = (float(GRID[part.sum(1).argmin()]) for part in (losses, *others))
    return best, without
