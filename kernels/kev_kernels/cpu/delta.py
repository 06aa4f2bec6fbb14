"""Gated DeltaNet over a tree, in chunks of tokens:  M <- g M;  M <- M + beta (v - M k) k^T;  o = M q.

Within a chunk, the tokens' corrections to M solve one triangular system, and only M passes between chunks.
Heads are independent, so each thread takes some of them through the whole tree. G is Hv / Hk.
"""

from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from kev_kernels.cpu.arrays import Floats, allocate, inverse_rms, times_sigmoid, view
from kev_kernels.cpu.threads import in_parallel, slices
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.shapes import DeltaShape
from kev_kernels.tree import Indices, Prefix, Recurrent, Segment, Tree, once_per_pass

CHUNK = 32  # tokens; a power of two
BATCH = 2**18  # elements of q, k and v that a thread prepares at once
LOWEST_LOG_DECAY = -30  # a stronger decay counts as complete, because subnormal numbers are slow
NOT_LATER = np.tri(CHUNK, dtype=bool)


class Chunk(NamedTuple):
    segment: Segment
    rows: slice
    opens: bool  # it is its segment's first
    continued: bool  # its final matrix is needed


@once_per_pass
def _chunks_of(tree: Tree, width: int) -> tuple[list[Chunk], Indices]:
    """With each one's convolution inputs [W - 1 + CHUNK], as `Tree.taps` numbers them. Padding repeats a row."""
    trunks = set(tree.trunks)
    chunks = [
        Chunk(segment, slice(start, min(start + CHUNK, rows.stop)), start == rows.start, continued)
        for segment, rows in tree.rows.items()
        for start in rows[::CHUNK]
        for continued in [segment in trunks or start + CHUNK < rows.stop]
    ]
    starts, stops = np.array([(chunk.rows.start, chunk.rows.stop) for chunk in chunks], np.int32).T
    padded = np.minimum(starts[:, None] + np.arange(CHUNK, dtype=np.int32), stops[:, None] - 1)
    return chunks, np.concatenate([tree.taps(width)[0][starts, :-1], padded], axis=1)


