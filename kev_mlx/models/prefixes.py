"""Turns what the layers of a pass remember into prefixes that later passes continue."""

from collections.abc import Sequence
from itertools import takewhile

import mlx.core as mx
import numpy as np

from kev_kernels.tree import Block, Prefix, Recurrent, Segment, Tree
from kev_mlx.models.layers import KeysAndValues

# A growing transcript adds a small block each turn, and every block costs each later pass a launch per layer.
SMALL_BLOCK = 512
MOST_SMALL_BLOCKS = 8


def kept_prefixes(tree: Tree, memories: Sequence[KeysAndValues | Recurrent | None]) -> dict[Segment, Prefix]:
    """Each prefix gets arrays of its own: a view would keep the whole pass's alive, unseen by the cache's count."""
    if not tree.kept:
        return {}
    attended = [memory for memory in memories if isinstance(memory, KeysAndValues)]
    recurred = [memory for memory in memories if isinstance(memory, Recurrent)]
    keys, values = (mx.stack(list(layers)) for layers in zip(*attended, strict=True))  # [L, T, Hkv, D]
    prefixes: dict[Segment, Prefix] = {}
    for index, segment in enumerate(tree.kept):
        rows, parent = list(tree.rows[segment]), segment.parent
        while isinstance(parent, Segment) and not parent.keep:
            rows, parent = [*tree.rows[parent], *rows], parent.parent
        earlier = prefixes[parent] if isinstance(parent, Segment) else parent
        own = mx.array(np.array(rows, np.int32))
        block = Block(mx.take(keys, own, axis=1), mx.take(values, own, axis=1))
        parts = [mx.stack([layer[index, ...] for layer in layers]) for layers in zip(*recurred, strict=True)]
        blocks = _merge_small((*(earlier.blocks if earlier else ()), block))
        prefixes[segment] = Prefix(blocks, Recurrent(*parts) if parts else None)
    return prefixes


def _merge_small(blocks: tuple[Block, ...]) -> tuple[Block, ...]:
    small = len(list(takewhile(lambda block: block.length < SMALL_BLOCK, reversed(blocks))))
    if small <= MOST_SMALL_BLOCKS:
        return blocks
    keys = mx.concatenate([block.keys for block in blocks[-small:]], axis=1)
    values = mx.concatenate([block.values for block in blocks[-small:]], axis=1)
    return (*blocks[:-small], Block(keys, values))
