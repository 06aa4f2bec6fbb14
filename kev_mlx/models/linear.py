"""Projections. MLX's CPU back end multiplies only fp32 quickly, so there they widen first and round after."""

from typing import cast

import mlx.core as mx
import mlx.nn as nn

from kev_kernels.device import on_gpu


class Linear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) if on_gpu() else _in_fp32(x, self.weight, self.get("bias"))


class QuantizedLinear(nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        if on_gpu():
            return cast(mx.array, super().__call__(x))
        scales, biases = self["scales"].astype(mx.float32), self["biases"].astype(mx.float32)
        return _in_fp32(x, mx.dequantize(self.weight, scales, biases, self.group_size, self.bits), self.get("bias"))


def _in_fp32(x: mx.array, weight: mx.array, bias: mx.array | None) -> mx.array:
    """As a GPU does it: products summed in fp32, the result in the type that the operands promote to."""
    y = x.astype(mx.float32) @ weight.astype(mx.float32).T
    return (y if bias is None else y + bias).astype(x.dtype)
