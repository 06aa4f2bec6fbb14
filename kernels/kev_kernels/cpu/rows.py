"""The operations that treat each row alone."""

from collections.abc import Callable
from math import ceil
from typing import Any, cast

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from kev_kernels.cpu.arrays import empty, rms_norm, times_sigmoid, views
from kev_kernels.cpu.threads import LEAST_ELEMENTS, THREADS, in_parallel, slices
from kev_kernels.route import Rope, call_each

BLOCK = 2**17  # elements, so that a chain of operations on one block stays in a core's cache
LEAST_PRODUCTS = 2**22  # fewer multiplications than this take less time than waking a thread
LEAST_COLUMNS = 64  # for one thread, because each makes its own packed copy of the rows


def project(x: mx.array, *layers: Any) -> list[mx.array]:
    """Apply the layers. Each thread takes some of each output's columns, so the weights are read only once."""
    if not all(isinstance(layer, nn.Linear | nn.QuantizedLinear) for layer in layers):  # one has an adapter
        return call_each(x, *layers)
    results = [empty(len(x), len(layer.weight)) for layer in layers]
    rows, *arrays = views(x, *results, *map(dense_weight, layers))
    shortest = max(LEAST_COLUMNS, LEAST_PRODUCTS // max(1, rows.size))
    tasks = [
        (weight[part].T, out[:, part])
        for out, weight in zip(arrays[: len(layers)], arrays[len(layers) :], strict=True)
        for part in slices(len(weight), shortest)
    ]
    in_parallel(lambda task: np.matmul(rows, *task), tasks)
    biased = (y + layer.bias if "bias" in layer else y for y, layer in zip(results, layers, strict=True))
    return [y.astype(x.dtype) for y in biased]


def dense_weight(layer: Any) -> mx.array:
    """[out, in], in fp32."""
    if "scales" not in layer:
        return cast(mx.array, layer.weight.astype(mx.float32))
    scales, biases = layer.scales.astype(mx.float32), layer.biases.astype(mx.float32)
    return mx.dequantize(layer.weight, scales, biases, layer.group_size, layer.bits)


def add_norm(residual: mx.array, update: mx.array, weight: mx.array, eps: float) -> tuple[mx.array, mx.array]:
    total, normed = empty(*residual.shape), empty(*residual.shape)
    first, second, scale, sums, out = views(residual, update, weight, total, normed)
    _in_blocks(lambda rows: rms_norm(np.add(first[rows], second[rows], out=sums[rows]), scale, eps, out[rows]), total)
    return total, normed.astype(update.dtype)


def norm_rope(heads: mx.array, weight: mx.array | None, positions: mx.array, rope: Rope) -> mx.array:
    result, half = empty(*heads.shape[:2], rope.head_dim), rope.rotary_dim // 2
    inputs, places, out, *scale = views(heads, positions, result, *([] if weight is None else [weight]))
    angles = places[:, None, None] * (rope.base ** (-np.arange(half) / half)).astype(np.float32)  # [T, 1, half]

    def block(rows: slice) -> None:
        x = inputs[rows, :, : rope.head_dim]
        x = rms_norm(x, scale[0], rope.eps) if scale else x
        low, high, cos, sin = x[..., :half], x[..., half : 2 * half], np.cos(angles[rows]), np.sin(angles[rows])
        np.concatenate([low * cos - high * sin, high * cos + low * sin, x[..., 2 * half :]], -1, out=out[rows])

    _in_blocks(block, result)
    return result.astype(heads.dtype)


def silu_gated(x: mx.array, gate: mx.array) -> mx.array:
    values, gates, out = views(x, gate, result := empty(*x.shape))

    def block(rows: slice) -> None:
        np.multiply(times_sigmoid(gates[rows], gates[rows], out[rows]), values[rows], out=out[rows])

    _in_blocks(block, result)
    return result.astype(gate.dtype)


def sigmoid_gated(x: mx.array, gate: mx.array) -> mx.array:
    values, gates, out = views(x, gate, result := empty(*x.shape))
    _in_blocks(lambda rows: times_sigmoid(values[rows], gates[rows], out[rows]), result)
    return result.astype(gate.dtype)


def _in_blocks(work: Callable[[slice], object], array: mx.array) -> None:
    shortest = ceil(LEAST_ELEMENTS * len(array) / max(1, array.size)) or 1
    in_parallel(work, slices(len(array), shortest, ceil(array.size / (BLOCK * THREADS))))
