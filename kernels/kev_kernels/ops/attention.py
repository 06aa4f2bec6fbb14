"""Tree attention on MLX's built-in, a block of queries at a time."""

import mlx.core as mx
import numpy as np

from kev_kernels.device import on_gpu
from kev_kernels.tree import Group, Indices, Reach, join_ranges

FUSED_HEAD_DIMS = (64, 128)  # on a GPU the built-in holds no score matrix for these
LONG_PREFIX = 2048


def attention(reach: Reach, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    _, heads, width = queries.shape
    queries, keys, values = (x.swapaxes(0, 1)[None] for x in (queries, keys, values))  # [1, H, rows, D]
    holds_scores = not (on_gpu() and width in FUSED_HEAD_DIMS)
    outputs = []
    for group in reach.groups:
        size = _block_size(reach, group, heads, holds_scores)
        for start in group.queries[::size]:
            block = slice(start, min(start + size, group.queries.stop))
            first, last = reach.first[block], reach.last[block]
            seen = join_ranges([*group.context, range(first[0], last[-1] + 1)])
            output = mx.fast.scaled_dot_product_attention(
                queries[:, :, block],
                _rows(keys, seen),
                _rows(values, seen),
                scale=width**-0.5,
                mask=_mask(first, last, sum(map(len, group.context)), queries.dtype),
            )
            if holds_scores and reach.cached_keys > LONG_PREFIX:
                mx.eval(output)  # or MLX allocates many blocks' scores before it frees the first
            outputs.append(output.squeeze(0).swapaxes(0, 1))
    return mx.concatenate(outputs)


def _block_size(reach: Reach, group: Group, heads: int, holds_scores: bool) -> int:
    """A GPU wants many queries at once. The CPU wants few, so that it skips most of what they cannot see."""
    most_queries, most_scores = (1024, 2**27) if on_gpu() else (64, 2**21)
    if not holds_scores:
        return most_queries
    keys = sum(map(len, group.context)) + int(reach.last[group.queries[-1]] - reach.first[group.queries[0]]) + 1
    return max(16, min(most_queries, most_scores // (heads * keys)))


def _rows(x: mx.array, ranges: tuple[range, ...]) -> mx.array:
    return mx.concatenate([x[:, :, rows.start : rows.stop] for rows in ranges], axis=2)


def _mask(first: Indices, last: Indices, context: int, dtype: mx.Dtype) -> mx.array | str:
    if on_gpu() and first[0] == first[-1] and last[-1] - last[0] == len(last) - 1:
        return "causal"  # aligned to the last key; only this form lets a GPU skip blocks
    own = np.arange(first[0], last[-1] + 1)
    hidden = np.where((own < first[:, None]) | (own > last[:, None]), -np.inf, 0).astype(np.float32)
    return mx.pad(mx.array(hidden).astype(dtype), [(0, 0), (context, 0)])
