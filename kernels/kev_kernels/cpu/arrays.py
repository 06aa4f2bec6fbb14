"""MLX's arrays as numpy sees them, and the arithmetic that several operations share."""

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
    array = mx.zeros(shape)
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
