"""The gated delta rule in chunks of N tokens:  M <- g M;  M <- M + beta (v - M k) k^T;  o = M q.

Within a chunk, the tokens' corrections to M solve one triangular system, so only M passes between chunks.
Arrays are [chunks, Hk, G, N, width], where G is Hv / Hk, or 1 for q and k.
"""

from functools import cache
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kev_kernels.cpu.arrays import inverse_norm
from kev_kernels.tree import Floats

QUERIES, KEYS = np.s_[..., 0::2, :], np.s_[..., 1::2, :]
LOWEST_LOG_DECAY = -30  # a stronger decay counts as complete, because subnormal numbers are slow


class Systems(NamedTuple):
    """All that does not depend on M, for a batch of chunks."""

    qk: Floats  # each token's query and then its key, decayed since the chunk's start
    v: Floats
    solve: Floats  # from errors to corrections
    mix: Floats  # from corrections to outputs
    k_at_end: Floats  # decayed until the chunk's end
    decay: Floats  # over the whole chunk

    @classmethod
    def of(cls, qk: Floats, v: Floats, log_decay: Floats, beta: Floats) -> Self:
        """`qk` has 2N rows, which are not yet normalised. The gates have a width of 1."""
        scales = inverse_norm(qk, 1e-6)
        scales[QUERIES] *= qk.shape[-1] ** -0.5
        k, k_scale, q_scale = qk[KEYS], scales[KEYS], scales[QUERIES]
        total = log_decay.cumsum(-2, np.float64)  # its differences must stay exact when it is large
        since_start, between = _decay(total), _decay(total - total.mT, _not_later(v.shape[-2])) * k_scale.mT

        products = qk @ k.mT
        solve = _invert_identity_minus(products[KEYS] * between * (-beta * k_scale)) * beta.mT
        mix = products[QUERIES] * between * q_scale
        decayed = qk * (scales * since_start.repeat(2, -2))
        return cls(decayed, v, solve, mix, k * between[..., -1, :, None], since_start[..., -1:, :])

    def advance(self, chunk: int, matrix: Floats | None, continued: bool, out: Floats) -> Floats | None:
        """Write one chunk's outputs, and return its final matrix if it is continued. None stands for zeros."""
        qk, v, solve, mix, k_at_end, decay = (array[chunk] for array in self)
        if matrix is None:
            corrections = solve @ v
            np.matmul(mix, corrections, out=out)
        else:
            recalled = qk @ matrix.mT
            corrections = solve @ (v - recalled[KEYS])
            np.add(mix @ corrections, recalled[QUERIES], out=out)
        if not continued:
            return None
        learned: Floats = corrections.mT @ k_at_end
        if matrix is not None:
            learned += matrix * decay
        return learned


def _decay(logarithm: NDArray[np.float64], wanted: NDArray[np.bool_] | bool = True) -> Floats:
    exponent = np.where((logarithm < LOWEST_LOG_DECAY) | ~np.asarray(wanted), -np.inf, logarithm)
    decay: Floats = np.exp(exponent, dtype=np.float32)
    return decay


@cache
def _not_later(size: int) -> NDArray[np.bool_]:
    return np.tri(size, dtype=bool)


def _invert_identity_minus(lower: Floats) -> Floats:
    """The inverse of I - L, for the strictly lower triangle L. It inverts blocks of 4, then 8, and so on."""
    rows = lower.shape[-1]
    side = 1 << (rows - 1).bit_length()
    inverse = np.zeros((*lower.shape[:-2], side, side), np.float32)
    inverse[..., :rows, :rows] = lower
    flat = inverse.reshape(-1, side * side)
    flat[:, :: side + 1] = 1
    for size in (2**level for level in range(1, side.bit_length() - 1)):
        count = side // (2 * size)
        blocks = np.einsum("bnink->bnik", flat.reshape(-1, count, 2 * size, count, 2 * size))  # a view
        blocks[..., size:, :size] = blocks[..., size:, size:] @ blocks[..., size:, :size] @ blocks[..., :size, :size]
    return inverse[..., :rows, :rows]
