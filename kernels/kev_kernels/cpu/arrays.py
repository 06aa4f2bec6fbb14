"""MLX's arrays as numpy sees them, and the arithmetic that several operations share."""

import math

import mlx.core as mx
import numpy as np

from kev_kernels.tree import Floats


def views(*arrays: mx.array) -> list[Floats]:
    """The arrays as fp32 numpy arrays, not copied if they are fp32. Evaluating them together saves a wait for each."""
    widened = [array.astype(mx.float32) for array in arrays]
    # A gradient through numpy would be zeros. `async_eval` refuses a new operation on an array that is under one.
    mx.async_eval(mx.depends(widened[:1], widened))
    mx.eval(widened)  # numpy would evaluate them too, but could not pass on an error
    return [np.asarray(array) for array in widened]


def empty(*shape: int) -> mx.array:
    """An array to fill through its view."""
    # MLX reuses a buffer only for an array of nearly its size, and new pages are slow. So sizes come in few steps.
    size = math.prod(shape)
    step = 1 << max(0, size.bit_length() - 3)
    return mx.zeros(step * math.ceil(size / step))[:size].reshape(shape)


def times_sigmoid(x: Floats, gate: Floats, out: Floats) -> Floats:
    """Write x · sigmoid(gate) into `out`, which must be neither `x` nor `gate`."""
    np.exp(np.negative(gate, out=out), out=out)
    out += 1
    return np.divide(x, out, out=out)


def inverse_norm(x: Floats, eps: float) -> Floats:
    """[..., D] -> [..., 1]: 1 / sqrt(sum of squares + eps)."""
    scale: Floats = (np.vecdot(x, x)[..., None] + eps) ** -0.5
    return scale


def rms_norm(x: Floats, weight: Floats, eps: float, out: Floats | None = None) -> Floats:
    width = x.shape[-1]
    normed: Floats = np.multiply(x, inverse_norm(x, eps * width), out=out)
    normed *= weight * width**0.5
    return normed
