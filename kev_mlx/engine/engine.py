"""The queue and the step loop."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_mlx.engine.batch import Batch
from kev_mlx.engine.cache import PrefixCache
from kev_mlx.engine.job import Floats, Job, Outcome
from kev_mlx.engine.runner import Runner
from kev_mlx.engine.scheduler import Scheduler
from kev_mlx.engine.thread import on_mlx_thread, require_mlx_thread, schedule
from kev_mlx.errors import BusyError, KevError, ModelError
from kev_mlx.protocol.encoder import Prompt
from kev_mlx.settings import Settings

CLOSED = "The model has been closed. Load it again."


class PassReport(NamedTuple):
    requests: int
    rows: int
    seconds: float


@dataclass
class Stats:
    passes: int = 0
    rows: int = 0
    seconds: float = 0.0
    hits: int = 0  # answered requests that reused some of their state
    misses: int = 0
    cached_tokens: int = 0
    oom_retries: int = 0
    overflow_retries: int = 0


class Engine:
    """Takes prompts from any thread. Engines take turns on the MLX thread, a pass each."""

    def __init__(self, runner: Runner, cache: PrefixCache, settings: Settings) -> None:
        self.runner, self.cache = runner, cache
        self.stats = Stats()
        self.queued_requests = self.queued_tokens = 0
        self.failure: BaseException | None = None  # once set, this engine answers nothing more
        self.closed = False
        self.on_pass: Callable[[PassReport], None] = lambda report: None
        self._scheduler = Scheduler(cache, settings)
        self._lock = threading.Lock()
        self._arrivals: list[Job] = []
        self._load = 0  # the queue's tokens as they count against a limit
        self._stepping = False

    def submit(self, prompts: Sequence[Prompt], queue_limit: int | None = None) -> list[Future[Outcome]]:
        """Queue prompts together, so that they can share a pass. Cancelling a future drops what is left of its work.

        Raises `BusyError` if these would take the queue past `queue_limit` tokens. No call counts for more than half
        of that, so that a huge request neither shuts out all the others nor waits in vain for an empty queue.
        """
        require_mlx_thread()
        jobs, tokens = [Job(prompt) for prompt in prompts], sum(prompt.tokens for prompt in prompts)
        share = 1.0 if queue_limit is None else min(1.0, queue_limit / 2 / max(1, tokens))
        with self._lock:
            if self.closed:
                raise ModelError(CLOSED)
            if self.failure:
                raise ModelError("The model's worker has stopped.") from self.failure
            if queue_limit is not None and (excess := self._load + int(share * tokens) - queue_limit) > 0:
                raise BusyError(excess * self.stats.seconds / max(1, self.stats.rows))
            for job in jobs:
                self._enter(job, load=int(share * job.prompt.tokens))
            if not self._stepping:
                schedule(self._step)
                self._stepping = True
        return [job.future for job in jobs]

    def close(self) -> None:
        """Fail the waiting requests, and return once the weights and the cache are freed."""

        def free() -> None:
            self._end_all(ModelError(CLOSED))
            self.cache.clear()
            del self.runner
            Runner.release_memory()

        with self._lock:
            was_closed, self.closed = self.closed, True
        if not was_closed:
            with suppress(KevError):  # the thread has ended, and the process is about to
                on_mlx_thread(free)

    def _enter(self, job: Job, load: int) -> None:
        tokens = job.prompt.tokens

        def count(sign: int) -> None:
            self.queued_requests += sign
            self.queued_tokens += sign * tokens
            self._load += sign * load

        def leave(_: Future[Outcome]) -> None:
            with self._lock:
                count(-1)

        count(+1)
        job.future.add_done_callback(leave)
        self._arrivals.append(job)

    def _step(self) -> None:
        with self._lock:
            arrivals, self._arrivals = self._arrivals, []
        try:
            for job in arrivals:
                self._scheduler.add(job)
            if batch := self._scheduler.next_batch():
                self._run(batch)
            with self._lock:
                self._stepping = bool(batch or self._arrivals)
                if self._stepping:
                    schedule(self._step)
        except BaseException as error:
            self._stop(error, arrivals)

    def _run(self, batch: Batch) -> None:
        began = time.perf_counter()
        try:
            result = self.runner.run(batch.segments, use_fp32=batch.shares[0].job.wide)
            readouts, prefixes = result.readouts, result.snapshots()
        except (OverflowError, MemoryError) as error:
            self._recover([share.job for share in batch.shares], error)
            return
        batch.commit(prefixes)
        self._read_out(batch, readouts)
        report = PassReport(len(batch.shares), batch.rows, time.perf_counter() - began)
        self.stats.passes += 1
        self.stats.rows += report.rows
        self.stats.seconds += report.seconds
        self.on_pass(report)
        for job in (share.job for share in batch.shares):
            job.outcome.model_seconds += report.seconds
            if job.finished:
                self.stats.hits += job.outcome.cached_tokens > 0
                self.stats.misses += job.outcome.cached_tokens == 0
                self.stats.cached_tokens += job.outcome.cached_tokens
                job.end()

    def _read_out(self, batch: Batch, readouts: Floats) -> None:
        """Give each job the logits of the branches that this pass finished."""
        owners, option_counts, complete, begin = [], [], [], 0
        for share in batch.shares:
            job = share.job
            rows = np.concatenate([*job.readouts, readouts[begin : begin + share.readouts]])
            begin += share.readouts
            counts = [len(b.readouts) - 1 for b in job.prompt.branches[len(job.outcome.logits) : job.progress.branch]]
            used = sum(counts) + len(counts)
            job.readouts = [rows[used:].copy()]
            owners += [job] * len(counts)
            option_counts += counts
            complete.append(rows[:used])
        if owners:
            for job, logits in zip(owners, self.runner.logits(np.concatenate(complete), option_counts), strict=True):
                job.outcome.logits.append(logits)

    def _recover(self, jobs: list[Job], error: OverflowError | MemoryError) -> None:
        """The jobs are still queued, so change what can be changed and let them run again."""
        if isinstance(error, OverflowError):
            # One infinity spoils other requests' rows through a mask, so the pass does not show whose it was.
            if len(jobs) == 1 and (jobs[0].wide or self.runner.dtype == mx.float32):
                jobs[0].end(ModelError("The model's numbers overflowed even in float32. Its weights may be damaged."))
                return
            self.stats.overflow_retries += 1
            for job in jobs:
                job.alone = job.wide = True
            return
        if len(jobs) == 1 and jobs[0].alone and not self.cache:
            jobs[0].end(ModelError("Out of memory. Use a smaller model, fewer bits or a lower KEV_PASS_TOKENS."))
        self.stats.oom_retries += 1
        self.cache.clear()
        self.runner.release_memory()
        for job in jobs:
            job.alone = True

    def _stop(self, error: BaseException, arrivals: list[Job]) -> None:
        """An unforeseen error leaves the GPU and the queue in doubt. Fail every job rather than hang or guess."""
        with self._lock:
            self.failure = error
            self._arrivals += arrivals
        stopped = ModelError(f"The model's worker has stopped: {error}")
        stopped.__cause__ = error
        self._end_all(stopped)

    def _end_all(self, error: KevError) -> None:
        with self._lock:
            jobs = [*self._scheduler.jobs(), *self._arrivals]
        for job in jobs:
            job.end(error)
