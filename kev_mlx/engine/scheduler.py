"""Chooses the jobs of each pass. Plain Python, no tensors.

Jobs that fit one pass and jobs that need several take turns, so a short one waits for at most one chunk of a long
one, and no stream of short ones can starve it. A pass takes what is waiting and never waits to be filled.
"""

from collections import deque

from kev_mlx.engine.batch import Batch
from kev_mlx.engine.cache import PrefixCache
from kev_mlx.engine.job import Job
from kev_mlx.settings import Settings

LONG_WINDOW = 64  # long jobs considered for a pass, so that planning costs the same however many wait


class Scheduler:
    def __init__(self, cache: PrefixCache, settings: Settings) -> None:
        self._cache, self._settings = cache, settings
        self._short: deque[Job] = deque()
        self._long: deque[Job] = deque()
        self._short_turn = True
        self._oldest_turn = True

    def add(self, job: Job) -> None:
        (self._short if self._fits_one_pass(job) else self._long).append(job)

    def jobs(self) -> list[Job]:
        return [*self._short, *self._long]

    def next_batch(self) -> Batch | None:
        """Jobs stay queued until their future is done, whether answered, failed or cancelled."""
        while (short := _first_waiting(self._short, 1)) and not self._fits_one_pass(short[0]):
            self._long.append(self._short.popleft())  # its prefix was evicted while it waited
        long = _first_waiting(self._long, LONG_WINDOW)
        if short and (self._short_turn or not long):
            self._short_turn = False
            return self._short_batch()
        self._short_turn = True
        return self._long_batch(long) if long else None

    def _fits_one_pass(self, job: Job) -> bool:
        batch = Batch(self._cache, self._settings)
        return job.prompt.tokens <= batch.room or job.rows_left(batch.best_start(job)) <= batch.room

    def _short_batch(self) -> Batch:
        batch = Batch(self._cache, self._settings)
        for job in self._short:
            if job.future.done() and batch.shares:
                continue
            start = batch.best_start(job)
            if batch.shares and (job.alone or job.rows_left(start) > batch.room):
                break
            batch.add(job, start)
            if job.alone:
                break
        return batch

    def _long_batch(self, jobs: list[Job]) -> Batch:
        """In turn for the oldest, which so never starves, and the smallest, which so never waits out a huge one."""
        first = jobs[0] if self._oldest_turn else min(jobs, key=lambda job: job.prompt.tokens)
        self._oldest_turn = not self._oldest_turn
        others = [] if first.alone else [job for job in jobs if job is not first and not job.alone]
        batch = Batch(self._cache, self._settings, points=[job.progress.state for job in others])
        batch.add(first, batch.best_start(first))
        for job in others:
            # One about the same state follows along, so that it is computed once even if the cache cannot hold it.
            if job.key == first.key != job.progress.state.key:
                batch.add(job, batch.best_start(job))
            elif batch.room and job.rows_left(start := batch.best_start(job)) <= batch.room:
                batch.add(job, start)
        return batch


def _first_waiting(queue: deque[Job], count: int) -> list[Job]:
    """The first jobs that are not done. Those that are, among them, leave the queue."""
    waiting: list[Job] = []
    while queue and len(waiting) < count:
        if not (job := queue.popleft()).future.done():
            waiting.append(job)
    queue.extendleft(reversed(waiting))
    return waiting
