"""Plans one pass: lays the next rows of each job into a tree, and decides where to take snapshots. No tensors."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from kev_kernels.tree import Prefix, Segment
from kev_mlx.engine.answers import AnswerCache
from kev_mlx.engine.cache import MIN_GROWING_TOKENS, UNSTABLE_TAIL, PrefixCache
from kev_mlx.engine.job import TOKEN_BYTES, Job, Progress, ResumePoint
from kev_mlx.engine.questions import Task, common_length
from kev_mlx.settings import Settings

MAX_SNAPSHOTS = 8  # taken for the cache in one pass; unfinished jobs may need more
MIN_SHARED_TOKENS = 32  # a start that two states share gets a snapshot from this length
# A shared start is rounded down to this, or a caller could guess another's text token by token from the work done.
SHARED_BLOCK = 16


class Snapshot(NamedTuple):
    """A place in this pass that the cache should hold."""

    point: ResumePoint
    state_length: int
    shared: bool  # two states have it in common


@dataclass
class JobPart:
    """One job's part of a pass."""

    job: Job
    hit: ResumePoint | None  # the prefix, cached or of this pass, that it reuses from another request
    progress: Progress  # once the pass has succeeded
    readouts: int = 0
    computed: list[Task] = field(default_factory=list)  # the tasks that it finishes in this pass
    pooled: Task | None = None  # its task of pooling the state, if that is done in this pass
    reused: list[Task] = field(default_factory=list)  # those that are remembered, or that another part finishes

    @property
    def finished(self) -> bool:
        return self.progress.task == len(self.job.tasks)

    @property
    def reused_tokens(self) -> int:
        """State tokens that it skips: those of its hit, and the rest of the state if all its answers are known."""
        unneeded = self.finished * (len(self.job.prompt.state) - self.progress.state.length)
        return unneeded + (self.hit.length - self.job.progress.state.length if self.hit else 0)


