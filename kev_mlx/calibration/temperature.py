"""The temperature with the lowest negative log-likelihood, and how it does on rows that it was not fitted to."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kev_mlx.evaluation.metrics import metrics
from kev_mlx.evaluation.scored import ScoredQuestion, folds
from kev_mlx.result import Doubles, softmax

GRID = 2 ** (-2 + np.arange(121) / 30)
FEWEST_ERRORS = 5  # with fewer to hold it back, the fit runs towards certainty
TOO_FEW_ERRORS = (
    f"With under {FEWEST_ERRORS} wrong answers, the fit would make the model too sure. "
    "Label more records, or harder ones."
)


@dataclass(frozen=True)
class Calibration:
    temperature: float
    shipped_temperature: float
    at_grid_end: bool  # the best temperature may lie beyond it
    safe: bool  # False if it makes the model surer on the strength of too few errors
    questions: int
    raw: dict[str, float | None]  # at temperature 1
    before: dict[str, float | None]
    after: dict[str, float | None]
    out_of_fold: dict[str, float | None] | None  # None if all rows are of one group
    fold_temperatures: list[float]
    about: dict[str, Any] = field(default_factory=dict)  # the model and the data


def fit_temperature(rows: Sequence[ScoredQuestion]) -> float:
    return _best(_losses(rows, np.zeros(len(rows), np.intp))[:, 0])


def cross_validate(rows: Sequence[ScoredQuestion]) -> Calibration:
    fold_of = folds(rows)
    losses = _losses(rows, fold_of)
    fitted, count = _best(losses.sum(1)), losses.shape[1]
    others = [_best(np.delete(losses, fold, 1).sum(1)) for fold in range(count)] if count > 1 else []
    return Calibration(
        temperature=fitted,
        shipped_temperature=rows[0].temperature,
        at_grid_end=fitted in (GRID[0], GRID[-1]),
        safe=is_safe(rows, fitted, rows[0].temperature),
        questions=len(rows),
        raw=metrics([row.at(1.0) for row in rows]),
        before=metrics(rows),
        after=metrics([row.at(fitted) for row in rows]),
        out_of_fold=metrics([row.at(others[f]) for row, f in zip(rows, fold_of, strict=True)]) if others else None,
        fold_temperatures=others,
    )


def is_safe(rows: Sequence[ScoredQuestion], fitted: float, previous: float) -> bool:
    return fitted >= previous or sum(row.answer != row.label for row in rows) >= FEWEST_ERRORS


def _losses(rows: Sequence[ScoredQuestion], fold_of: NDArray[np.intp]) -> Doubles:
    """[temperatures, folds]: the summed negative log-likelihood."""
    raw, by_shape = [row.raw_logits for row in rows], defaultdict(list)
    for index, values in enumerate(raw):
        by_shape[values.shape].append(index)
    losses = np.zeros((len(GRID), fold_of.max() + 1))
    for found in by_shape.values():
        logits, labels = np.array([raw[index] for index in found]), np.array([rows[index].label for index in found])
        for total, temperature in zip(losses, GRID, strict=True):
            right = softmax(logits / temperature).mean(1)[np.arange(len(found)), labels]
            total -= np.bincount(fold_of[found], np.log(np.maximum(right, np.finfo(float).tiny)), len(total))
    return losses


def _best(losses: Doubles) -> float:
    return float(GRID[losses.argmin()])
