"""Gated DeltaNet over a tree. Heads are independent, so each thread takes some of them through the whole tree."""

from itertools import groupby
from math import ceil
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from kev_kernels.cpu.arrays import empty, rms_norm, times_sigmoid, views
from kev_kernels.cpu.delta_rule import Systems
from kev_kernels.cpu.threads import LEAST_ELEMENTS, THREADS, in_parallel, slices
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.shapes import DeltaShape
from kev_kernels.tree import DeltaState, Floats, Indices, Prefix, Segment, Tree, once_per_pass

CHUNK = 32  # tokens, at most
PADDING = 4  # a chunk is padded to a multiple of this, so that more chunks are of one size
BATCH = 8  # chunks that are prepared together
MOST_CHANNELS = 3072  # at a time on one thread, so that a batch stays in the cache


class Chunk(NamedTuple):
    segment: Segment
    rows: range

    @property
    def size(self) -> int:
        return PADDING * ceil(len(self.rows) / PADDING)


class ChunkBatch(NamedTuple):
    """Chunks of one size N, each after the chunk that it continues."""

    chunks: list[Chunk]
    windows: Indices  # [B, W - 1 + N]: the convolution's inputs, as `Tree.taps` numbers them; padding repeats a row
    real: NDArray[np.bool_]  # [B, N]; false on padding


def gated_delta(
    tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: DeltaState | None
) -> tuple[mx.array, DeltaState | None]:
    (key_heads, value_heads, key_dim, value_dim, width), channels = DeltaShape.of(weights), len(weights.conv)
    batches, trunks, group = _batches_of(tree, width), set(tree.trunks), value_heads // key_heads
    result, kept = empty(*inputs.z.shape), empty(len(tree.kept), value_heads, value_dim, key_dim)
    out, kept_out, qkv, z, conv, norm, *cached = views(
        result, kept, *inputs[:2], weights.conv, weights.norm, *past or ()
    )
    cached_matrices, tails = cached or (qkv[:0], qkv[:0])
    earlier = np.concatenate([tails.reshape(-1, channels), np.zeros_like(qkv[:1])])
    taps, gates = conv[..., 0].T.copy(), _gates(inputs, weights).reshape(2, -1, key_heads, group, 1)
    z, out = (x.reshape(-1, key_heads, group, value_dim) for x in (z, out))
    cached_matrices, kept_out = (
        x.reshape(-1, key_heads, group, value_dim, key_dim) for x in (cached_matrices, kept_out)
    )
    keys = key_heads * key_dim
    # Each of these is [..., 2 or 1, Hk, width], so that a thread can take its heads from q and k together.
    qk_sources = [x[:, : 2 * keys].reshape(-1, 2, key_heads, key_dim) for x in (qkv, earlier, taps)]
    v_sources = [x[:, 2 * keys :].reshape(-1, 1, key_heads, group * value_dim) for x in (qkv, earlier, taps)]

    def run_heads(heads: slice) -> None:
        matrices: dict[Segment | Prefix | None, Floats | None] = {None: None}
        matrices.update((prefix, matrix[heads]) for prefix, matrix in zip(tree.prefixes, cached_matrices, strict=True))
        for batch in batches:
            (count, size), rows = batch.real.shape, batch.windows[:, width - 1 :]
            qk, v = (_convolve(batch, *(x[:, :, heads] for x in sources)) for sources in (qk_sources, v_sources))
            qk = _heads_first(qk.reshape(count, 2 * size, -1, 1, key_dim))
            v = _heads_first(v.reshape(count, size, -1, group, value_dim))
            # Padding neither decays nor writes, so it leaves the matrix as it was.
            log_decay, beta = map(_heads_first, gates[:, rows, heads] * batch.real[..., None, None, None])
            systems, gate = Systems.of(qk, v, log_decay, beta), z[rows, heads]
            outputs = np.empty_like(gate)
            for index, (segment, own) in enumerate(batch.chunks):
                start = matrices[segment if own.start > tree.rows[segment].start else segment.parent]
                continued = segment in trunks or own.stop < tree.rows[segment].stop
                matrices[segment] = systems.advance(index, start, continued, _heads_first(outputs)[index])
            rms_norm(outputs, norm, weights.eps, outputs)
            outputs *= times_sigmoid(gate, gate, np.empty_like(gate))
            out[rows[batch.real], heads] = outputs[batch.real]
        for segment, matrix in zip(tree.kept, kept_out, strict=True):
            matrix[heads] = matrices[segment]

    rounds = ceil(channels / (MOST_CHANNELS * THREADS))
    in_parallel(run_heads, slices(key_heads, ceil(LEAST_ELEMENTS * key_heads / qkv.size), rounds))
    if not tree.kept:
        return result.astype(inputs.qkv.dtype), None
    kept_tails = mx.array(_take(qkv, earlier, tree.taps(width)[1]))
    return result.astype(inputs.qkv.dtype), DeltaState(kept, kept_tails.astype(inputs.qkv.dtype))


