from dataclasses import replace

import numpy as np
from pytest import approx

from kev_mlx.calibration.answers import Answers
from kev_mlx.calibration.choosing import choose_calibration
from kev_mlx.calibration.temperature import GRID, fit_temperatures
from kev_mlx.evaluation.metrics import metrics
from kev_mlx.evaluation.scored import folds
from tests.evaluation.material import random_rows, row


def fit_temperature(rows):
    return fit_temperatures(rows, np.zeros(len(rows), int))[0]


def test_the_fit_finds_the_true_temperature_from_logits_or_probabilities():
    rows = random_rows(3000, sharpness=2, spread=1)
    assert fit_temperature(rows) == approx(2, rel=0.08)
    assert fit_temperature([replace(r.at(1.6), logits=None) for r in rows]) == fit_temperature(rows)


def test_the_first_of_equal_temperatures_wins():
    assert fit_temperature([row([0.5, 0.5], 0)]) == GRID[0] == 0.25


def test_each_fold_is_scored_at_the_temperature_of_the_others():
    rows = [replace(r, group=str(index // 2)) for index, r in enumerate(random_rows(60, sharpness=2))]
    fit, fold_of = choose_calibration(Answers(rows, rows, [])), folds(rows)
    assert np.bincount(fold_of).tolist() == [12] * 5
    assert (fold_of[::2] == fold_of[1::2]).all()
    others = [fit_temperature([r for r, f in zip(rows, fold_of, strict=True) if f != fold]) for fold in range(5)]
    assert fit.out_of_fold == metrics([r.at(others[f]) for r, f in zip(rows, fold_of, strict=True)])
    assert fit.after["nll"] < fit.out_of_fold["nll"] < fit.before["nll"]


def test_copies_of_a_request_share_a_fold():
    rows = [replace(r, digest=str(index % 2)) for index, r in enumerate(random_rows(40))]
    assert len(choose_calibration(Answers(rows, rows, [])).fold_temperatures) == 2