@dataclass
class PassPlan:
    cache: PrefixCache
    answers: AnswerCache
    settings: Settings
    rows: int = 0
    segments: list[Segment] = field(default_factory=list)
    parts: list[JobPart] = field(default_factory=list)
    points: list[ResumePoint] = field(default_factory=list)  # where jobs may resume, besides the cache's points
    _snapshots: list[Snapshot] = field(default_factory=list)
    _computed: set[bytes] = field(default_factory=set)

    @property
    def room(self) -> int:
        return self.settings.pass_tokens - self.rows

    def can_share(self, job: Job) -> bool:
        """Whether the job runs and pools the same layers as the jobs already in the pass."""
        return not self.parts or job.prompt.pooling == self.parts[0].job.prompt.pooling

    def fits(self, job: Job) -> bool:
        """Whether the job can finish in the room that is left."""
        return (
            job.rows_left(job.progress.state) <= self.room
            or self._all_answered(job)
            or job.rows_left(self._best_start(job)) <= self.room
        )

    def add(self, job: Job) -> None:
        """Take as much of the job as there is room for."""
        answered = self._all_answered(job)
        start = job.progress.state if answered else self._best_start(job)
        hit = start if start.length > job.progress.state.length else None
        part = JobPart(job, hit, job.progress._replace(state=start if answered else self._add_state(job, start)))
        if answered or part.progress.state.key == job.key:
            self._add_tasks(part)
        if not part.finished:
            state, _, forks, partial = part.progress
            for point in (state, *forks, partial):
                if point and isinstance(point.node, Segment):
                    point.node.keep = True
        self.parts.append(part)

    def commit(self, prefixes: Mapping[Segment, Prefix]) -> None:
        """Move the unfinished jobs and the cache on to the pass's snapshots."""

        def resolved(point: ResumePoint) -> ResumePoint:
            return ResumePoint(point.key, prefixes[point.node]) if isinstance(point.node, Segment) else point

        for part in self.parts:
            if part.hit:
                self.cache.record_hit(part.hit)
            if not part.finished:
                state, task, forks, partial = part.progress
                part.job.progress = Progress(
                    resolved(state), task, tuple(map(resolved, forks)), partial and resolved(partial)
                )
        for point, state_length, shared in self._snapshots:
            if isinstance(prefix := resolved(point).node, Prefix):
                self.cache.store(point.key, prefix, state_length, shared)

    def _best_start(self, job: Job) -> ResumePoint:
        """The furthest place in the job's state that is already computed, or will be in this pass."""
        if job.progress.state.key == job.key:
            return job.progress.state
        usable = (point for point in self._known_points(job) if job.key.startswith(point.key))
        return max([job.progress.state, *usable], key=lambda point: len(point.key))

    def _answered(self, task: Task) -> bool:
        return task.key in self.answers or task.key in self._computed

    def _all_answered(self, job: Job) -> bool:
        tasks, progress = job.tasks, job.progress
        return not progress.partial and all(self._answered(tasks[index]) for index in range(progress.task, len(tasks)))

    def _add_state(self, job: Job, point: ResumePoint) -> ResumePoint:
        """Add the state's next rows, cut into segments wherever a snapshot is wanted. Returns where they end."""
        state, settings = job.prompt.state, self.settings
        if point.key == job.key:
            return point
        cacheable = self.cache.enabled and settings.cache_min_tokens <= len(state) <= settings.cache_max_tokens
        shared = self._shared_length(job, point) if cacheable else 0
        stable = len(state) - UNSTABLE_TAIL if cacheable and len(state) >= MIN_GROWING_TOKENS else 0
        for cut in sorted({shared, stable, len(state)}):
            stop = min(cut, point.length + self.room)
            if stop > point.length:
                segment = self._append(Segment(state[point.length : stop], point.node))
                point = ResumePoint(job.key[: stop * TOKEN_BYTES], segment)
                self.points.append(point)
                if cacheable and len(self._snapshots) < MAX_SNAPSHOTS:
                    segment.keep = True
                    self._snapshots.append(Snapshot(point, len(state), stop == shared))
        return point

    def _add_tasks(self, part: JobPart) -> None:
        tasks = part.job.tasks
        while not part.finished:
            task = tasks[part.progress.task]
            if not part.progress.partial and self._answered(task):
                part.reused.append(task)
            elif not len(task.branch.tokens):
                part.pooled = task
                self._computed.add(task.key)
            elif self._add_branch(part, task):
                part.computed.append(task)
                self._computed.add(task.key)
            else:
                return
            part.progress = part.progress._replace(task=part.progress.task + 1, partial=None)

    def _add_branch(self, part: JobPart, task: Task) -> bool:
        """Continue from the longest beginning that is computed. Returns whether the branch ends in this pass."""
        (state, index, forks, partial), (tokens, readouts) = part.progress, task.branch
        key = tokens.tobytes()
        forks = tuple(fork for fork in forks if fork.length in task.forks and key.startswith(fork.key))
        point = partial or (forks[-1] if forks else ResumePoint(b"", state.node))
        if not self.room or self.room < len(tokens) - point.length <= self.settings.pass_tokens:
            return False  # it fits whole in the next pass, which saves a snapshot
        for cut in (*task.forks, len(tokens)):
            start, stop = point.length, min(cut, point.length + self.room)
            if stop > start:
                wanted = [row - start for row in readouts if start <= row < stop]
                segment = self._append(Segment(tokens[start:stop], point.node, wanted))
                point = ResumePoint(key[: stop * TOKEN_BYTES], segment)
                part.readouts += len(wanted)
                if stop in task.forks:
                    forks += (point,)
        part.progress = Progress(state, index, forks, point)
        return point.length == len(tokens)

    def _append(self, segment: Segment) -> Segment:
        self.segments.append(segment)
        self.rows += len(segment.tokens)
        return segment

    def _shared_length(self, job: Job, start: ResumePoint) -> int:
        """The length of the prefix that the state shares with a known one, or 0 if a snapshot there saves little."""
        reused = job.outcome.cached_tokens + start.length - job.progress.state.length
        shortest = max(start.length + 1, reused + MIN_SHARED_TOKENS)
        lead = job.key[: shortest * TOKEN_BYTES]
        alike = (np.frombuffer(point.key, np.int32) for point in self._known_points(job) if point.key.startswith(lead))
        longest = max((common_length(other, job.prompt.state) for other in alike), default=0)
        shared = longest - longest % SHARED_BLOCK
        return shared if shared >= shortest else 0

    def _known_points(self, job: Job) -> Iterable[ResumePoint]:
        return (*self.cache.points(job.prompt.pooling), *self.points)
