"""The prefix cache: immutable snapshots of states, found by longest prefix and bounded in bytes.

Entries share their blocks of keys and values by reference, so any of them can go at any time, even in mid-request.
"""

import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from kev_kernels.tree import KVBlock, Prefix
from kev_mlx.engine.job import TOKEN_BYTES, ResumePoint
from kev_mlx.protocol.encoder import NO_POOLING, Pooling

SNAPSHOTS_PER_STATE = 4  # a DeltaNet snapshot is tens of megabytes whatever its length
ENTRIES_PER_STATE = 2  # the usual number: one at the end, one just before it
# Appended text can change a state's last few tokens, so a state that may grow gets a snapshot before them too.
UNSTABLE_TAIL = 8
MIN_GROWING_TOKENS = 128
PROTECTED_RATIO = 2  # a state cannot evict one that is over this many times as long,
IDLE_SECONDS = 600  # unless that one has gone unused for this long,
PROTECTED_SHARE = 0.75  # or such long states fill more of the cache than this


@dataclass(eq=False)
class PrefixEntry:
    point: ResumePoint
    prefix: Prefix
    state_length: int  # of the whole state that it was cut from
    used: float
    hits: int = 0


class PrefixCache:
    def __init__(self, capacity: int, states: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.capacity, self.states = capacity, states
        self.nbytes = 0
        self._clock = clock
        self._entries: dict[bytes, PrefixEntry] = {}  # least recently used first

    def __len__(self) -> int:
        return len(self._entries)

    @property
    def enabled(self) -> bool:
        return self.capacity > 0 and self.states > 0

    def points(self, pooling: Pooling = NO_POOLING) -> list[ResumePoint]:
        """The cached points that a pass with this pooling can continue."""
        return [entry.point for entry in self._entries.values() if entry.prefix.serves(pooling.stop, pooling.depths)]

    def record_hit(self, point: ResumePoint) -> None:
        if entry := self._entries.pop(point.key, None):
            entry.used, entry.hits = self._clock(), entry.hits + 1
            self._entries[point.key] = entry

    def store(self, key: bytes, prefix: Prefix, state_length: int, shared: bool = False) -> None:
        """Keep a snapshot if there is room. `shared` means that two states have it in common, which counts as a hit."""
        if (old := self._entries.get(key)) and old.prefix.serves(prefix.depth, prefix.sums):
            return
        now = self._clock()
        new = PrefixEntry(ResumePoint(key, prefix), prefix, state_length, now, hits=shared)
        dropped = [*self._surplus_ancestors(key), old]
        others = [entry for entry in reversed(self._entries.values()) if entry not in dropped]
        longer = (e for e in others if e.state_length > PROTECTED_RATIO * state_length and now - e.used < IDLE_SECONDS)
        protected, _ = self._fit(longer, PROTECTED_SHARE)
        kept, nbytes = self._fit([*protected, new, *(entry for entry in others if entry not in protected)])
        if new in kept:
            self._entries = {entry.point.key: entry for entry in (*self._entries.values(), new) if entry in kept}
            self.nbytes = nbytes

    def clear(self) -> None:
        self._entries, self.nbytes = {}, 0

    def _surplus_ancestors(self, key: bytes) -> list[PrefixEntry]:
        """Earlier snapshots of this state to drop, to keep `SNAPSHOTS_PER_STATE`: the least used, never the latest."""
        ancestors = [entry for other, entry in self._entries.items() if key.startswith(_stable_part(other))]
        candidates = sorted(ancestors, key=lambda entry: entry.point.length)[:-1]
        candidates.sort(key=lambda entry: (entry.hits, entry.used), reverse=True)
        return candidates[SNAPSHOTS_PER_STATE - 2 :]

    def _fit(self, entries: Iterable[PrefixEntry], share: float = 1.0) -> tuple[set[PrefixEntry], int]:
        """Take entries in the order given until `share` of the cache is full. Returns them and their bytes."""
        kept: set[PrefixEntry] = set()
        blocks: set[KVBlock] = set()
        total = 0
        for entry in entries:
            cost = entry.prefix.own_nbytes + sum([block.nbytes for block in entry.prefix.blocks if block not in blocks])
            if total + cost <= share * self.capacity and len(kept) < share * self.states * ENTRIES_PER_STATE:
                kept.add(entry)
                blocks.update(entry.prefix.blocks)
                total += cost
        return kept, total


def _stable_part(key: bytes) -> bytes:
    """The tokens that a state still has after it has grown."""
    return key[: -UNSTABLE_TAIL * TOKEN_BYTES] if len(key) >= MIN_GROWING_TOKENS * TOKEN_BYTES else key
