"""Seeded random calls of the two mixers, and a measure of how far two routes' results lie apart."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_kernels.ops import OPS
from kev_kernels.route import DeltaInputs, DeltaWeights, Route
from kev_kernels.shapes import AttentionShape, DeltaShape
from kev_kernels.tree import Block, Prefix, Reach, Recurrent, Segment, Tree

# Of a result's largest value: a few times the rounding of the output type.
TOLERANCES = {mx.float32: 1e-4, mx.float16: 2e-3, mx.bfloat16: 1.6e-2}


class DeltaCall(NamedTuple):
    tree: Tree
    inputs: DeltaInputs
    weights: DeltaWeights
    past: Recurrent | None

    def run(self, route: Route) -> list[mx.array]:
        output, kept = route.gated_delta(*self)
        return [output, *(kept or ())]

    def widened(self) -> "DeltaCall":
        return self._replace(inputs=DeltaInputs(*(x.astype(mx.float32) for x in self.inputs)))


class AttentionCall(NamedTuple):
    reach: Reach
    queries: mx.array
    keys: mx.array
    values: mx.array

    def run(self, route: Route) -> list[mx.array]:
        return [route.attention(*self)]

    def widened(self) -> "AttentionCall":
        return AttentionCall(self.reach, *(x.astype(mx.float32) for x in self[1:]))


Call = DeltaCall | AttentionCall


def call_on(tree: Tree, shape: AttentionShape | DeltaShape, dtype: mx.Dtype) -> Call:
    if isinstance(shape, DeltaShape):
        return delta_call(tree, shape, dtype)
    return attention_call(tree, tree.reach, shape, dtype)


def distance(call: Call, route: Route) -> float:
    """The worst difference from the ops route in fp32, as a share of that result's largest value. NaN if not finite."""
    pairs = zip(call.run(route), call.widened().run(OPS), strict=True)
    arrays = [[np.array(x.astype(mx.float32)) for x in pair] for pair in pairs]
    return float(np.max([np.abs(got - wanted).max() / np.abs(wanted).max() for got, wanted in arrays]))


def delta_call(tree: Tree, shape: DeltaShape, dtype: mx.Dtype) -> DeltaCall:
    key_heads, value_heads, key_dim, value_dim, width = shape
    normal, rows, prefixes = _normal(), len(tree.tokens), len(tree.prefixes)
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    widths = channels, value_heads * value_dim, value_heads, value_heads
    inputs = DeltaInputs(*(normal(rows, size).astype(dtype) for size in widths))
    rates = mx.linspace(-5, 2, value_heads)  # from a head that hardly forgets to one that forgets at once
    weights = DeltaWeights(normal(channels, width, 1), rates, normal(value_heads), normal(value_dim), key_heads, 1e-6)
    past = Recurrent(
        normal(prefixes, value_heads, value_dim, key_dim), normal(prefixes, width - 1, channels).astype(dtype)
    )
    return DeltaCall(tree, inputs, weights, past if prefixes else None)


def attention_call(tree: Tree, reach: Reach, shape: AttentionShape, dtype: mx.Dtype) -> AttentionCall:
    normal, key_rows = _normal(), sum(block.length for block in tree.blocks) + len(tree.tokens)
    queries = 2 * normal(len(reach.first), shape.query_heads, shape.head_dim)  # so that a few keys matter most
    keys, values = (normal(key_rows, shape.kv_heads, shape.head_dim).astype(dtype) for _ in range(2))
    return AttentionCall(reach, queries.astype(dtype), keys, values)


def segment(length: int, parent: Segment | Prefix | None = None, *, keep: bool = False) -> Segment:
    """The mixers read no token ids. A segment that is not kept is read out in its middle and at its end."""
    readouts = () if keep else sorted({length // 2, length - 1})
    return Segment(np.zeros(length, np.int32), parent, readouts, keep)


def prefix(*lengths: int) -> Prefix:
    """The layout of a cached prefix. Its arrays are passed to a mixer apart from the tree."""
    empty = [mx.zeros((0, length, 0, 0)) for length in lengths]
    return Prefix(tuple(Block(keys, keys) for keys in empty), None)


def request(state: Sequence[int], questions: Sequence[int], cached: Prefix | None = None) -> list[Segment]:
    """Kept trunks, each continuing the one before, and then the branches."""
    trunks: list[Segment] = []
    for length in state:
        trunks.append(segment(length, trunks[-1] if trunks else cached, keep=True))
    return [*trunks, *(segment(length, trunks[-1] if trunks else cached) for length in questions)]


def _normal() -> Callable[..., mx.array]:
    generator = np.random.default_rng(0)
    return lambda *shape: mx.array(generator.standard_normal(shape, np.float32))
