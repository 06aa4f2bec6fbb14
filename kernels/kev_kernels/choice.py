"""Which route a model runs on: a Metal kernel only where this machine has shown it to be right and faster."""

import logging
import os
from collections.abc import Sequence

import mlx.core as mx

from kev_kernels.cpu import CPU
from kev_kernels.device import on_gpu
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_kernels.route import DeltaInputs, DeltaWeights, Rope, Route
from kev_kernels.shapes import (
    EVERY_PASS,
    AttentionShape,
    DeltaShape,
    KernelShape,
    NormShape,
    RopeShape,
    attention_class,
    delta_class,
)
from kev_kernels.tree import DeltaState, Tree, TreeMask
from kev_kernels.verdicts import Verdict, verdict_on

log = logging.getLogger(__name__)


def choose_route(shapes: Sequence[KernelShape], dtype: mx.Dtype) -> Route:
    """The route for a model whose matmuls are in `dtype`. Calls of another type or shape are unchecked, and use ops."""
    if not on_gpu() and not _ops_wanted():
        return CPU
    judged = zip(shapes, verdicts(shapes, dtype), strict=False)
    # With the type, because shapes of different kernels can be equal tuples.
    wins = {(type(shape), shape, name) for shape, verdict in judged for name in verdict.wins}
    if not wins:
        return OPS

    def route(shape: KernelShape, pass_class: str, in_dtype: Sequence[mx.array], in_fp32: Sequence[mx.array]) -> Route:
        checked = all(x.dtype == dtype for x in in_dtype) and all(x.dtype == mx.float32 for x in in_fp32)
        return METAL if checked and (type(shape), shape, pass_class) in wins else OPS

    def gated_delta(
        tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: DeltaState | None
    ) -> tuple[mx.array, DeltaState | None]:
        in_dtype, in_fp32 = [*inputs], [weights.conv, weights.a_log, weights.dt_bias, weights.norm]
        if past:
            in_dtype, in_fp32 = [*in_dtype, past.tails], [*in_fp32, past.matrices]
        chosen = route(DeltaShape.of(weights), delta_class(tree), in_dtype, in_fp32)
        return chosen.gated_delta(tree, inputs, weights, past)

    def attention(mask: TreeMask, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        shape, pass_class = AttentionShape.of(queries, keys), attention_class(mask, len(keys))
        return route(shape, pass_class, [queries, keys, values], []).attention(mask, queries, keys, values)

    def add_norm(residual: mx.array, update: mx.array, weight: mx.array, eps: float) -> tuple[mx.array, mx.array]:
        chosen = route(NormShape(weight.size), EVERY_PASS, [update], [residual, weight])
        return chosen.add_norm(residual, update, weight, eps)

    def norm_rope(heads: mx.array, weight: mx.array | None, positions: mx.array, rope: Rope) -> mx.array:
        fp32 = [] if weight is None else [weight]
        chosen = route(RopeShape(rope.head_dim, rope.rotary_dim, bool(fp32)), EVERY_PASS, [heads], fp32)
        return chosen.norm_rope(heads, weight, positions, rope)

    return OPS._replace(gated_delta=gated_delta, attention=attention, add_norm=add_norm, norm_rope=norm_rope)


def verdicts(shapes: Sequence[KernelShape], dtype: mx.Dtype) -> list[Verdict]:
    """A verdict for each of the model's kernels, or none if `why_only_ops` gives a reason."""
    return [] if why_only_ops() else [verdict_on(shape, dtype) for shape in shapes]


def why_only_ops() -> str | None:
    """Why no Metal kernel is even tried, if that is so."""
    if _ops_wanted():
        return "KEV_MLX_ROUTE is set to ops"
    return None if on_metal_gpu() else "MLX is not running on a Metal GPU"


def _ops_wanted() -> bool:
    wanted = os.environ.get("KEV_MLX_ROUTE", "").strip().lower()
    if wanted not in ("", "ops"):
        log.warning("Ignoring KEV_MLX_ROUTE=%r: its only value is 'ops'. Without it the faster route is used.", wanted)
    return wanted == "ops"


def on_metal_gpu() -> bool:
    return mx.metal.is_available() and on_gpu()
