"""The sizes for which a kernel is compiled and checked, and the classes of pass on which it is timed."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import mlx.core as mx

    from kev_kernels.route import DeltaWeights
    from kev_kernels.tree import Tree, TreeMask

EVERY_PASS = "all"  # the only class of the row-wise kernels


class AttentionShape(NamedTuple):
    query_heads: int
    kv_heads: int
    head_dim: int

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


class NormShape(NamedTuple):
    hidden_size: int

    def __str__(self) -> str:
        return f"rows of {self.hidden_size}"


class RopeShape(NamedTuple):
    head_dim: int
    rotary_dim: int
    normed: bool

    def __str__(self) -> str:
        return f"{self.rotary_dim} of {self.head_dim} rotated" + ("" if self.normed else ", no norm")


KernelShape = AttentionShape | DeltaShape | NormShape | RopeShape
# Each is named for its field of `Route`.
KERNELS: dict[type[KernelShape], str] = {
    DeltaShape: "gated_delta",
    AttentionShape: "attention",
    NormShape: "add_norm",
    RopeShape: "norm_rope",
}


def delta_class(tree: Tree) -> str:
    if len(tree.segments) > 16:
        return "crowded"
    return "long" if len(tree.tokens) > 512 else "short"


def attention_class(mask: TreeMask, key_count: int) -> str:
    """The classes divide at 512 queries because from there an M5 has a faster kernel for the ops route."""
    if len(mask.groups) > 8:
        return "crowded"
    if len(mask.first) < 512:
        return "short" if key_count <= 1024 else "cached"
    return "full" if key_count <= 2048 else "long"
