"""The operations that each route implements."""

from collections.abc import Callable
from typing import Any, NamedTuple

import mlx.core as mx

from kev_kernels.tree import DeltaState, Tree, TreeMask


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


class Rope(NamedTuple):
    """How a model normalises and rotates its query and key heads."""

    head_dim: int
    rotary_dim: int  # of these first dimensions, i is rotated with i + rotary_dim / 2
    base: float
    eps: float


def call_each(x: mx.array, *layers: Any) -> list[mx.array]:
    return [layer(x) for layer in layers]


class Route(NamedTuple):
    """One implementation of all that a layer does between its matmuls. Sums and norm weights are fp32."""

    # All of DeltaNet between its input and output projections. It takes the state of each of `tree.prefixes`, and
    # returns [T, Hv * Dv] and the state of each of `tree.kept`. None stands for no such states.
    gated_delta: Callable[[Tree, DeltaInputs, DeltaWeights, DeltaState | None], tuple[mx.array, DeltaState | None]]
    # (mask, queries [Q, Hq, D], keys [N, Hkv, D], values [N, Hkv, D]) -> [Q, Hq, D], all of one type.
    attention: Callable[[TreeMask, mx.array, mx.array, mx.array], mx.array]
    # (fp32 residual [T, H], update [T, H], weight [H], eps) -> their fp32 sum, and its RMS norm in the update's type.
    add_norm: Callable[[mx.array, mx.array, mx.array, float], tuple[mx.array, mx.array]]
    # (heads [T, H, D or more], weight [D] or None for no norm, positions [T], rope) -> [T, H, D].
    # Only a head's first D values are read, because a gated query's projection holds its gate after them.
    norm_rope: Callable[[mx.array, mx.array | None, mx.array, Rope], mx.array]
    # (x, gate) -> x * silu(gate), and x * sigmoid(gate), in the gate's type.
    silu_gated: Callable[[mx.array, mx.array], mx.array]
    sigmoid_gated: Callable[[mx.array, mx.array], mx.array]
    # (x [T, in], one or more linear layers) -> [T, out] for each
    project: Callable[..., list[mx.array]] = call_each
