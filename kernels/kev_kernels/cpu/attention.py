"""Tree attention, a block of queries and one key head at a time. Keys and values are read where they lie."""

from itertools import accumulate

import mlx.core as mx
import numpy as np

from kev_kernels.cpu.arrays import empty, views
from kev_kernels.cpu.threads import in_parallel
from kev_kernels.tree import QueryGroup, TreeMask, join_ranges

MOST_QUERIES = 64  # a block computes scores for all the keys that any of its queries sees
MOST_SCORES = 2**22


def attention(mask: TreeMask, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    count, heads, width = queries.shape
    kv_heads = keys.shape[1]
    q, k, v, out = views(queries, keys, values, result := empty(*queries.shape))
    q, out = (x.reshape(count, kv_heads, -1, width) for x in (q, out))  # [Q, Hkv, Hq / Hkv, D]

    def attend(task: tuple[QueryGroup, slice, int]) -> None:
        group, block, head = task
        first, last = mask.first[block, None, None], mask.last[block, None, None]
        own = range(first.min(), last.max() + 1)
        seen = [slice(rows.start, rows.stop) for rows in join_ranges([*group.context, own])]
        stops = list(accumulate(rows.stop - rows.start for rows in seen))
        columns = list(map(slice, [0, *stops], stops))

        scaled = (q[block, head] * width**-0.5).reshape(-1, width)
        scores = np.empty((len(scaled), stops[-1]), np.float32)
        for rows, part in zip(seen, columns, strict=True):
            np.matmul(scaled, k[rows, head].T, out=scores[:, part])
        # Queries of one segment all see its keys up to the first of them, so those need no mask.
        masked = np.arange(last.min() if first.min() == first.max() else own.start, own.stop)
        tail = scores.reshape(len(first), -1, stops[-1])[..., -len(masked) :]
        np.copyto(tail, -np.inf, where=(masked < first) | (masked > last))
        scores -= scores.max(-1, keepdims=True)
        np.exp(scores, out=scores)
        mixed = sum(scores[:, part] @ v[rows, head] for rows, part in zip(seen, columns, strict=True))
        out[block, head] = (mixed / scores.sum(-1, keepdims=True)).reshape(len(first), -1, width)

    tasks = []
    for group in mask.groups:
        most_keys = sum(map(len, group.context)) + mask.last[group.queries[-1]] - mask.first[group.queries[0]] + 1
        size = max(1, min(MOST_QUERIES, MOST_SCORES * kv_heads // (heads * int(most_keys))))
        for start in group.queries[::size]:
            tasks += [(group, slice(start, min(start + size, group.queries.stop)), head) for head in range(kv_heads)]
    in_parallel(attend, tasks)
    return result.astype(queries.dtype)
