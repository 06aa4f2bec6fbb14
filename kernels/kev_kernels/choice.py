"""Which route a model runs on."""

from typing import NamedTuple

import mlx.core as mx

from kev_kernels.ops import OPS
from kev_kernels.route import Route


class AttentionShape(NamedTuple):
    query_heads: int
    kv_heads: int
    head_dim: int


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int


def choose_route(attention: AttentionShape, delta: DeltaShape | None, dtype: mx.Dtype) -> Route:
    return OPS