def gated_delta(
    tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: Recurrent | None
) -> tuple[mx.array, Recurrent | None]:
    shape, (channels, width, _) = DeltaShape.of(weights), weights.conv.shape
    key_heads, key_dim, value_dim = shape.key_heads, shape.key_dim, shape.value_dim
    chunks, windows = _chunks_of(tree, width)
    qkv, taps, norm = view(inputs.qkv), view(weights.conv)[..., 0].T.copy(), view(weights.norm)
    earlier = np.concatenate([view(past.tails).reshape(-1, channels) if past else qkv[:0], np.zeros_like(qkv[:1])])
    result, out = allocate(inputs.z.shape)
    kept, kept_out = allocate((len(tree.kept), shape.value_heads, value_dim, key_dim))
    z, out = (x.reshape(len(qkv), key_heads, -1, value_dim) for x in (view(inputs.z), out))  # [T, Hk, G, Dv]
    matrix_shape = (key_heads, shape.value_heads // key_heads, value_dim, key_dim)
    cached = view(past.matrices).reshape(-1, *matrix_shape) if past else []
    a, b, rates, bias = map(view, (inputs.a, inputs.b, weights.a_log, weights.dt_bias))
    with np.errstate(all="ignore"):
        gates = np.stack([-np.exp(rates) * np.logaddexp(a + bias, 0), 1 / (1 + np.exp(-b))])  # log g, and beta
    # Padding neither decays nor writes, so it leaves the matrix as it was.
    real = np.arange(CHUNK) < np.array([[chunk.rows.stop - chunk.rows.start] for chunk in chunks])
    gates = _by_head(gates[:, windows[:, width - 1 :]] * real[..., None], key_heads, 1)  # [2, B, Hk, G, CHUNK, 1]

    def run_heads(heads: slice) -> None:
        count, keys = heads.stop - heads.start, key_heads * key_dim
        blocks = [(0, key_dim), (keys, key_dim), (2 * keys, out[0, 0].size)]  # q's, k's and v's channels
        parts = [slice(start + heads.start * size, start + heads.stop * size) for start, size in blocks]
        matrices: dict[Segment | Prefix | None, Floats | None] = {None: None}
        matrices.update((prefix, matrix[heads]) for prefix, matrix in zip(tree.prefixes, cached, strict=True))
        step = max(1, BATCH * key_heads // (CHUNK * channels * count))
        for start in range(0, len(chunks), step):
            batch = slice(start, start + step)
            q, k, v = (_convolve(_take(qkv[:, c], earlier[:, c], windows[batch]), taps[:, c]) for c in parts)
            q, k = (_by_head(x, count, key_dim) for x in (q, k))
            systems = _prepare(q, k, _by_head(v, count, value_dim), *gates[:, batch, heads])
            for chunk, *system in zip(chunks[batch], *systems, strict=True):
                segment, rows = chunk.segment, chunk.rows
                matrix = matrices[segment.parent] if chunk.opens else matrices.pop(segment)
                output, matrix = _advance(matrix, chunk.continued, *system)
                matrices[segment] = matrix
                output = output[:, :, : rows.stop - rows.start].transpose(2, 0, 1, 3)
                output *= inverse_rms(output, weights.eps) * norm
                gate = z[rows, heads]
                np.multiply(times_sigmoid(gate, gate, np.empty_like(gate)), output, out=out[rows, heads])
        for segment, matrix in zip(tree.kept, kept_out.reshape(-1, *matrix_shape), strict=True):
            matrix[heads] = matrices[segment]

    in_parallel(run_heads, slices(key_heads, -(-(2**15) * key_heads // qkv.size)))
    if not tree.kept:
        return result.astype(inputs.qkv.dtype), None
    tails = mx.array(_take(qkv, earlier, tree.taps(width)[1]))
    return result.astype(inputs.qkv.dtype), Recurrent(kept, tails.astype(inputs.qkv.dtype))


def _take(rows: Floats, earlier: Floats, indices: Indices) -> Floats:
    """`np.concatenate([rows, earlier])[indices]`, without that copy of `rows`."""
    taken, beyond = rows[np.minimum(indices, len(rows) - 1)], indices >= len(rows)
    taken[beyond] = earlier[indices[beyond] - len(rows)]
    return taken


def _convolve(windows: Floats, taps: Floats) -> Floats:
    """[B, W - 1 + CHUNK, C] -> [B, CHUNK, C], through SiLU."""
    mixed = np.einsum("btcw,wc->btc", sliding_window_view(windows, len(taps), axis=1), taps)
    return times_sigmoid(mixed, mixed, np.empty_like(mixed))


def _by_head(x: Floats, key_heads: int, width: int) -> Floats:
    """[..., CHUNK, Hk * G * D] -> [..., Hk, G, CHUNK, D]"""
    return np.moveaxis(x.reshape(*x.shape[:-1], key_heads, -1, width), -4, -2)


def _prepare(q: Floats, k: Floats, v: Floats, log_decay: Floats, beta: Floats) -> tuple[Floats, ...]:
    """All that does not depend on the matrix, for a batch of chunks: `_advance`'s last arguments."""
    width = k.shape[-1]
    kq = np.empty((*k.shape[:-2], 2 * CHUNK, width), np.float32)
    # The model divides by sqrt(sum + 1e-6): an RMS norm with a smaller epsilon, over sqrt(Dk).
    k = np.multiply(k, inverse_rms(k, 1e-6 / width) * width**-0.5, out=kq[..., :CHUNK, :])
    np.multiply(q, inverse_rms(q, 1e-6 / width) / width, out=kq[..., CHUNK:, :])
    products = kq @ k.mT

    total = np.cumsum(log_decay, axis=-2, dtype=np.float64)  # its differences must stay exact when it is large
    between, since_start = _decay(total - total.mT) * NOT_LATER, _decay(total)
    solve = _invert_unit_lower(beta * between * products[..., :CHUNK, :]) * beta.mT
    return kq, v, solve, between * products[..., CHUNK:, :], since_start, k * between[..., -1, :, None]


def _advance(
    matrix: Floats | None,
    continued: bool,
    kq: Floats,
    v: Floats,
    solve: Floats,
    mix: Floats,
    since_start: Floats,
    k_at_end: Floats,
) -> tuple[Floats, Floats | None]:
    """One chunk's outputs [Hk, G, CHUNK, Dv] and, if it is continued, its final matrix. None stands for zeros."""
    if matrix is None:
        corrections = solve @ v
        return mix @ corrections, corrections.mT @ k_at_end if continued else None
    recalled = kq @ matrix.mT
    recalled *= np.concatenate([since_start, since_start], axis=-2)
    corrections = solve @ (v - recalled[..., :CHUNK, :])
    output = mix @ corrections
    output += recalled[..., CHUNK:, :]
    if not continued:
        return output, None
    learned = corrections.mT @ k_at_end
    learned += matrix * since_start[..., -1:, :]
    return output, learned


def _decay(logarithm: np.ndarray) -> Floats:
    exponent = logarithm.astype(np.float32).clip(LOWEST_LOG_DECAY, 0)
    decay: Floats = np.exp(exponent) * (exponent > LOWEST_LOG_DECAY)
    return decay


def _invert_unit_lower(lower: Floats) -> Floats:
    """Takes the diagonal to be ones. It inverts the diagonal's blocks of 2, then of 4, and so on."""
    inverse = np.where(np.eye(CHUNK, dtype=bool), np.float32(1), -lower).reshape(-1, CHUNK, CHUNK)
    for size in (2**level for level in range(1, CHUNK.bit_length() - 1)):
        count = CHUNK // (2 * size)
        blocks = np.einsum("bnink->bnik", inverse.reshape(-1, count, 2 * size, count, 2 * size))  # a view
        blocks[..., size:, :size] = blocks[..., size:, size:] @ blocks[..., size:, :size] @ blocks[..., :size, :size]
    return inverse.reshape(lower.shape)
