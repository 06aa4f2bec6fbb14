"""The queue and the step loop."""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kev_kernels.tree import Floats, Prefix, Segment, Sums
from kev_mlx.engine.answers import AnswerCache, BranchOutput
from kev_mlx.engine.cache import PrefixCache
from kev_mlx.engine.job import Job, Outcome
from kev_mlx.engine.plan import JobPart, PassPlan
from kev_mlx.engine.runner import PassResult, Runner
from kev_mlx.engine.scheduler import Scheduler
from kev_mlx.engine.thread import is_mlx_thread, on_mlx_thread, require_mlx_thread, schedule
from kev_mlx.errors import BusyError, KevError, ModelChangedError, ModelError
from kev_mlx.gpu_memory import release_free_memory, wire_weights
from kev_mlx.models import DiskEmbedding
from kev_mlx.protocol.encoder import Prompt
from kev_mlx.settings import Settings

CLOSED = "The model has been closed. Load it again."
MAX_FAILED_ALLOCATIONS = 3  # then a job fails, even if other requests have refilled the cache since its last try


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
        # Turning the prefix cache off turns this off too, so that nothing is kept between requests.
        self.answers = AnswerCache(settings.remembered_answers if cache.enabled else 0)
        self.stats = Stats()
        self.queued_requests = self.queued_tokens = 0
        self.failure: BaseException | None = None  # once set, this engine answers nothing more
        self.closed = False
        self.on_pass: Callable[[PassReport], None] = lambda report: None
        self._scheduler = Scheduler(cache, self.answers, settings)
        # Reentrant: the garbage collector may close an abandoned stream, which cancels its jobs, while this is held.
        self._lock = threading.RLock()
        self._arrivals: list[Job] = []
        self._weighted_tokens = 0  # queued tokens, with those of huge calls scaled down as `submit` describes
        self._stepping = False

    def submit(self, prompts: Sequence[Prompt], queue_limit: int | None = None) -> list[Future[Outcome]]:
        """Queue prompts together, so that they can share a pass. Cancelling a future drops what is left of its work.

        Raises `BusyError` if the queued tokens plus twice these would exceed `queue_limit`, which keeps room for
        smaller calls. No call counts for more than a quarter of the limit, so that a huge one gets in too.
        """
        require_mlx_thread()
        jobs, tokens = [Job(prompt) for prompt in prompts], sum(prompt.tokens for prompt in prompts)
        weight = 1.0 if queue_limit is None else min(1.0, queue_limit / 4 / max(1, tokens))
        with self._lock:
            self.require_open()
            needed = self._weighted_tokens + 2 * int(weight * tokens)
            if queue_limit is not None and needed > queue_limit:
                raise BusyError((needed - queue_limit) * self.stats.seconds / max(1, self.stats.rows))
            for job in jobs:
                self._enqueue(job, job.prompt.tokens, weighted=int(weight * job.prompt.tokens))
            if not self._stepping:
                schedule(self._step)
                self._stepping = True
        return [job.future for job in jobs]

    def require_open(self) -> None:
        if self.closed:
            raise ModelError(CLOSED)
        if self.failure:
            raise ModelError("The model's worker has stopped.") from self.failure

    def prefetch(self, prompt: Prompt) -> None:
        """Read the prompt's embeddings on the caller's thread, so that no pass waits for the disk."""
        runner = getattr(self, "runner", None)  # a closed engine has none
        if runner and isinstance(embedding := runner.backbone.embed_tokens, DiskEmbedding):
            embedding.prefetch(np.concatenate([prompt.state, *(branch.tokens for branch in prompt.branches)]))

    def forget(self) -> None:
        """Empty the prefix cache and the remembered answers. Call this on the MLX thread."""
        self.cache.clear()
        self.answers.clear()

    def close(self) -> None:
        """Fail the waiting requests, and return once the weights and the cache are freed."""

        def free() -> None:
            self._end_all(ModelError(CLOSED))
            self.forget()
            del self.runner
            release_free_memory()
            wire_weights()  # those of other models

        with self._lock:
            was_closed, self.closed = self.closed, True
        if not was_closed:
            with suppress(KevError):  # the thread is gone, at exit or in a forked child
                if is_mlx_thread():  # from a future's callback or the garbage collector; it cannot wait for itself
                    schedule(free)
                else:
                    on_mlx_thread(free)

    def _enqueue(self, job: Job, tokens: int, weighted: int) -> None:
        self._count_queued(1, tokens, weighted)
        job.future.add_done_callback(lambda _: self._count_queued(-1, -tokens, -weighted))
        self._arrivals.append(job)

    def _count_queued(self, requests: int, tokens: int, weighted: int) -> None:
        with self._lock:
            self.queued_requests += requests
            self.queued_tokens += tokens
            self._weighted_tokens += weighted

    def _step(self) -> None:
        with self._lock:
            arrivals, self._arrivals = self._arrivals, []
        try:
            for job in arrivals:
                self._scheduler.add(job)
            if plan := self._scheduler.next_pass():
                self._run(plan)
            with self._lock:
                self._stepping = bool(plan or self._arrivals)
                if self._stepping:
                    schedule(self._step)
        except BaseException as error:
            self._stop(error, arrivals)

    def _run(self, plan: PassPlan) -> None:
        """Answer the jobs that finish, and only then take the snapshots, which no answer has to wait for."""
        began, jobs = time.perf_counter(), [part.job for part in plan.parts]
        try:
            result = self._forward(plan) if plan.rows else None
            leftovers = self._read_out(plan.parts, result.readouts) if result else {}
        except (OverflowError, MemoryError, ModelChangedError) as error:
            self._recover(jobs, error)
            return
        self._share_answers(plan.parts, _state_means(plan.parts, result.sums if result else {}))
        seconds = time.perf_counter() - began
        if result:
            self.stats.passes += 1
            self.stats.rows += plan.rows
            self.stats.seconds += seconds
            self.on_pass(PassReport(len(jobs), plan.rows, seconds))
        for part in plan.parts:
            part.job.outcome.model_seconds += seconds
            if part.finished:
                self._answer(part)

        unfinished = [part for part in plan.parts if not part.finished]
        try:
            prefixes = result.snapshots() if result else {}
        except (OverflowError, MemoryError) as error:  # the unfinished jobs repeat this pass
            self._recover([part.job for part in unfinished], error)
            return
        # With no read-outs to wait for, a GPU was still at work on the pass itself.
        snapshot_seconds = time.perf_counter() - began - seconds
        for part in unfinished:
            part.job.outcome.model_seconds += snapshot_seconds
            part.job.outcome.cached_tokens += part.reused_tokens
            part.job.readouts, part.job.failed_allocations = leftovers.get(part.job, part.job.readouts), 0
        plan.commit(prefixes)

    def _forward(self, plan: PassPlan) -> PassResult:
        first = plan.parts[0].job
        pooling = first.prompt.pooling
        return self.runner.run(plan.segments, use_fp32=first.use_fp32, depth=pooling.stop, pooled_depths=pooling.depths)

    def _read_out(self, parts: list[JobPart], readouts: Floats) -> dict[Job, list[Floats]]:
        """Give each job the logits of the tasks that it computed. Returns the read-out rows of unfinished tasks."""
        complete, leftovers, begin = [], {}, 0
        for part in parts:
            rows = np.concatenate([*part.job.readouts, readouts[begin : begin + part.readouts]])
            begin += part.readouts
            used = sum(len(task.branch.readouts) for task in part.computed)
            complete.append(rows[:used])
            leftovers[part.job] = [rows[used:].copy()]
        if computed := [(part.job, task) for part in parts for task in part.computed]:
            rows, counts = np.concatenate(complete), [len(task.branch.readouts) - 1 for _, task in computed]
            for (job, task), logits in zip(computed, self.runner.logits(rows, counts), strict=True):
                options, decide, rows = rows[: len(logits)], rows[len(logits)], rows[len(logits) + 1 :]
                hidden = np.stack([options.mean(0), decide]) if job.prompt.wants_hidden else None
                job.outputs[task.key] = BranchOutput(logits.copy(), hidden)  # a view would keep the pass's alive
        return leftovers

    def _share_answers(self, parts: list[JobPart], pooled: dict[bytes, BranchOutput]) -> None:
        """Give each job the answers that it did not compute, and then remember the new ones."""
        new = pooled | {task.key: part.job.outputs[task.key] for part in parts for task in part.computed}
        for part in parts:
            for key in (task.key for task in (*part.reused, part.pooled) if task):
                part.job.outputs[key] = new[key] if key in new else self.answers.recall(key)
        for key, output in new.items():
            self.answers.store(key, output)

    def _answer(self, part: JobPart) -> None:
        outcome = part.job.outcome
        outcome.cached_tokens += part.reused_tokens
        self.stats.hits += outcome.cached_tokens > 0
        self.stats.misses += outcome.cached_tokens == 0
        self.stats.cached_tokens += outcome.cached_tokens
        part.job.end()

    def _recover(self, jobs: list[Job], error: OverflowError | MemoryError | ModelChangedError) -> None:
        """A failed pass leaves its jobs in the queue. Change how they will run next time, or fail them."""
        if isinstance(error, ModelChangedError):
            for job in jobs:
                job.end(error)
        elif isinstance(error, OverflowError):
            self._retry_in_fp32(jobs)
        else:
            self._retry_with_more_memory(jobs)

    def _retry_in_fp32(self, jobs: list[Job]) -> None:
        """Rerun each job alone in fp32. An infinity spreads to other jobs' rows, so the one at fault is unknown."""
        if len(jobs) == 1 and jobs[0].use_fp32:
            jobs[0].end(ModelError("The model's numbers overflowed even in float32. Its weights may be damaged."))
            return
        self.stats.overflow_retries += bool(jobs)
        for job in jobs:
            job.run_alone = job.use_fp32 = True

    def _retry_with_more_memory(self, jobs: list[Job]) -> None:
        for job in jobs:
            job.failed_allocations += 1
            if job.run_alone and (not self.cache or job.failed_allocations >= MAX_FAILED_ALLOCATIONS):
                job.end(ModelError("Out of memory. Use a smaller model, fewer bits or a lower KEV_PASS_TOKENS."))
            job.run_alone = True
        self.stats.oom_retries += 1
        self.cache.clear()
        release_free_memory()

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


def _state_means(parts: list[JobPart], new_sums: Mapping[Segment | Prefix, Sums]) -> dict[bytes, BranchOutput]:
    """The outputs of the pooling tasks, by key. A state that is cached whole has its sums already."""
    pooled = {}
    for part in parts:
        if part.pooled and (node := part.progress.state.node):
            prompt, sums = part.job.prompt, node.sums if isinstance(node, Prefix) else new_sums[node]
            means = np.stack([sums[depth] for depth in prompt.pooling.depths])
            means /= max(1, len(prompt.state) - 1)  # the sums leave out the first token
            pooled[part.pooled.key] = BranchOutput(np.empty(0, np.float32), means)
    return pooled
