"""Fits a read-out, and predicts each row as if it had not been seen.

Ridge regression has a closed form for those held-out predictions. A small logistic model then learns how far to trust
them beside the model's own logits (pre-validation: Tibshirani and Efron, 2002).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg import cholesky, lapack
from scipy.optimize import minimize
from scipy.special import log_softmax

from kev_kernels.tree import Floats
from kev_mlx.arrays import Doubles, Integers, Mask
from kev_mlx.fitted.readouts import Readout

PENALTIES = (0.03, 0.1, 0.3, 1.0)  # for features of unit length
# Standard deviations of the Gaussian priors, which keep a few labels from making a read-out sure.
SCALE_PRIOR = 0.5  # about 1, for the factor on the model's logits
PROBE_PRIOR = 10.0
BIAS_PRIOR = 0.5


@dataclass(frozen=True)
class Split:
    """How N rows are held out. The rows of a group are always held out together."""

    groups: Integers  # [N], numbered from 0
    folds: Integers  # [N]

    @property
    def group_count(self) -> int:
        return int(self.groups.max(initial=-1)) + 1

    def held_out(self) -> Iterator[Mask]:
        return (self.folds == fold for fold in np.unique(self.folds))

    def subset(self, rows: Mask) -> Self:
        return type(self)(np.unique(self.groups[rows], return_inverse=True)[1], self.folds[rows])

    def group_means(self, values: Doubles) -> Doubles:
        means: Doubles = np.bincount(self.groups, values) / np.bincount(self.groups)
        return means


class Candidate(NamedTuple):
    readout: Readout  # fitted on all rows
    held_out: Doubles  # [N, K]: each row's logits from a fit without it


class Probe(NamedTuple):
    weights: Doubles  # [B, H, K]
    bias: Doubles  # [K]
    held_out: Doubles  # [N, K]


class _Blend(NamedTuple):
    scale: float
    probe_scale: float
    bias: Doubles
    loss: float

    def __call__(self, logits: Doubles, probe: Doubles) -> Doubles:
        return self.scale * logits + self.probe_scale * probe + self.bias


def fit_scale(logits: Doubles, labels: Integers, split: Split, hidden: int) -> Candidate:
    """A temperature alone."""
    nothing = Probe(np.zeros((0, hidden, logits.shape[1])), np.zeros(logits.shape[1]), np.zeros_like(logits))
    return calibrate_probes([nothing], labels, split, logits)


def fit_probes(features: Floats, targets: Sequence[Doubles], split: Split) -> list[list[Probe]]:
    """For each question's targets [N, K], a probe on `features` [N, B, H] at each penalty, all solved together."""
    probes, stops = list(_ridge(features, np.hstack(targets), split)), np.cumsum([each.shape[1] for each in targets])
    return [
        [Probe(*(part[..., start:stop] for part in probe)) for probe in probes] for start, stop in pairwise([0, *stops])
    ]


def calibrate_probes(probes: list[Probe], labels: Integers, split: Split, logits: Doubles | None = None) -> Candidate:
    """The best of the probes, scaled to fit the labels beside the model's `logits`, if it has run."""
    logits = np.zeros_like(probes[0].held_out) if logits is None else logits
    blends = [_blend(logits, probe.held_out, labels) for probe in probes]
    blend, probe = min(zip(blends, probes, strict=True), key=lambda pair: pair[0].loss)
    held_out = np.empty_like(logits)
    for held in split.held_out():
        held_out[held] = _blend(logits[~held], probe.held_out[~held], labels[~held])(logits[held], probe.held_out[held])
    parts = blend.probe_scale * probe.weights, blend.probe_scale * probe.bias + blend.bias, blend.scale
    return Candidate(Readout(*(np.array(part, np.float32) for part in parts)), held_out)


def standard_spread(features: Floats) -> Floats:
    """Each feature's standard deviation over the rows, with a floor so that a constant one is not blown up."""
    variance = features.var(0)
    spread: Floats = np.sqrt(variance + 0.01 * variance.mean(-1, keepdims=True) + 1e-12)
    return spread


def _ridge(features: Floats, targets: Doubles, split: Split) -> Iterator[Probe]:
    """One probe for each penalty. There are more features than rows, so it is solved in the rows' space."""
    rows, blocks, hidden = features.shape
    mean, spread = features.mean(0), standard_spread(features) * (blocks * hidden) ** 0.5
    standard = ((features - mean) / spread).reshape(rows, -1)
    kernel = standard @ standard.T + 1  # the constant is the intercept's feature
    shared = [np.flatnonzero(split.groups == group) for group in np.flatnonzero(np.bincount(split.groups) > 1)]
    for penalty in PENALTIES:
        root = _inverse_root(kernel, penalty)
        dual = root.T @ (root @ targets.astype(np.float32))
        errors = dual / np.einsum("ij,ij->j", root, root)[:, None]  # of each row, were it left out
        for members in shared:
            errors[members] = np.linalg.solve(root[:, members].T @ root[:, members], dual[members])
        weights = (standard.T @ dual).reshape(blocks, hidden, -1) / spread[..., None]
        yield Probe(weights, dual.sum(0) - np.tensordot(mean, weights), targets - errors)


def _inverse_root(kernel: Floats, penalty: float) -> Floats:
    """R such that R^T R is the inverse of the penalized kernel. Most of a large fit's time is here."""
    penalized = kernel.copy().T  # symmetric, and now in LAPACK's order
    penalized[np.diag_indices_from(penalized)] += penalty
    root: Floats = lapack.strtri(cholesky(penalized, lower=True, overwrite_a=True), lower=True, overwrite_c=True)[0]
    return root


def _blend(logits: Doubles, probe: Doubles, labels: Integers) -> _Blend:
    """The most probable two scales and biases. With no probe there are no biases, which leaves a temperature."""
    options, rows = logits.shape[1], np.arange(len(labels))
    centre = np.array([1.0, 0.0, *[0.0] * options])
    prior = np.array([SCALE_PRIOR, PROBE_PRIOR, *[BIAS_PRIOR * probe.any()] * options])

    def loss_and_gradient(deviations: Doubles) -> tuple[float, Doubles]:
        scale, probe_scale, *bias = centre + prior * deviations
        log_p = log_softmax(scale * logits + probe_scale * probe + bias, axis=1)
        errors = np.exp(log_p)
        errors[rows, labels] -= 1
        gradient = np.array([np.vdot(errors, logits), np.vdot(errors, probe), *errors.sum(0)])
        return deviations @ deviations / 2 - log_p[rows, labels].sum(), deviations + prior * gradient

    no_negative_scale = [(-1 / SCALE_PRIOR, None), (0, None), *[(None, None)] * options]
    best = minimize(loss_and_gradient, np.zeros(len(centre)), jac=True, method="L-BFGS-B", bounds=no_negative_scale)
    values = centre + prior * best.x
    return _Blend(values[0], values[1], values[2:], best.fun)
