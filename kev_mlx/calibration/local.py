"""Fitting a local calibration, which gives each question its own temperature."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize

from kev_kernels.tree import Floats
from kev_mlx.arrays import Doubles
from kev_mlx.calibration.temperature import GRID, LogLoss
from kev_mlx.evaluation.scored import ScoredQuestion, group_numbers
from kev_mlx.models.local_calibration import LocalCalibration, directions, logistic

MOST_NEIGHBOURS = 2048  # bounds the size of the head, and the work for each answer
SLOPE_PENALTY = 0.005  # keeps the curve from becoming a step
TEMPERATURE_PENALTY = 1.0  # with few labels, keeps the fit from trading a low temperature against a low curve


class LocalFit(NamedTuple):
    calibration: LocalCalibration
    temperature: float  # where the model is trusted in full

    def apply(self, question: ScoredQuestion, rows: Floats) -> ScoredQuestion:
        """The question as a model with this calibration answers it. `rows` is [orders, H]."""
        logits = question.raw_logits * self.calibration.factors(rows)
        return replace(question, logits=logits.tolist()).at(self.temperature)


def fit_local(questions: Sequence[ScoredQuestion], option_rows: Sequence[Floats]) -> LocalFit:
    """Keep the questions as neighbours, and fit the temperature and the curve by log loss."""
    kept = np.sort(np.random.default_rng(0).permutation(len(questions))[:MOST_NEIGHBOURS])
    questions, rows = [questions[index] for index in kept], np.stack([option_rows[index][0] for index in kept])
    mean, spread = rows.mean(0), rows.std(0) + 1e-6
    skills = np.array([1 if q.correct else -1 / (len(q.keys) - 1) for q in questions], np.float32)
    skills *= [len(question.keys) > 1 for question in questions]  # one option says nothing of skill
    calibration = LocalCalibration(mean, spread, directions(rows, mean, spread), skills, np.zeros(2, np.float32))

    # A new question will not find its own record among the neighbours, so none of these may.
    groups = group_numbers(questions)
    skill = calibration.skill(calibration.weights(rows) * (groups[:, None] != groups))
    log_loss = LogLoss(questions)

    def objective(parameters: Doubles) -> float:
        log_temperature, curve = parameters[0], parameters[1:]
        penalty = SLOPE_PENALTY * curve[1] ** 2 + TEMPERATURE_PENALTY * log_temperature**2
        return float(log_loss(np.exp(log_temperature) / logistic(curve, skill)).sum() + penalty)

    best = minimize(objective, [0, -1, 4], method="L-BFGS-B", bounds=[np.log(GRID[[0, -1]]), (-8, 8), (0, 40)]).x
    return LocalFit(calibration._replace(curve=best[1:].astype(np.float32)), float(np.exp(best[0])))
