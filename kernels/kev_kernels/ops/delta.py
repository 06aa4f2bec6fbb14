"""Gated DeltaNet over a tree, in MLX operations."""

from collections.abc import Hashable
from functools import partial

import mlx.core as mx
import numpy as np

from kev_kernels.ops.delta_rule import delta_rule
from kev_kernels.ops.elementwise import silu, silu_gated
from kev_kernels.ops.waves import waves_of
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.shapes import DeltaShape
from kev_kernels.tree import Indices, Recurrent, Tree


def gated_delta(
    tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: Recurrent | None
) -> tuple[mx.array, Recurrent | None]:
    channels, width, _ = weights.conv.shape
    cached = [] if past is None else [past.tails.reshape(-1, channels)]
    history = partial(_take, inputs.qkv, mx.concatenate([*cached, mx.zeros((1, channels), inputs.qkv.dtype)]))
    kernel = mx.contiguous(weights.conv[..., 0].T)  # [W, C]
    log_decay = -mx.exp(weights.a_log) * mx.logaddexp(inputs.a + weights.dt_bias, 0)
    beta = mx.sigmoid(inputs.b.astype(mx.float32))

    # MLX is lazy, so a branch's matrix is never computed.
    matrices: dict[Hashable, mx.array] = dict(zip(tree.prefixes, past.matrices, strict=True)) if past else {}
    waves, places = waves_of(tree, width)
    outputs = []
    for wave in waves:
        parents = [piece.parent for piece in wave.pieces]
        shared = parents[:1] if len(set(parents)) == 1 else parents
        start = None if parents[0] is None else mx.stack([matrices[parent] for parent in shared])
        q, k, v = _features(history(wave.window), kernel, DeltaShape.of(weights))
        rows, real = mx.array(wave.window[:, width - 1 :]), mx.array(wave.real)[..., None]
        # Padding neither decays nor writes, so it leaves the matrix as it was.
        output, ends = delta_rule(q, k, v, mx.exp(log_decay[rows] * real), beta[rows] * real, start)
        outputs.append(mx.fast.rms_norm(output, weights.norm, weights.eps).reshape(wave.real.size, -1))
        matrices.update(zip((piece.name for piece in wave.pieces), ends, strict=True))

    output = silu_gated(mx.concatenate(outputs)[mx.array(places)], inputs.z)
    if not tree.kept:
        return output, None
    tails = history(tree.taps(width)[1])
    return output, Recurrent(mx.stack([matrices[segment] for segment in tree.kept]), tails)


def _take(many: mx.array, few: mx.array, rows: Indices) -> mx.array:
    """`mx.concatenate([many, few])[rows]`, without that copy of `many`."""
    taken = many[mx.array(np.minimum(rows, len(many) - 1))]
    if (beyond := rows >= len(many)).any():
        taken[tuple(map(mx.array, beyond.nonzero()))] = few[mx.array(rows[beyond] - len(many))]
    return taken


def _features(window: mx.array, kernel: mx.array, shape: DeltaShape) -> tuple[mx.array, mx.array, mx.array]:
    """From the convolution's inputs [B, W - 1 + N, C] to q, k and v, each [B, N, heads, width] in fp32."""
    length, key_dim, keys = window.shape[1] - len(kernel) + 1, shape.key_dim, shape.key_heads * shape.key_dim
    mixed = window[:, :length] * kernel[0, :]
    for tap in range(1, len(kernel)):
        mixed = mixed + window[:, tap : tap + length] * kernel[tap, :]
    q, k, v = mx.split(silu(mixed), [keys, 2 * keys], axis=-1)
    # The model divides by sqrt(sum + 1e-6): an RMS norm with a smaller epsilon, over sqrt(Dk).
    q, k = (
        mx.fast.rms_norm(mx.unflatten(x, -1, (-1, key_dim)), mx.full(key_dim, scale), 1e-6 / key_dim)
        for x, scale in ((q, 1 / key_dim), (k, key_dim**-0.5))
    )
    return q, k, mx.unflatten(v, -1, (-1, shape.value_dim))
