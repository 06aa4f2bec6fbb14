"""Gated DeltaNet over a tree, in MLX operations."""

from collections import defaultdict
from typing import NamedTuple
from weakref import WeakKeyDictionary

import mlx.core as mx
import numpy as np

from kev_kernels.ops.delta_rule import delta_rule, padded_length
from kev_kernels.ops.elementwise import silu, silu_gated
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.tree import Indices, Prefix, Recurrent, Segment, Tree

WAVE_ROWS = 256  # bounds the temporaries of a wave of many short segments


def gated_delta(
    tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: Recurrent | None
) -> tuple[mx.array, Recurrent | None]:
    rows, channels = inputs.qkv.shape
    value_heads, value_dim = len(weights.a_log), len(weights.norm)
    key_width = (channels - value_heads * value_dim) // 2
    key_dim = key_width // weights.key_heads

    mixed, tails = _convolve(tree, inputs.qkv, weights.conv, past)
    q, k, v = mx.split(mixed, [key_width, 2 * key_width], axis=1)
    # The model divides by sqrt(sum + 1e-6): an RMS norm with a smaller epsilon, over sqrt(Dk).
    q, k = (
        mx.fast.rms_norm(x.reshape(rows, -1, key_dim), mx.full(key_dim, scale), 1e-6 / key_dim)
        for x, scale in ((q, 1 / key_dim), (k, key_dim**-0.5))
    )
    log_decay = -mx.exp(weights.a_log) * mx.logaddexp(inputs.a + weights.dt_bias, 0)
    beta = mx.sigmoid(inputs.b.astype(mx.float32))

    output, matrices = _recur(tree, q, k, v.reshape(rows, -1, value_dim), log_decay, beta, past)
    output = silu_gated(mx.fast.rms_norm(output, weights.norm, weights.eps).reshape(rows, -1), inputs.z)
    if not tree.kept:
        return output, None
    kept = Recurrent(mx.stack(matrices), tails)
    # Evaluated only at the end of the pass, the kept states would hold every layer's temporaries until then.
    return mx.depends([output], list(kept))[0], kept


def _convolve(tree: Tree, qkv: mx.array, conv: mx.array, past: Recurrent | None) -> tuple[mx.array, mx.array]:
    channels, width, _ = conv.shape
    taps, tails = tree.taps(width)
    cached = [] if past is None else [past.tails.reshape(-1, channels)]
    history = mx.concatenate([qkv, *cached, mx.zeros((1, channels), qkv.dtype)])
    kernel = mx.contiguous(conv[..., 0].T)  # [W, C]
    mixed = qkv * kernel[-1, :]
    for tap in range(width - 1):
        mixed = mixed + history[mx.array(taps[:, tap])] * kernel[tap, :]
    return silu(mixed), history[mx.array(tails)]


def _recur(
    tree: Tree, q: mx.array, k: mx.array, v: mx.array, log_decay: mx.array, beta: mx.array, past: Recurrent | None
) -> tuple[mx.array, list[mx.array]]:
    """The outputs [T, Hv, Dv], and each kept segment's matrix. A branch's matrix is never evaluated."""
    if tree not in _SCHEDULES:
        _SCHEDULES[tree] = _schedule(tree)
    waves, places = _SCHEDULES[tree]
    matrices: dict[Segment | Prefix | None, mx.array] = {}
    if past is not None:
        matrices.update(zip(tree.prefixes, past.matrices, strict=True))
    outputs = []
    for wave in waves:
        parents = [segment.parent for segment in wave.segments]
        shared = parents[:1] if len(set(parents)) == 1 else parents
        start = None if parents[0] is None else mx.stack([matrices[parent] for parent in shared])
        rows, real = mx.array(wave.rows), mx.array(wave.real)[..., None]
        # Padding neither decays nor writes, so it leaves the matrix as it was.
        output, ends = delta_rule(q[rows], k[rows], v[rows], log_decay[rows] * real, beta[rows] * real, start)
        outputs.append(output.flatten(0, 1))
        matrices.update(zip(wave.segments, ends, strict=True))
    return mx.concatenate(outputs)[mx.array(places)], [matrices[segment] for segment in tree.kept]


class Wave(NamedTuple):
    """Segments of one depth and padded length, run as a batch."""

    segments: list[Segment]
    rows: Indices  # [B, N]; padding repeats the segment's last row
    real: Indices  # [B, N]; 0 on padding


_SCHEDULES: WeakKeyDictionary[Tree, tuple[list[Wave], Indices]] = WeakKeyDictionary()


def _schedule(tree: Tree) -> tuple[list[Wave], Indices]:
    """The waves, parents first, and where each of the tree's rows lies among their rows."""
    depths: dict[Segment | Prefix | None, int] = {None: 0} | dict.fromkeys(tree.prefixes, 1)
    alike: dict[tuple[int, int], list[Segment]] = defaultdict(list)
    for segment in tree.segments:
        depths[segment] = depths[segment.parent] + 1
        alike[depths[segment], padded_length(len(segment.tokens))].append(segment)
    waves = []
    for (_, length), segments in sorted(alike.items()):
        batch = max(1, WAVE_ROWS // length)
        for begin in range(0, len(segments), batch):
            members = segments[begin : begin + batch]
            starts, lasts = np.array([(tree.rows[s][0], tree.rows[s][-1]) for s in members], np.int32).T[..., None]
            rows = starts + np.arange(length, dtype=np.int32)
            waves.append(Wave(members, np.minimum(rows, lasts), (rows <= lasts).astype(np.int32)))
    _, places = np.unique(np.concatenate([wave.rows.ravel() for wave in waves]), return_index=True)
    return waves, places.astype(np.int32)
