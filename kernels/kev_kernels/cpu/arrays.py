"""MLX's arrays as numpy sees them, and the arithmetic that several operations share."""

import math
from collections.abc import Sequence

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def view(array: mx.array) -> Floats:
    """Evaluated, and in fp32. It is not a copy if it was fp32 already."""
    array = array.astype(mx.float32)
    mx.eval(array)  # numpy would evaluate it too, but could not pass on an error
    return np.asarray(array)


def allocate(shape: Sequence[int]) -> tuple[mx.array, Floats]:
    """A new array, and a view through which to fill it."""
    # MLX reuses a buffer only for an array of nearly its size, and new pages are slow. So sizes come in few steps.
    size = math.prod(shape)
    step = 1 << max(0, size.bit_length() - 3)
    array = mx.zeros(step * math.ceil(size / step))[:size].reshape(shape)
    return array, view(array)


def times_sigmoid(x: Floats, gate: Floats, out: Floats) -> Floats:
    """`out` must be neither `x` nor `gate`."""
    np.exp(np.negative(gate, out=out), out=out)
    out += 1
    return np.divide(x, out, out=out)


def inverse_rms(x: Floats, eps: float) -> Floats:
    """[..., D] -> [..., 1]"""
    scale: Floats = 1 / np.sqrt(np.vecdot(x, x)[..., None] / x.shape[-1] + eps)
    return scale
