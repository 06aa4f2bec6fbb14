"""The operations that treat each row alone."""

from collections.abc import Callable
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from kev_kernels.cpu.arrays import allocate, inverse_rms, times_sigmoid, view
from kev_kernels.cpu.threads import in_parallel, slices
from kev_kernels.route import Rope

BLOCK = 2**17  # elements, so that a chain of operations on one block stays in a core's cache
LEAST_PRODUCTS = 2**22  # fewer multiplications than this take less time than waking a thread
LEAST_COLUMNS = 64  # for one thread, because each makes its own packed copy of the rows


def project(layer: Any, x: mx.array) -> mx.array:
    """Each thread takes some of the output's columns, so the weights are read once in all."""
    if not isinstance(layer, nn.Linear):  # quantized, or with an adapter
        return cast(mx.array, layer(x))
    rows, weight = view(x), view(layer.weight)
    result, out = allocate((len(rows), len(weight)))
    shortest = max(LEAST_COLUMNS, LEAST_PRODUCTS // max(1, rows.size))
    in_parallel(lambda part: np.matmul(rows, weight[part].T, out=out[:, part]), slices(len(weight), shortest))
    return (result + layer.bias if "bias" in layer else result).astype(x.dtype)


def add_norm(residual: mx.array, update: mx.array, weight: mx.array, eps: float) -> tuple[mx.array, mx.array]:
    first, second, scale = view(residual), view(update), view(weight)
    (total, sums), (normed, out) = allocate(residual.shape), allocate(residual.shape)

    def block(rows: slice) -> None:
        x = np.add(first[rows], second[rows], out=sums[rows])
        np.multiply(x, inverse_rms(x, eps), out=out[rows])
        out[rows] *= scale

    _in_blocks(block, total)
    return total, normed.astype(update.dtype)


def norm_rope(heads: mx.array, weight: mx.array | None, positions: mx.array, rope: Rope) -> mx.array:
    inputs, half = view(heads)[..., : rope.head_dim], rope.rotary_dim // 2
    scale = None if weight is None else view(weight)
    frequencies = (rope.base ** (-np.arange(half) / half)).astype(np.float32)
    angles = view(positions)[:, None, None] * frequencies  # [T, 1, half]
    result, out = allocate(inputs.shape)

    def block(rows: slice) -> None:
        x = inputs[rows]
        if scale is not None:
            x = x * inverse_rms(x, rope.eps)
            x *= scale
        low, high, cos, sin = x[..., :half], x[..., half : 2 * half], np.cos(angles[rows]), np.sin(angles[rows])
        np.concatenate([low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]], -1, out=out[rows])

    _in_blocks(block, result)
    return result.astype(heads.dtype)


def silu_gated(x: mx.array, gate: mx.array) -> mx.array:
    values, gates, (result, out) = view(x), view(gate), allocate(x.shape)

    def block(rows: slice) -> None:
        np.multiply(times_sigmoid(gates[rows], gates[rows], out[rows]), values[rows], out=out[rows])

    _in_blocks(block, result)
    return result.astype(gate.dtype)


def sigmoid_gated(x: mx.array, gate: mx.array) -> mx.array:
    values, gates, (result, out) = view(x), view(gate), allocate(x.shape)
    _in_blocks(lambda rows: times_sigmoid(values[rows], gates[rows], out[rows]), result)
    return result.astype(gate.dtype)


def _in_blocks(work: Callable[[slice], object], array: mx.array) -> None:
    step = max(1, BLOCK * len(array) // max(1, array.size))
    in_parallel(work, [slice(start, start + step) for start in range(0, len(array), step)])
