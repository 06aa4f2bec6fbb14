"""Chooses between a model's own answers, a temperature, and a correction from its hidden states."""

from typing import NamedTuple

import numpy as np
from scipy.special import log_softmax

from kev_kernels.tree import Floats
from kev_mlx.arrays import Doubles, Integers
from kev_mlx.fitted.readouts import Readout
from kev_mlx.fitting.regression import Split, calibrate_probes, fit_probes, fit_scale

FEWEST_ROWS = 20
FEWEST_FOR_HIDDEN_STATES = 40  # with fewer, they win by luck as often as by merit
# A richer method must win on held-out rows by both of these. The ratio refuses a small steady gain that one error
# would undo, and the standard errors refuse a gain that comes from a few rows.
LIKELIHOOD_RATIO = 20
STANDARD_ERRORS = 1.645


class Correction(NamedTuple):
    readout: Readout | None  # None keeps the model's own answers
    held_out: Doubles  # [N, K]


def fit_correction(features: Floats, logits: Doubles, labels: Integers, split: Split) -> Correction:
    """The best correction for labelled rows' `features` [N, B, H] and `logits` [N, K], at the model's temperature."""
    best = Correction(None, logits)
    if split.group_count < FEWEST_ROWS or len(np.unique(split.folds)) < 2:
        return best
    one_hot = np.eye(logits.shape[1])[labels]
    candidates = [fit_scale(logits, labels, split, features.shape[-1])]
    if split.group_count >= FEWEST_FOR_HIDDEN_STATES:
        candidates.append(calibrate_probes(fit_probes(features, [one_hot], split)[0], labels, split, logits))
    for candidate in candidates:
        change = log_softmax(candidate.held_out, axis=1) - log_softmax(best.held_out, axis=1)
        gains = split.group_means((change * one_hot).sum(1))
        if gains.sum() > max(np.log(LIKELIHOOD_RATIO), STANDARD_ERRORS * gains.std(ddof=1) * len(gains) ** 0.5):
            best = Correction(*candidate)
    return best
