"""The two mixer operations, as each route must offer them."""

from collections.abc import Callable
from typing import NamedTuple

import mlx.core as mx

from kev_kernels.tree import Reach, Recurrent, Tree


class DeltaInputs(NamedTuple):
    """A DeltaNet layer's four input projections, in the matmul type."""

    qkv: mx.array  # [T, C]
    z: mx.array  # [T, Hv * Dv]
    a: mx.array  # [T, Hv]
    b: mx.array  # [T, Hv]


class DeltaWeights(NamedTuple):
    """A DeltaNet layer's own parameters, in fp32."""

    conv: mx.array  # [C, W, 1]
    a_log: mx.array  # [Hv]
    dt_bias: mx.array  # [Hv]
    norm: mx.array  # [Dv]
    key_heads: int
    eps: float


class Route(NamedTuple):
    """Both operations return their first operand's type.

    `gated_delta` is all of a layer between its input and output projections. It takes the state of each of
    `tree.prefixes`, and returns [T, Hv * Dv] and the state of each of `tree.kept`; None stands for no such states.

    `attention` takes queries [Q, Hq, D] and keys and values [N, Hkv, D] of one type, and returns [Q, Hq, D].
    """

    gated_delta: Callable[[Tree, DeltaInputs, DeltaWeights, Recurrent | None], tuple[mx.array, Recurrent | None]]
    attention: Callable[[Reach, mx.array, mx.array, mx.array], mx.array]
