"""The row-wise work between two matmuls, done in fp32."""

import math
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

import mlx.core as mx

from kev_kernels.device import on_gpu
from kev_kernels.route import Rope

Arguments = ParamSpec("Arguments")
T = TypeVar("T")


def fused(function: Callable[Arguments, T]) -> Callable[Arguments, T]:
    """Compile a function for any number of rows, on a GPU. On the CPU that costs a C++ build and gains nothing."""
    compiled: Callable[Arguments, T] = mx.compile(function, shapeless=True)

    @wraps(function)
    def call(*args: Arguments.args, **kwargs: Arguments.kwargs) -> T:
        return (compiled if on_gpu() else function)(*args, **kwargs)

    return call


def times_sigmoid(x: mx.array, gate: mx.array) -> mx.array:
    """x · sigmoid(gate), in fp32. MLX's CPU `power` is twice as fast as its `exp`; the cap keeps gradients finite."""
    gate = gate.astype(mx.float32)
    return x * mx.sigmoid(gate) if on_gpu() else x / (1 + mx.power(1 / math.e, mx.maximum(gate, -80)))


@fused
def sigmoid_gated(x: mx.array, gate: mx.array) -> mx.array:
    return times_sigmoid(x, gate).astype(gate.dtype)


@fused
def silu_gated(x: mx.array, gate: mx.array) -> mx.array:
    return (x * times_sigmoid(gate, gate)).astype(gate.dtype)


@fused
def add_norm(residual: mx.array, update: mx.array, weight: mx.array, eps: float) -> tuple[mx.array, mx.array]:
    residual = residual + update
    return residual, mx.fast.rms_norm(residual, weight, eps).astype(update.dtype)


def norm_rope(heads: mx.array, weight: mx.array | None, positions: mx.array, rope: Rope) -> mx.array:
    x = heads[..., : rope.head_dim]
    if weight is not None:
        x = mx.fast.rms_norm(x.astype(mx.float32), weight, rope.eps)
    # Each row goes in as a sequence of one token, so that it has its own position.
    x = mx.fast.rope(x[:, :, None], rope.rotary_dim, traditional=False, base=rope.base, scale=1, offset=positions)
    return x.squeeze(2).astype(heads.dtype)
