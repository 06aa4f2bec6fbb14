"""The norms, each in one launch with the work next to it."""

from math import ceil, log2

import mlx.core as mx

from kev_kernels.metal.launch import SIMD, launch
from kev_kernels.route import Rope


def add_norm(residual: mx.array, update: mx.array, weight: mx.array, eps: float) -> tuple[mx.array, mx.array]:
    rows, width = residual.shape
    threads = SIMD * min(8, ceil(width / (4 * SIMD)))  # four values to a thread, until there are 256 threads
    summed, normed = launch(
        "add_norm",
        inputs={"residual": residual, "update": update, "gain": weight, "eps": mx.array(eps, mx.float32)},
        outputs={"summed": (residual.shape, mx.float32), "normed": (residual.shape, update.dtype)},
        template={"T": update.dtype, "H": width, "THREADS": threads},
        grid=(threads, rows, 1),
        threadgroup=(threads, 1, 1),
    )
    return summed, normed


def norm_rope(heads: mx.array, weight: mx.array | None, positions: mx.array, rope: Rope) -> mx.array:
    rows, head_count, head_width = heads.shape
    (out,) = launch(
        "norm_rope",
        inputs={
            "heads": heads,
            "gain": heads if weight is None else weight,  # Metal needs a buffer even for an unused argument
            "positions": positions,
            "head_count": mx.array(head_count, mx.int32),
            "head_width": mx.array(head_width, mx.int32),
            "log2_base": mx.array(log2(rope.base), mx.float32),
            "eps": mx.array(rope.eps, mx.float32),
        },
        outputs={"out": ((rows, head_count, rope.head_dim), heads.dtype)},
        template={"T": heads.dtype, "D": rope.head_dim, "ROTARY": rope.rotary_dim, "NORMED": weight is not None},
        grid=(SIMD, rows * head_count, 1),
        threadgroup=(SIMD, 4, 1),
    )
    return out
