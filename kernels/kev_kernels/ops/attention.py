"""Tree attention on MLX's built-in, a block of queries at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_kernels.device import has_neural_accelerators, on_gpu
from kev_kernels.tree import QueryGroup, TreeMask, once_per_pass

LONG_PREFIX = 2048
# On a GPU, sibling groups share a call if that adds at most this many masked (query, key) pairs: about the cost of
# another call's launches. In the same way, a gap of a few keys is masked and not cut out with a copy.
MAX_WASTED_PAIRS = 2**16
MAX_GAP = 512


class BuiltInCall(NamedTuple):
    """One call of the built-in."""

    queries: slice
    keys: list[range]
    bias: mx.array | str  # added to the scores, or "causal"
    unmasked_keys: int  # how many come before the bias's first column
    is_unfused: bool


def attention(mask: TreeMask, queries: mx.array, keys: mx.array, values: mx.array) -> mx.array:
    _, heads, width = queries.shape
    queries, keys, values = (x.swapaxes(0, 1)[None] for x in (queries, keys, values))  # [1, H, rows, D]
    outputs = []
    for call in _calls(mask, heads, width, queries.dtype):
        bias = call.bias
        if call.unmasked_keys and isinstance(bias, mx.array):
            bias = mx.pad(bias, [(0, 0), (call.unmasked_keys, 0)])
        seen = (mx.concatenate([x[:, :, rows.start : rows.stop] for rows in call.keys], axis=2) for x in (keys, values))
        output = mx.fast.scaled_dot_product_attention(queries[:, :, call.queries], *seen, scale=width**-0.5, mask=bias)
        if call.is_unfused and mask.cached_keys > LONG_PREFIX:
            mx.eval(output)  # or MLX allocates many calls' scores before it frees the first
        outputs.append(output.squeeze(0).swapaxes(0, 1))
    return mx.concatenate(outputs)


@once_per_pass
def _calls(mask: TreeMask, heads: int, width: int, dtype: mx.Dtype) -> list[BuiltInCall]:
    """A GPU wants many queries at once. The CPU wants few, so that it skips most of the keys that they cannot see."""
    max_queries, max_pairs = (1024, 2**27 // heads) if on_gpu() else (64, 2**21 // heads)

    def is_unfused(queries: int) -> bool:
        """Whether MLX 0.32 builds the whole matrix of scores, for want of a fused kernel."""
        accelerated = width == 256 and dtype != mx.float32 and heads >= 8 and queries >= 512
        return not (on_gpu() and (width in (64, 128) or (accelerated and has_neural_accelerators())))

    def split(group: QueryGroup) -> Iterator[QueryGroup]:
        left, keys = group.queries, _count(_keys(mask, [group]))
        while left:
            size = min(len(left), max_queries)
            size = max(16, min(size, max_pairs // keys)) if is_unfused(size) else size
            yield QueryGroup(left[:size], group.context)
            left = left[size:]

    def pairs(block: list[QueryGroup]) -> int:
        return (block[-1].queries.stop - block[0].queries.start) * _count(_keys(mask, block))

    blocks: list[list[QueryGroup]] = []
    for part in (part for group in mask.groups for part in split(group)):
        if blocks and on_gpu():
            together = pairs([*blocks[-1], part])
            if together <= min(max_pairs, pairs(blocks[-1]) + pairs([part]) + MAX_WASTED_PAIRS):
                blocks[-1].append(part)
                continue
        blocks.append([part])

    calls = []
    for block in blocks:
        queries, keys = slice(block[0].queries.start, block[-1].queries.stop), _keys(mask, block)
        bias = _bias(mask, block, keys, dtype)
        calls.append(BuiltInCall(queries, keys, *bias, is_unfused(queries.stop - queries.start)))
    return calls


def _keys(mask: TreeMask, block: list[QueryGroup]) -> list[range]:
    """The key rows that a block reads: those that any of its queries sees, and on a GPU the small gaps between."""
    own = range(mask.first[block[0].queries.start], mask.last[block[-1].queries[-1]] + 1)
    keys: list[range] = []
    for rows in sorted({own, *(rows for group in block for rows in group.context)}, key=lambda rows: rows.start):
        gap = MAX_GAP if on_gpu() and keys and keys[-1].stop >= mask.cached_keys else 0
        if keys and rows.start <= keys[-1].stop + gap:
            keys[-1] = range(keys[-1].start, max(keys[-1].stop, rows.stop))
        else:
            keys.append(rows)
    return keys


def _bias(mask: TreeMask, block: list[QueryGroup], keys: list[range], dtype: mx.Dtype) -> tuple[mx.array | str, int]:
    """The mask as 0 or -inf. A long run of first keys that every query sees is left out, and its length returned."""
    columns = np.concatenate([np.arange(rows.start, rows.stop) for rows in keys])
    in_context = np.zeros((len(block), len(columns)), bool)
    for seen, group in zip(in_context, block, strict=True):
        for rows in group.context:
            seen[slice(*columns.searchsorted([rows.start, rows.stop]))] = True
    common = int(in_context.all(axis=0).argmin())
    skipped = common if common > LONG_PREFIX else 0
    columns, queries = columns[skipped:], slice(block[0].queries.start, block[-1].queries.stop)
    visible = in_context[:, skipped:].repeat([len(group.queries) for group in block], axis=0)
    visible |= (mask.first[queries, None] <= columns) & (columns <= mask.last[queries, None])
    if on_gpu() and np.array_equal(visible, np.tri(len(visible), len(columns), len(columns) - len(visible), bool)):
        return "causal", 0  # aligned to the last key; only this form lets a GPU skip blocks
    return mx.array(np.where(visible, np.float32(0), np.float32(-np.inf))).astype(dtype), skipped


def _count(keys: list[range]) -> int:
    return sum(map(len, keys))
