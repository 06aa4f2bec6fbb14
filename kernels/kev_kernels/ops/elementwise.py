"""Row-wise chains that work in fp32 between two matmuls, each one launch on a GPU."""

import math

import mlx.core as mx

from kev_kernels.device import fused, on_gpu


def times_sigmoid(x: mx.array, gate: mx.array) -> mx.array:
    """x · sigmoid(gate), in fp32. MLX's CPU `power` is twice as fast as its `exp`; the cap keeps gradients finite."""
    gate = gate.astype(mx.float32)
    return x * mx.sigmoid(gate) if on_gpu() else x / (1 + mx.power(1 / math.e, mx.maximum(gate, -80)))


@fused
def silu(x: mx.array) -> mx.array:
    return times_sigmoid(x, x)


@fused
def sigmoid_gated(x: mx.array, gate: mx.array) -> mx.array:
    return times_sigmoid(x, gate).astype(gate.dtype)


@fused
def silu_gated(x: mx.array, gate: mx.array) -> mx.array:
    return (x * times_sigmoid(gate, gate)).astype(gate.dtype)


@fused
def normed(x: mx.array, weight: mx.array, eps: float) -> mx.array:
    return mx.fast.rms_norm(x.astype(mx.float32), weight, eps).astype(x.dtype)


@fused
def add_and_norm(residual: mx.array, update: mx.array, weight: mx.array, eps: float) -> tuple[mx.array, mx.array]:
    """The new fp32 residual stream, and its norm in the update's type."""
    residual = residual + update
    return residual, mx.fast.rms_norm(residual, weight, eps).astype(update.dtype)
