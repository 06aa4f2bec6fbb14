"""The token tree: which rows of a pass continue which, and what they leave behind.

    rows:  | trunk A (state) | A.q1 | A.q2 | trunk B (rest of a cached state) | B.q1 | ...

Shapes use these letters throughout: T rows in the pass, N tokens, L layers of the kind in question,
Hq and Hkv attention heads of width D, Hk and Hv DeltaNet heads of widths Dk and Dv, and a convolution of
C channels and W taps.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, wraps
from itertools import accumulate, groupby
from typing import TYPE_CHECKING, NamedTuple, TypeVar, TypeVarTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    import mlx.core as mx

Key = TypeVar("Key")
Indices = NDArray[np.int32]
Floats = NDArray[np.float32]
# By number of layers run: a sequence's hidden states added up, [H]. The first token is left out, because it is the
# same in every state and its huge values would swamp the others.
Sums = Mapping[int, Floats]


@dataclass(frozen=True, eq=False)
class KVBlock:
    """The keys and values of a run of tokens. Every prefix that holds those tokens shares it."""

    keys: mx.array  # [L, N, Hkv, D]
    values: mx.array

    @classmethod
    def empty(cls, length: int) -> KVBlock:
        """The block of a pass that has no attention layer."""
        import mlx.core as mx

        nothing = mx.array(np.empty((0, length, 0, 0), np.float32))
        return cls(nothing, nothing)

    @property
    def length(self) -> int:
        return self.keys.shape[1]

    @cached_property
    def nbytes(self) -> int:
        return self.keys.nbytes + self.values.nbytes


class DeltaState(NamedTuple):
    """DeltaNet's state. The first axis is layers in a `Prefix`, and prefixes or kept segments in a kernel."""

    matrices: mx.array  # [..., Hv, Dv, Dk], fp32
    tails: mx.array  # [..., W - 1, C]: the convolution's latest inputs, oldest first


@dataclass(frozen=True, eq=False)
class Prefix:
    """All that DeltaNet and attention need in order to continue after some tokens. Never changed once made."""

    blocks: tuple[KVBlock, ...]
    recurrent: DeltaState | None
    depth: int | None = None  # how many layers it holds, if its pass stopped before the last
    sums: Sums = field(default_factory=dict)  # at the depths that its pass pooled

    @property
    def length(self) -> int:
        return sum(block.length for block in self.blocks)

    def serves(self, depth: int | None, pooled_depths: Iterable[int] = ()) -> bool:
        """Whether a pass of `depth` layers, or of all, can continue it and pool there."""
        deep_enough = self.depth is None or (depth is not None and depth <= self.depth)
        return deep_enough and self.sums.keys() >= {*pooled_depths}

    @cached_property
    def own_nbytes(self) -> int:
        """Its size without the blocks, which other prefixes may share."""
        return sum(part.nbytes for part in self.recurrent or ())


@dataclass(eq=False)
class Segment:
    """One or more consecutive tokens: a trunk if another segment continues it or it is kept, otherwise a branch."""

    tokens: Indices
    parent: Segment | Prefix | None = None
    readouts: Sequence[int] = ()  # ascending offsets whose final hidden state is wanted
    keep: bool = False  # return a `Prefix` that ends here


class QueryGroup(NamedTuple):
    """Consecutive queries whose segments have one parent, and so see the same earlier keys."""

    queries: range
    context: tuple[range, ...]  # key rows that every one of them sees, in token order


@dataclass(frozen=True, eq=False)
class TreeMask:
    """The attention mask, as ranges: query i sees its group's context, then key rows `first[i]` to `last[i]` inclusive.

    Key rows count the tree's cached blocks first, then the rows of the pass. `first` and `last` never decrease.
    """

    groups: list[QueryGroup]
    first: Indices
    last: Indices
    cached_keys: int


Layout = TypeVar("Layout")
Sizes = TypeVarTuple("Sizes")
Tables = TypeVar("Tables")


def once_per_pass(build: Callable[[Layout, *Sizes], Tables]) -> Callable[[Layout, *Sizes], Tables]:
    """Cache index tables for as long as their `Tree` or `TreeMask` lives, so that the layers of a pass share them."""
    built: WeakKeyDictionary[Layout, dict[tuple[*Sizes], Tables]] = WeakKeyDictionary()

    @wraps(build)
    def tables(layout: Layout, *options: *Sizes) -> Tables:
        by_options = built.setdefault(layout, {})
        if options not in by_options:
            by_options[options] = build(layout, *options)
        return by_options[options]

    return tables


