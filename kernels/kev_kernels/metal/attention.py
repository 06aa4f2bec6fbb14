"""Tree attention in one launch. For few queries on a long state, the keys are split and a second launch merges."""

from typing import NamedTuple

import mlx.core as mx

from kev_kernels.metal.launch import SIMD, launch, table
from kev_kernels.ops import OPS
from kev_kernels.shapes import AttentionShape
from kev_kernels.tree import TreeMask, once_per_pass

ROWS = 16  # (query, head) pairs in a block: each key that is read feeds two tiles
ENOUGH_THREADGROUPS = 512  # several for each core of the largest GPUs
KEYS_PER_PART = 1024  # at least, so that a part's work outweighs writing and merging its result


class AttentionPlan(NamedTuple):
    """attention.metal's comment gives the tables' columns."""

    tables: dict[str, mx.array]
    block_count: int
    longest_context: int


def supports(shape: AttentionShape) -> bool:
    """A head is split into runs of 32 dimensions, among at most eight SIMD-groups."""
    return shape.head_dim % 32 == 0 and shape.head_dim <= 256


def attention(mask: TreeMask, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    shape = AttentionShape.of(queries, keys)
    if not supports(shape) or not mask.groups:
        return OPS.attention(mask, queries, keys, values)
    query_heads, kv_heads, head_dim = shape
    dtype, head_rows = queries.dtype, queries.shape[0] * query_heads
    plan = _plan(mask, query_heads // kv_heads)
    parts = max(1, min(plan.longest_context // KEYS_PER_PART, ENOUGH_THREADGROUPS // (plan.block_count * kv_heads)))
    result = ((head_rows, parts, head_dim + 2), mx.float32) if parts > 1 else (queries.shape, dtype)
    slice_dim = 32 if head_dim % 64 else 64
    threads = head_dim // slice_dim * SIMD

    (out,) = launch(
        "attention",
        inputs={"queries": queries, "keys": keys, "values": values, **plan.tables},
        outputs={"out": result},
        template={
            "T": dtype,
            "Operand": mx.float16 if dtype == mx.float16 else mx.float32,  # M1 and M2 have no bf16 arithmetic
            "Out": result[1],
            "HQ": query_heads,
            "HKV": kv_heads,
            "D": head_dim,
            "SLICE": slice_dim,
            "ROWS": ROWS,
            "SPLIT": parts > 1,
        },
        grid=(plan.block_count * threads, kv_heads, parts),
        threadgroup=(threads, 1, 1),
    )
    if parts > 1:
        (out,) = launch(
            "attention_merge",
            inputs={"pieces": out, "parts": mx.array(parts, mx.int32)},
            outputs={"out": (queries.shape, dtype)},
            template={"T": dtype, "D": head_dim},
            grid=(head_dim, head_rows, 1),
            threadgroup=(head_dim, 1, 1),
        )
    return out


@once_per_pass
def _plan(mask: TreeMask, group_size: int) -> AttentionPlan:
    blocks: list[tuple[int, int, int, int]] = []
    spans: list[tuple[int, int]] = []
    for queries, context in mask.groups:
        start, stop, first_span = queries.start * group_size, queries.stop * group_size, len(spans)
        spans += [(keys.start, keys.stop) for keys in context]
        blocks += [(row, min(row + ROWS, stop), first_span, len(spans)) for row in range(start, stop, ROWS)]
    # Later rows see more keys. Starting them first leaves the short blocks to fill the GPU at the end.
    tables = {
        "blocks": table(blocks[::-1]),
        "spans": table(spans),
        "first": table(mask.first),
        "last": table(mask.last),
    }
    longest_context = max(sum(map(len, group.context)) for group in mask.groups)
    return AttentionPlan(tables, len(blocks), longest_context)
