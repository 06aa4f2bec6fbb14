"""The order in which the ops route takes a tree through DeltaNet: in padded batches ("waves"), parents first.

The waves lie end to end in one array of slots. Each piece of a segment has a run of slots: its rows, then padding.
"""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_kernels.device import on_gpu
from kev_kernels.ops.delta_rule import padded_length
from kev_kernels.tree import Tree, once_per_pass

CPU_WAVE_SLOTS = 256  # keeps the delta rule's temporaries in the cache
GPU_WAVE_PIECES = 32  # each takes two matrices, of a megabyte or more
GPU_WAVE_PADDING = 128  # slots that cost about as much as another wave's launches


class Piece(NamedTuple):
    """Consecutive rows of a segment."""

    rows: range
    parent: Hashable  # the name of the piece or the prefix that it continues, or None
    name: Hashable  # the segment, if this piece ends it; otherwise the rows


class Wave(NamedTuple):
    pieces: list[Piece]
    length: int  # slots for each piece


class WaveLayout(NamedTuple):
    waves: list[Wave]
    inputs: mx.array  # [slots + W - 1]: slot i convolves entries i to i + W - 1, numbered as in `Tree.taps`
    rows: mx.array  # [slots]: each slot's row; any row for padding
    real: mx.array  # [slots, 1]: 0 for padding, otherwise 1
    slots: mx.array  # [T]: each row's slot


@once_per_pass
def lay_out(tree: Tree, width: int) -> WaveLayout:
    """A piece has at least W - 1 slots of padding, whose convolutions reach into the next piece's inputs."""
    waves = [wave for pieces in _levels(tree, width) for wave in _waves(pieces, width)]
    taps = tree.taps(width)[0]
    inputs, slots, start = [], np.empty(len(tree.tokens), np.int32), 0
    for wave in waves:
        for rows in (piece.rows for piece in wave.pieces):
            own = np.minimum(rows.start + np.arange(wave.length - width + 1), rows[-1])
            inputs += [taps[rows.start, :-1], own]
            slots[rows.start : rows.stop] = start + np.arange(len(rows))
            start += wave.length
    flat = np.concatenate([*inputs, inputs[-1][-1].repeat(width - 1)], dtype=np.int32)
    real = np.zeros((start, 1), np.float32)
    real[slots] = 1
    return WaveLayout(waves, *map(mx.array, (flat, np.minimum(flat[width - 1 :], len(slots) - 1), real, slots)))


def _levels(tree: Tree, width: int) -> list[list[Piece]]:
    """Pieces by depth, so that a level's can run side by side. Nothing continues a branch, so those all go last."""
    longest = len(tree.tokens) if on_gpu() else CPU_WAVE_SLOTS - width + 1
    trunks = set(tree.trunks)
    branch_ends: list[Piece] = []
    depths: dict[Hashable, int] = dict.fromkeys([None, *tree.prefixes], 0)
    by_depth: dict[int, list[Piece]] = defaultdict(list)
    for segment, rows in tree.rows.items():
        parent: Hashable = segment.parent
        for begin in range(0, len(rows), longest):
            part = rows[begin : begin + longest]
            name = segment if part.stop == rows.stop else part
            depths[name] = depths[parent] + 1
            level = branch_ends if name is segment and segment not in trunks else by_depth[depths[name]]
            level.append(Piece(part, parent, name))
            parent = name
    return [*(by_depth[depth] for depth in sorted(by_depth)), branch_ends]


def _waves(pieces: list[Piece], width: int) -> list[Wave]:
    """A GPU wants few launches, and the CPU wants no more padding than it must have."""
    waves: list[Wave] = []
    padding = 0
    for piece in sorted(pieces, key=lambda piece: -len(piece.rows)):
        length = padded_length(len(piece.rows) + width - 1)
        if waves and _has_room(waves[-1], padding := padding + waves[-1].length - length):
            waves[-1].pieces.append(piece)
        else:
            waves.append(Wave([piece], length))
            padding = 0
    return waves


def _has_room(wave: Wave, padding: int) -> bool:
    if on_gpu():
        return padding <= GPU_WAVE_PADDING and len(wave.pieces) < GPU_WAVE_PIECES
    return not padding and (len(wave.pieces) + 1) * wave.length <= CPU_WAVE_SLOTS
