"""Kernels are compiled and checked for a model's shape, and timed for each class of pass."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import mlx.core as mx

    from kev_kernels.route import DeltaWeights
    from kev_kernels.tree import Reach, Tree


class AttentionShape(NamedTuple):
    query_heads: int
    kv_heads: int
    head_dim: int

    @property
    def kernel(self) -> str:
        return "attention"

    @classmethod
    def of(cls, queries: mx.array, keys: mx.array) -> AttentionShape:
        return cls(queries.shape[1], keys.shape[1], keys.shape[2])

    def __str__(self) -> str:
        return f"{self.query_heads}/{self.kv_heads} heads of {self.head_dim}"


class DeltaShape(NamedTuple):
    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int

    @property
    def kernel(self) -> str:
        return "gated_delta"

    @property
    def channels(self) -> int:
        """Width of the convolution's input: all of q, then k, then v."""
        return 2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim

    @classmethod
    def of(cls, weights: DeltaWeights) -> DeltaShape:
        (channels, width, _), value_heads, value_dim = weights.conv.shape, weights.a_log.size, weights.norm.size
        key_dim = (channels - value_heads * value_dim) // (2 * weights.key_heads)
        return cls(weights.key_heads, value_heads, key_dim, value_dim, width)

    def __str__(self) -> str:
        return f"{self.key_heads}/{self.value_heads} heads of {self.key_dim}x{self.value_dim}"


KernelShape = AttentionShape | DeltaShape


def delta_class(tree: Tree) -> str:
    if len(tree.segments) > 16:
        return "crowded"
    return "long" if len(tree.tokens) > 512 else "short"


def attention_class(reach: Reach, key_count: int) -> str:
    if len(reach.groups) > 8:
        return "crowded"
    if key_count <= 1024:
        return "short"
    return "long" if len(reach.first) > 256 else "cached"
