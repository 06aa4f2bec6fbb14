"""The gated delta rule over a batch of sequences: M <- g M;  M <- M + beta (v - M k) k^T;  o = M q."""

from math import ceil
from typing import cast

import mlx.core as mx

from kev_kernels.device import has_neural_accelerators, on_gpu

CHUNK = 32  # tokens, at most
# (Hk, Hv) for which MLX has a GPU kernel at head width 128. For any other it loops over tokens.
BUILT_IN_HEADS = {(16, 16), (16, 32), (16, 48), (16, 64), (24, 24), (32, 32)}


def padded_length(length: int) -> int:
    """Round up to a length that `delta_rule` takes: the fewest equal chunks, each a multiple of 4."""
    step = 4 * ceil(length / CHUNK)
    return step * ceil(length / step)


def delta_rule(
    q: mx.array,
    k: mx.array,
    v: mx.array,
    decay: mx.array,
    beta: mx.array,
    matrix: mx.array | None,
    matmul_dtype: mx.Dtype = mx.float32,
) -> tuple[mx.array, mx.array]:
    """q, k [B, N, Hk, Dk]; v [B, N, Hv, Dv]; decay, beta [B, N, Hv]; matrix [B or 1, Hv, Dv, Dk], None for 0.

    Returns the outputs [B, N, Hv, Dv] and the final matrices [B, Hv, Dv, Dk]. Everything is fp32.
    """
    if on_gpu() and q.shape[-1] == v.shape[-1] == 128 and (q.shape[2], v.shape[2]) in BUILT_IN_HEADS:
        if matrix is not None:
            matrix = mx.broadcast_to(matrix, (len(q), *matrix.shape[1:]))
        # On an M5, fp32 inputs get a backward kernel that goes token by token. MLX 0.32's chunked one has no fp16.
        if matmul_dtype == mx.bfloat16 and has_neural_accelerators():
            q, k, v = (x.astype(mx.bfloat16) for x in (q, k, v))
        output, matrix = mx.fast.gated_delta_update(q, k, v, decay, beta, matrix)
        return output.astype(mx.float32), matrix
    return _chunked(q, k, v, decay, beta, matrix)


def _chunked(
    q: mx.array, k: mx.array, v: mx.array, decay: mx.array, beta: mx.array, matrix: mx.array | None
) -> tuple[mx.array, mx.array]:
    """Within a chunk, the tokens' corrections solve one triangular system. Only the matrix passes between chunks."""
    batch, length, key_heads, key_dim = k.shape
    value_heads, value_dim = v.shape[2:]
    size = length // ceil(length / CHUNK)

    def in_chunks(x: mx.array) -> mx.array:  # [B, N, H, D] -> [chunks, B, Hk, H / Hk, size, D]
        x = x.reshape(batch, length // size, size, key_heads, -1, x.shape[-1])
        return mx.contiguous(x.transpose(1, 0, 3, 4, 2, 5))

    q, k, v, decay, beta = map(in_chunks, (q, k, v, decay[..., None], beta[..., None]))
    # The decay between each pair of tokens, multiplied out. A ratio of running products could be 0 / 0.
    later = mx.tri(size, size, -1)
    between = mx.cumprod(decay * later + (1 - later), axis=-2) * mx.tri(size, size, 0)
    since_start, until_end = mx.cumprod(decay, axis=-2), between[..., -1, :, None]
    system = mx.where(later, beta * between * (k @ k.mT), mx.eye(size))
    solve = cast(mx.array, _invert_lower(system)) * beta.mT
    mix = between * (q @ k.mT)

    if matrix is not None:
        matrix = matrix.reshape(-1, key_heads, value_heads // key_heads, value_dim, key_dim)
    outputs = []
    chunks = (mx.split(x, length // size) for x in (q, k, v, solve, mix, since_start, until_end))
    for q, k, v, solve, mix, since_start, until_end in zip(*chunks, strict=True):
        corrections = solve @ (v if matrix is None else v - since_start * (k @ matrix.mT))
        output, update = mix @ corrections, (corrections * until_end).mT @ k
        outputs.append(output if matrix is None else output + since_start * (q @ matrix.mT))
        matrix = update if matrix is None else update + since_start[..., -1:, :] * matrix
    assert matrix is not None
    return (
        mx.concatenate(outputs).transpose(1, 0, 4, 2, 3, 5).reshape(batch, length, value_heads, value_dim),
        matrix.reshape(batch, value_heads, value_dim, key_dim),
    )


@mx.custom_function
def _invert_lower(lower: mx.array) -> mx.array:
    """MLX has no gradient for this, and no GPU kernel. On a GPU the released models take the built-in instead."""
    return mx.linalg.tri_inv(lower, stream=mx.cpu)


@_invert_lower.vjp
def _invert_lower_gradient(lower: mx.array, cotangent: mx.array, inverse: mx.array) -> mx.array:
    return -mx.tril(inverse.mT @ cotangent @ inverse.mT)
