"""Plans one pass: lays the next rows of each job into a tree, and decides where to take snapshots. No tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kev_kernels.tree import Prefix, Segment
from kev_mlx.engine.cache import GROWING_STATE, UNSETTLED_TOKENS, PrefixCache
from kev_mlx.engine.job import TOKEN_BYTES, Job, Node, Point, Progress
from kev_mlx.settings import Settings

MOST_SNAPSHOTS = 8  # in one pass, for the cache's sake alone
WORTH_SHARING = 32  # tokens in common with another state that earn a snapshot


class Snapshot(NamedTuple):
    """A place in this pass that the cache should hold."""

    point: Point
    state_length: int
    shared: bool


@dataclass
class Share:
    """One job's part of a pass."""

    job: Job
    start: Point
    progress: Progress  # once the pass has succeeded
    readouts: int = 0


@dataclass
class Batch:
    cache: PrefixCache
    settings: Settings
    rows: int = 0
    segments: list[Segment] = field(default_factory=list)
    shares: list[Share] = field(default_factory=list)
    points: list[Point] = field(default_factory=list)  # to continue from, besides the cache's
    _snapshots: list[Snapshot] = field(default_factory=list)

    @property
    def room(self) -> int:
        return self.settings.pass_tokens - self.rows

    def best_start(self, job: Job) -> Point:
        """The furthest place in the job's state that is already computed, or will be in this pass."""
        if job.progress.state.key == job.key:
            return job.progress.state
        usable = (point for point in self._known() if job.key.startswith(point.key))
        return max([job.progress.state, *usable], key=lambda point: len(point.key))

    def add(self, job: Job, start: Point) -> None:
        """Take as much of the job as there is room for."""
        share = Share(job, start, job.progress._replace(state=self._add_state(job, start)))
        if share.progress.state.key == job.key:
            self._add_branches(share)
        if share.progress.branch < len(job.prompt.branches):
            for node in (share.progress.state.node, share.progress.branch_node):
                if isinstance(node, Segment):
                    node.keep = True
        self.shares.append(share)

    def commit(self, prefixes: Mapping[Segment, Prefix]) -> None:
        """Move the jobs and the cache on. Nothing changes before this, so a failed pass leaves no trace."""

        def result(node: Node) -> Prefix | None:
            return prefixes.get(node) if isinstance(node, Segment) else node

        for share in self.shares:
            job, (state, branch, offset, branch_node) = share.job, share.progress
            if reused := share.start.length - job.progress.state.length:
                job.outcome.cached_tokens += reused
                self.cache.record_hit(share.start)
            job.progress = Progress(Point(state.key, result(state.node)), branch, offset, result(branch_node))
        for point, state_length, shared in self._snapshots:
            if prefix := result(point.node):
                self.cache.store(point.key, prefix, state_length, shared)

    def _add_state(self, job: Job, point: Point) -> Point:
        state, settings = job.prompt.state, self.settings
        if point.key == job.key:
            return point
        cacheable = self.cache.enabled and settings.cache_min_tokens <= len(state) <= settings.cache_max_tokens
        shared = self._shared_length(job, point) if cacheable else 0
        settled = len(state) - UNSETTLED_TOKENS if cacheable and len(state) >= GROWING_STATE else 0
        for cut in sorted({shared, settled, len(state)}):
            stop = min(cut, point.length + self.room)
            if stop > point.length:
                segment = self._append(Segment(state[point.length : stop], point.node))
                point = Point(job.key[: stop * TOKEN_BYTES], segment)
                self.points.append(point)
                if cacheable and len(self._snapshots) < MOST_SNAPSHOTS:
                    segment.keep = True
                    self._snapshots.append(Snapshot(point, len(state), stop == shared))
        return point

    def _add_branches(self, share: Share) -> None:
        state, index, offset, node = share.progress
        branches = share.job.prompt.branches
        while index < len(branches) and self.room:
            tokens, readouts = branches[index]
            if self.room < len(tokens) <= self.settings.pass_tokens:
                break  # it fits whole in the next pass, which saves a snapshot
            stop = min(len(tokens), offset + self.room)
            wanted = [row - offset for row in readouts if offset <= row < stop]
            segment = self._append(Segment(tokens[offset:stop], node or state.node, wanted))
            share.readouts += len(wanted)
            index, offset, node = (index + 1, 0, None) if stop == len(tokens) else (index, stop, segment)
        share.progress = Progress(state, index, offset, node)

    def _append(self, segment: Segment) -> Segment:
        self.segments.append(segment)
        self.rows += len(segment.tokens)
        return segment

    def _shared_length(self, job: Job, start: Point) -> int:
        """Where the state parts from the known one that it follows longest, if that is well past all it reuses."""
        reused = job.outcome.cached_tokens + start.length - job.progress.state.length
        lead = job.key[: max(start.length + 1, reused + WORTH_SHARING) * TOKEN_BYTES]
        longest = 0
        for point in self._known():
            if point.key.startswith(lead):
                other = np.frombuffer(point.key, np.int32)[: len(job.prompt.state)]
                differs = other != job.prompt.state[: len(other)]
                longest = max(longest, int(differs.argmax()) if differs.any() else len(other))
        return longest

    def _known(self) -> Iterable[Point]:
        return (*self.cache.points(), *self.points)
