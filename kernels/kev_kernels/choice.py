"""Which route a model runs on: a Metal kernel only where this machine has shown it to be right and faster."""

import logging
import os
from collections.abc import Sequence

import mlx.core as mx

from kev_kernels.cpu import CPU
from kev_kernels.device import on_gpu
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_kernels.route import DeltaInputs, DeltaWeights, Route
from kev_kernels.shapes import AttentionShape, DeltaShape, KernelShape, attention_class, delta_class
from kev_kernels.tree import Reach, Recurrent, Tree
from kev_kernels.verdicts import Verdict, verdict_on

log = logging.getLogger(__name__)


def choose_route(shapes: Sequence[KernelShape], dtype: mx.Dtype) -> Route:
    """For a model whose matmuls are in `dtype`. A call in any other type or shape was not checked, and runs on ops."""
    if not on_gpu() and not _ops_wanted():
        return CPU
    wins = {verdict.kernel: verdict.wins for verdict in verdicts(shapes, dtype)}
    if not any(wins.values()):
        return OPS

    def gated_delta(
        tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: Recurrent | None
    ) -> tuple[mx.array, Recurrent | None]:
        checked = (
            DeltaShape.of(weights) in shapes
            and _all_of(dtype, *inputs)
            and _all_of(mx.float32, weights.conv, weights.a_log, weights.dt_bias, weights.norm)
            and (past is None or (past.tails.dtype, past.matrices.dtype) == (dtype, mx.float32))
        )
        route = METAL if checked and delta_class(tree) in wins["gated_delta"] else OPS
        return route.gated_delta(tree, inputs, weights, past)

    def attend(reach: Reach, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
        checked = AttentionShape.of(queries, keys) in shapes and _all_of(dtype, queries, keys, values)
        route = METAL if checked and attention_class(reach, len(keys)) in wins["attention"] else OPS
        return route.attention(reach, queries, keys, values)

    return OPS._replace(gated_delta=gated_delta, attention=attend)


def verdicts(shapes: Sequence[KernelShape], dtype: mx.Dtype) -> list[Verdict]:
    """One for each of the model's kernels, or none if `why_only_ops` gives a reason."""
    if why_only_ops():
        return []
    return [verdict_on(shape, dtype) for shape in shapes]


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


def _all_of(dtype: mx.Dtype, *arrays: mx.array) -> bool:
    return all(array.dtype == dtype for array in arrays)