class Tree:
    """The layout of one pass. Segments lie end to end in the order given, each after its parent."""

    def __init__(self, segments: Sequence[Segment]) -> None:
        self.segments = list(segments)
        self.kept = [segment for segment in segments if segment.keep]
        self.prefixes = list(dict.fromkeys(s.parent for s in segments if isinstance(s.parent, Prefix)))
        self.blocks = list(dict.fromkeys(block for prefix in self.prefixes for block in prefix.blocks))
        self.rows = _end_to_end({segment: len(segment.tokens) for segment in segments})
        self.tokens = np.concatenate([segment.tokens for segment in segments])
        self._cached_keys = sum(block.length for block in self.blocks)

    @cached_property
    def trunks(self) -> list[Segment]:
        """The segments whose final DeltaNet matrix is needed."""
        parents = {segment.parent for segment in self.segments}
        return [segment for segment in self.segments if segment.keep or segment in parents]

    @cached_property
    def positions(self) -> Indices:
        """[T]: each row's place in its own sequence."""
        starts = (sum(map(len, self._keys_through[segment.parent])) for segment in self.segments)
        runs = [np.arange(start, start + len(s.tokens)) for start, s in zip(starts, self.segments, strict=True)]
        return np.concatenate(runs, dtype=np.int32)

    @cached_property
    def readout_rows(self) -> Indices:
        return np.array([self.rows[s].start + offset for s in self.segments for offset in s.readouts], np.int32)

    @cached_property
    def mask(self) -> TreeMask:
        """The mask for a query at every row."""
        return self._mask({segment: range(len(segment.tokens)) for segment in self.segments})

    @cached_property
    def readout_mask(self) -> TreeMask:
        """The mask for queries at the read-out rows alone."""
        return self._mask({segment: segment.readouts for segment in self.segments if segment.readouts})

    @once_per_pass
    def taps(self, width: int) -> tuple[Indices, Indices]:
        """The convolution's inputs: [T, W] for each row (itself last), and [kept, W - 1] for each kept segment's tail.

        They index the T rows, then W - 1 tail rows for each prefix, then one row of zeros.
        """
        total, tail = len(self.tokens), width - 1
        tails: dict[Segment | Prefix | None, list[int]] = {None: [total + len(self.prefixes) * tail] * tail}
        for index, prefix in enumerate(self.prefixes):
            tails[prefix] = [total + index * tail + tap for tap in range(tail)]
        history: list[int] = []  # for each segment, its parent's tail and then its own rows
        windows: list[int] = []  # where each row's inputs start in `history`
        for segment, rows in self.rows.items():
            windows += range(len(history), len(history) + len(rows))
            history += [*tails[segment.parent], *rows]
            tails[segment] = history[len(history) - tail :]
        kept = np.array([tails[segment] for segment in self.kept], np.int32).reshape(len(self.kept), tail)
        return np.array(history, np.int32)[np.add.outer(windows, np.arange(width))], kept

    @cached_property
    def _keys_through(self) -> dict[Segment | Prefix | None, tuple[range, ...]]:
        """The key rows from the start of a sequence to the end of each node."""
        block_rows = _end_to_end({block: block.length for block in self.blocks})
        through: dict[Segment | Prefix | None, tuple[range, ...]] = {None: ()}
        for prefix in self.prefixes:
            through[prefix] = join_ranges([block_rows[block] for block in prefix.blocks])
        for segment in self.trunks:
            rows = self.rows[segment]
            own = range(self._cached_keys + rows.start, self._cached_keys + rows.stop)
            through[segment] = join_ranges([*through[segment.parent], own])
        return through

    def _mask(self, offsets: dict[Segment, Sequence[int]]) -> TreeMask:
        groups: list[QueryGroup] = []
        first: list[int] = []
        last: list[int] = []
        for parent, siblings in groupby(offsets, lambda segment: segment.parent):
            begin = len(first)
            for segment in siblings:
                start = self._cached_keys + self.rows[segment].start
                first += [start] * len(offsets[segment])
                last += [start + offset for offset in offsets[segment]]
            groups.append(QueryGroup(range(begin, len(first)), self._keys_through[parent]))
        return TreeMask(groups, np.array(first, np.int32), np.array(last, np.int32), self._cached_keys)


def join_ranges(ranges: Sequence[range]) -> tuple[range, ...]:
    """Merge the ranges that touch."""
    joined: list[range] = []
    for rows in ranges:
        if joined and joined[-1].stop == rows.start:
            joined[-1] = range(joined[-1].start, rows.stop)
        else:
            joined.append(rows)
    return tuple(joined)


def _end_to_end(lengths: dict[Key, int]) -> dict[Key, range]:
    stops = accumulate(lengths.values())
    return {key: range(stop - length, stop) for (key, length), stop in zip(lengths.items(), stops, strict=True)}
