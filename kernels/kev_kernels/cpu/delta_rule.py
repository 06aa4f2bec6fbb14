"""The gated delta rule in chunks of N tokens:  M <- g M;  M <- M + beta (v - M k) k^T;  o = M q.

Within a chunk, the tokens' corrections to M solve one triangular system, so only M passes between chunks.
Arrays are [chunks, Hk, G, N, width], where G is Hv / Hk, or 1 for q and k.
"""

from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from kev_kernels.cpu.arrays import Floats, inverse_rms

LOWEST_LOG_DECAY = -30  # a stronger decay counts as complete, because subnormal numbers are slow


class Systems(NamedTuple):
    """All that does not depend on M, for a batch of chunks."""

    kq: Floats  # the keys and then the queries, decayed since the chunk's start
    v: Floats
    solve: Floats  # from errors to corrections
    mix: Floats  # from corrections to outputs
    k_at_end: Floats  # decayed until the chunk's end
    decay: Floats  # over the whole chunk

    @classmethod
    def of(cls, q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats) -> Self:
        """q and k are not yet normalised. The gates have a width of 1."""
        size, width = k.shape[-2:]
        # The model divides by sqrt(sum + 1e-6): an RMS norm with a smaller epsilon, over sqrt(Dk).
        k_scale, q_scale = inverse_rms(k, 1e-6 / width) * width**-0.5, inverse_rms(q, 1e-6 / width) / width
        total = np.cumsum(log_decay, axis=-2, dtype=np.float64)  # its differences must stay exact when it is large
        since_start, between = _decay(total), _decay(total - total.mT) * np.tri(size, dtype=np.float32) * k_scale.mT

        kq = np.empty((*v.shape[:-2], 2 * size, width), np.float32)
        np.multiply(k, k_scale * since_start, out=kq[..., :size, :])
        np.multiply(q, q_scale * since_start, out=kq[..., size:, :])
        k_at_end = k * between[..., -1, :, None]
        k_t = np.ascontiguousarray(k.mT)  # numpy takes a slower path for a matrix times its own transpose
        solve = _invert_identity_minus((k @ k_t) * between * (-beta * k_scale)) * beta.mT
        return cls(kq, v, solve, (q @ k_t) * between * q_scale, k_at_end, since_start[..., -1:, :])

    def advance(self, chunk: int, matrix: Floats | None, continued: bool, out: Floats) -> Floats | None:
        """Write one chunk's outputs, and return its final matrix if it is continued. None stands for zeros."""
        kq, v, solve, mix, k_at_end, decay = (array[chunk] for array in self)
        if matrix is None:
            corrections = solve @ v
            np.matmul(mix, corrections, out=out)
        else:
            recalled, size = kq @ matrix.mT, v.shape[-2]
            corrections = solve @ (v - recalled[..., :size, :])
            np.add(mix @ corrections, recalled[..., size:, :], out=out)
        if not continued:
            return None
        learned: Floats = corrections.mT @ k_at_end
        if matrix is not None:
            learned += matrix * decay
        return learned


def _decay(logarithm: NDArray[np.float64]) -> Floats:
    exponent = logarithm.astype(np.float32).clip(LOWEST_LOG_DECAY, 0)
    decay: Floats = np.exp(exponent) * (exponent > LOWEST_LOG_DECAY)
    return decay


def _invert_identity_minus(lower: Floats) -> Floats:
    """Of a triangular matrix, with its diagonal taken as zeros. It inverts blocks of 4, then 8, and so on."""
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
