"""The order in which the ops route takes a tree through DeltaNet: small padded batches, parents first."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np

from kev_kernels.ops.delta_rule import padded_length
from kev_kernels.tree import Indices, Tree, once_per_pass

WAVE_ROWS = 256  # bounds the temporaries, which are several times a projection's output


class Piece(NamedTuple):
    """Consecutive rows of a segment. It is named for the segment if it ends it, and otherwise for its rows."""

    rows: range
    parent: Hashable
    name: Hashable


class Wave(NamedTuple):
    """Pieces of one depth and padded length."""

    pieces: list[Piece]
    window: Indices  # [B, W - 1 + N]: the convolution's inputs, as `Tree.taps` numbers them; padding repeats a row
    real: Indices  # [B, N]; 0 on padding


@once_per_pass
def waves_of(tree: Tree, width: int) -> tuple[list[Wave], Indices]:
    """The waves, and where each of the tree's rows lies among theirs."""
    depths: dict[Hashable, int] = {None: 0} | dict.fromkeys(tree.prefixes, 1)
    alike: dict[tuple[int, int], list[Piece]] = defaultdict(list)
    for segment, rows in tree.rows.items():
        parent: Hashable = segment.parent
        for begin in range(0, len(rows), WAVE_ROWS):
            part = rows[begin : begin + WAVE_ROWS]
            name = segment if part.stop == rows.stop else part
            depths[name] = depths[parent] + 1
            alike[depths[name], padded_length(len(part))].append(Piece(part, parent, name))
            parent = name

    waves, taps = [], tree.taps(width)[0]
    for (_, length), pieces in sorted(alike.items()):
        for begin in range(0, len(pieces), WAVE_ROWS // length):
            members = pieces[begin : begin + WAVE_ROWS // length]
            starts, lasts = np.array([(piece.rows[0], piece.rows[-1]) for piece in members], np.int32).T
            padded = starts[:, None] + np.arange(length, dtype=np.int32)
            window = np.concatenate([taps[starts, :-1], np.minimum(padded, lasts[:, None])], axis=1)
            waves.append(Wave(members, window, (padded <= lasts[:, None]).astype(np.int32)))
    _, places = np.unique(np.concatenate([wave.window[:, width - 1 :].ravel() for wave in waves]), return_index=True)
    return waves, places.astype(np.int32)
