"""Projections. MLX's CPU back end multiplies only fp32 quickly, so there they widen first and round after."""

from typing import cast

import mlx.core as mx
import mlx.nn as nn

from kev_kernels.cpu.rows import dense_weight
from kev_kernels.device import on_gpu


class Linear(nn.Linear):
    def __call__(self, x: mx.array) -> mx.array:
        return super().__call__(x) if on_gpu() else _in_fp32(self, x)


class QuantizedLinear(nn.QuantizedLinear):
    def __call__(self, x: mx.array) -> mx.array:
        return cast(mx.array, super().__call__(x)) if on_gpu() else _in_fp32(self, x)


def _in_fp32(layer: nn.Module, x: mx.array) -> mx.array:
    """Apply the layer as a GPU does: sum the products in fp32, and round the result to the input's type."""
    y = x.astype(mx.float32) @ dense_weight(layer).T
    return (y + layer.bias if "bias" in layer else y).astype(x.dtype)