@once_per_pass
def _batches_of(tree: Tree, width: int) -> list[ChunkBatch]:
    depths: dict[Segment | Prefix | None, int] = dict.fromkeys([None, *tree.prefixes], 0)
    by_depth = []
    for segment, rows in tree.rows.items():
        depths[segment], step = depths[segment.parent], ceil(len(rows) / ceil(len(rows) / CHUNK))
        for start in range(0, len(rows), step):
            depths[segment] += 1
            by_depth.append((depths[segment], Chunk(segment, rows[start : start + step])))
    by_depth.sort(key=lambda entry: (entry[0], entry[1].size))

    batches = []
    for size, alike in groupby((chunk for _, chunk in by_depth), lambda chunk: chunk.size):
        chunks = list(alike)
        for members in (chunks[start : start + BATCH] for start in range(0, len(chunks), BATCH)):
            starts, lasts = np.array([(chunk.rows[0], chunk.rows[-1]) for chunk in members], np.int32).T
            padded = starts[:, None] + np.arange(size, dtype=np.int32)
            windows = np.concatenate([tree.taps(width)[0][starts, :-1], np.minimum(padded, lasts[:, None])], axis=1)
            batches.append(ChunkBatch(members, windows, padded <= lasts[:, None]))
    return batches


@np.errstate(all="ignore")
def _gates(inputs: DeltaInputs, weights: DeltaWeights) -> Floats:
    """[2, T, Hv]: log g, and beta."""
    a, b, log_rates, bias = views(inputs.a, inputs.b, weights.a_log, weights.dt_bias)
    return np.stack([-np.exp(log_rates) * np.logaddexp(a + bias, 0), 1 / (1 + np.exp(-b))])


def _take(rows: Floats, earlier: Floats, indices: Indices) -> Floats:
    """`np.concatenate([rows, earlier])[indices]`, without that copy of `rows`."""
    taken, beyond = rows[np.minimum(indices, len(rows) - 1)], indices >= len(rows)
    taken[beyond] = earlier[indices[beyond] - len(rows)]
    return taken


def _convolve(batch: ChunkBatch, rows: Floats, earlier: Floats, taps: Floats) -> Floats:
    """[B, N, channels], through SiLU. The three sources have their channels on any number of axes."""
    windows, taps = _take(rows, earlier, batch.windows).reshape(*batch.windows.shape, -1), taps.reshape(len(taps), -1)
    mixed = np.einsum("btcw,wc->btc", sliding_window_view(windows, len(taps), axis=1), taps)
    return times_sigmoid(mixed, mixed, windows.ravel()[: mixed.size].reshape(mixed.shape))


def _heads_first(x: Floats) -> Floats:
    """[B, N, Hk, G, D] -> [B, Hk, G, N, D]"""
    return x.transpose(0, 2, 3, 1, 4)
