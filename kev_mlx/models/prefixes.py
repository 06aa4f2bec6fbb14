"""Turns the layers' states after a pass into prefixes that later passes continue."""

from collections.abc import Mapping, Sequence
from itertools import takewhile

import mlx.core as mx

from kev_kernels.tree import DeltaState, KVBlock, Prefix, Segment, Sums, Tree
from kev_mlx.models.layers import KeysAndValues, LayerState

# A growing transcript adds a small block each turn, and every block costs each later pass a launch per layer.
SMALL_BLOCK = 512
MAX_SMALL_BLOCKS = 8


def kept_prefixes(
    tree: Tree, states: Sequence[LayerState], depth: int | None, sums: Mapping[Segment | Prefix, Sums]
) -> dict[Segment, Prefix]:
    """A prefix for each kept segment, in copies. A view would keep the pass's arrays alive, uncounted by the cache."""
    if not tree.kept:
        return {}
    attention = [state for state in states if isinstance(state, KeysAndValues)]
    delta = [state for state in states if isinstance(state, DeltaState)]
    stacked = [mx.stack(list(layers)) for layers in zip(*attention, strict=True)]  # keys, values [L, T, Hkv, D]
    prefixes: dict[Segment, Prefix] = {}
    for index, segment in enumerate(tree.kept):
        rows, parent = list(tree.rows[segment]), segment.parent
        while isinstance(parent, Segment) and not parent.keep:
            rows, parent = [*tree.rows[parent], *rows], parent.parent
        earlier = prefixes[parent] if isinstance(parent, Segment) else parent
        own = [mx.take(part, mx.array(rows), axis=1) for part in stacked]
        block = KVBlock(*own) if own else KVBlock.empty(len(rows))
        blocks = (*(earlier.blocks if earlier else ()), block)
        parts = [mx.stack([layer[index, ...] for layer in layers]) for layers in zip(*delta, strict=True)]
        recurrent = DeltaState(*parts) if parts else None
        # A shallow pass's blocks may have fewer layers than the earlier ones, and cannot be joined to them.
        prefixes[segment] = Prefix(_merge_small(blocks) if depth is None else blocks, recurrent, depth, sums[segment])
    return prefixes


def _merge_small(blocks: tuple[KVBlock, ...]) -> tuple[KVBlock, ...]:
    small = len(list(takewhile(lambda block: block.length < SMALL_BLOCK, reversed(blocks))))
    if small <= MAX_SMALL_BLOCKS:
        return blocks
    keys = mx.concatenate([block.keys for block in blocks[-small:]], axis=1)
    values = mx.concatenate([block.values for block in blocks[-small:]], axis=1)
    return (*blocks[:-small], KVBlock(keys, values))
