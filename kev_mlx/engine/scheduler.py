"""Chooses the jobs of each pass. Plain Python, no tensors.

Jobs that fit one pass and jobs that need several take turns, so a short one waits for at most one chunk of a long
one, and no stream of short ones can starve it. A pass takes what is waiting and never waits to be filled.
"""

from collections import deque
from functools import partial

from kev_mlx.engine.answers import AnswerCache
from kev_mlx.engine.cache import PrefixCache
from kev_mlx.engine.job import Job
from kev_mlx.engine.plan import PassPlan
from kev_mlx.settings import Settings

LONG_WINDOW = 64  # long jobs considered for a pass, so that planning costs the same however many wait


class Scheduler:
    def __init__(self, cache: PrefixCache, answers: AnswerCache, settings: Settings) -> None:
        self._new_plan = partial(PassPlan, cache, answers, settings)
        self._short: deque[Job] = deque()
        self._long: deque[Job] = deque()
        self._short_turn = True
        self._oldest_turn = True

    def add(self, job: Job) -> None:
        (self._short if self._new_plan().fits(job) else self._long).append(job)

    def jobs(self) -> list[Job]:
        return [*self._short, *self._long]

    def next_pass(self) -> PassPlan | None:
        """Plan the next pass, if any job waits. A job stays queued until it is answered, failed or cancelled."""
        while (short := _first_waiting(self._short, 1)) and not self._new_plan().fits(short[0]):
            self._long.append(self._short.popleft())  # its prefix was evicted while it waited
        long = _first_waiting(self._long, LONG_WINDOW)
        if short and (self._short_turn or not long):
            self._short_turn = False
            return self._short_pass()
        self._short_turn = True
        return self._long_pass(long) if long else None

    def _short_pass(self) -> PassPlan:
        plan = self._new_plan()
        for job in self._short:
            if (job.future.done() and plan.parts) or not plan.can_share(job):
                continue
            if plan.parts and (job.run_alone or not plan.fits(job)):
                break
            plan.add(job)
            if job.run_alone:
                break
        return plan

    def _long_pass(self, jobs: list[Job]) -> PassPlan:
        """Alternate between the oldest job and the smallest, so that neither starves."""
        first = jobs[0] if self._oldest_turn else min(jobs, key=lambda job: job.prompt.tokens)
        self._oldest_turn = not self._oldest_turn
        alike = [job for job in jobs if job is not first and job.prompt.pooling == first.prompt.pooling]
        others = [] if first.run_alone else [job for job in alike if not job.run_alone]
        plan = self._new_plan(points=[job.progress.state for job in others])
        plan.add(first)
        for job in others:
            # A job about the same state follows along, so that it is computed once even if the cache cannot hold it.
            if job.key == first.key != job.progress.state.key or plan.fits(job):
                plan.add(job)
        return plan


def _first_waiting(queue: deque[Job], count: int) -> list[Job]:
    """The first `count` jobs that are not done. Done jobs met on the way leave the queue."""
    waiting: list[Job] = []
    while queue and len(waiting) < count:
        if not (job := queue.popleft()).future.done():
            waiting.append(job)
    queue.extendleft(reversed(waiting))
    return waiting
