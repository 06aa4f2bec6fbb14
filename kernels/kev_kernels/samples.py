"""Seeded random calls of each kernel, and a measure of how far a route's results are from the ops route's."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Self

import mlx.core as mx
import numpy as np
from mlx.utils import tree_map

from kev_kernels.ops import OPS
from kev_kernels.route import DeltaInputs, DeltaWeights, Rope, Route
from kev_kernels.shapes import AttentionShape, DeltaShape, KernelShape, NormShape, RopeShape
from kev_kernels.tree import DeltaState, KVBlock, Prefix, Segment, Tree, TreeMask

# As a share of a result's largest value: a few times the rounding of the output type.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 2e-3, mx.bfloat16: 1.6e-2}


# Each call holds one kernel's arguments. `after` gives a call that cannot start until this one's output is ready.
class DeltaCall(NamedTuple):
    tree: Tree
    inputs: DeltaInputs
    weights: DeltaWeights
    past: DeltaState | None

    def run(self, route: Route) -> list[mx.array]:
        output, kept = route.gated_delta(*self)
        return [output, *(kept or ())]

    def after(self, output: mx.array) -> Self:
        return self._replace(inputs=self.inputs._replace(qkv=self.inputs.qkv + 0 * output[:1, :1]))


class AttentionCall(NamedTuple):
    mask: TreeMask
    queries: mx.array
    keys: mx.array
    values: mx.array

    def run(self, route: Route) -> list[mx.array]:
        return [route.attention(*self)]

    def after(self, output: mx.array) -> Self:
        return self._replace(queries=output)


class NormCall(NamedTuple):
    residual: mx.array
    update: mx.array
    weight: mx.array
    eps: float

    def run(self, route: Route) -> list[mx.array]:
        return list(route.add_norm(*self))[::-1]

    def after(self, output: mx.array) -> Self:
        return self._replace(update=output)


class RopeCall(NamedTuple):
    heads: mx.array
    weight: mx.array | None
    positions: mx.array
    rope: Rope

    def run(self, route: Route) -> list[mx.array]:
        return [route.norm_rope(*self)]

    def after(self, output: mx.array) -> Self:
        return self._replace(heads=output)


KernelCall = DeltaCall | AttentionCall | NormCall | RopeCall


def call_on(tree: Tree, shape: KernelShape, dtype: mx.Dtype) -> KernelCall:
    normal, rows = _normal(), len(tree.tokens)
    match shape:
        case DeltaShape():
            return _delta_call(tree, shape, dtype)
        case AttentionShape():
            return attention_call(tree, tree.mask, shape, dtype)
        case NormShape(width):
            return NormCall(normal(rows, width), normal(rows, width).astype(dtype), normal(width), 1e-6)
        case RopeShape(width, rotated, normed):
            heads = normal(rows, 5, 2 * width).astype(dtype)  # as with a gate after each query
            positions = mx.array(tree.positions % 100)  # at larger ones, fp32 angles differ by more than the tolerance
            return RopeCall(heads, normal(width) if normed else None, positions, Rope(width, rotated, 1e7, 1e-6))


def relative_error(call: KernelCall, route: Route) -> float:
    """The worst difference from the ops route in fp32, as a share of that result's largest value. NaN if not finite."""
    in_fp32 = tree_map(lambda x: x.astype(mx.float32) if getattr(x, "dtype", None) in TOLERANCES else x, call)
    pairs = zip(call.run(route), in_fp32.run(OPS), strict=True)
    arrays = [[np.array(x.astype(mx.float32)) for x in pair] for pair in pairs]
    return float(np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in arrays]))


def attention_call(tree: Tree, mask: TreeMask, shape: AttentionShape, dtype: mx.Dtype) -> AttentionCall:
    normal, key_rows = _normal(), mask.cached_keys + len(tree.tokens)
    queries = 2 * normal(len(mask.first), shape.query_heads, shape.head_dim)  # so that a few keys matter most
    keys, values = (normal(key_rows, shape.kv_heads, shape.head_dim).astype(dtype) for _ in range(2))
    return AttentionCall(mask, queries.astype(dtype), keys, values)


def _delta_call(tree: Tree, shape: DeltaShape, dtype: mx.Dtype) -> DeltaCall:
    key_heads, value_heads, key_dim, value_dim, width = shape
    normal, rows, prefixes, channels = _normal(), len(tree.tokens), len(tree.prefixes), shape.channels
    widths = channels, value_heads * value_dim, value_heads, value_heads
    inputs = DeltaInputs(*(normal(rows, size).astype(dtype) for size in widths))
    rates = mx.linspace(-5, 2, value_heads)  # from a head that hardly forgets to one that forgets at once
    weights = DeltaWeights(normal(channels, width, 1), rates, normal(value_heads), normal(value_dim), key_heads, 1e-6)
    past = DeltaState(
        normal(prefixes, value_heads, value_dim, key_dim), normal(prefixes, width - 1, channels).astype(dtype)
    )
    return DeltaCall(tree, inputs, weights, past if prefixes else None)


def segment(length: int, parent: Segment | Prefix | None = None, *, keep: bool = False) -> Segment:
    """A segment of zeros, since no kernel reads tokens. Unless kept, it is read out in its middle and at its end."""
    readouts = () if keep else sorted({length // 2, length - 1})
    return Segment(np.zeros(length, np.int32), parent, readouts, keep)


def prefix(*lengths: int) -> Prefix:
    """The layout of a cached prefix. It holds no values: a kernel takes those as separate arguments."""
    return Prefix(tuple(map(KVBlock.empty, lengths)), None)


def request(state: Sequence[int], questions: Sequence[int], cached: Prefix | None = None) -> list[Segment]:
    """Kept trunks, each continuing the one before, and then the branches."""
    trunks: list[Segment] = []
    for length in state:
        trunks.append(segment(length, trunks[-1] if trunks else cached, keep=True))
    return [*trunks, *(segment(length, trunks[-1] if trunks else cached) for length in questions)]


def _normal() -> Callable[..., mx.array]:
    generator = np.random.default_rng(0)
    return lambda *shape: mx.array(generator.standard_normal(shape, np.float32))
