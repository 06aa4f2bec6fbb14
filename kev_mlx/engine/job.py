"""A request on its way through the engine."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from kev_kernels.tree import Floats, Prefix, Segment
from kev_mlx.engine.answers import BranchOutput
from kev_mlx.engine.futures import settle
from kev_mlx.engine.questions import branch_keys, plan_tasks, pooling_task
from kev_mlx.protocol.encoder import Prompt

Node = Segment | Prefix | None  # a segment of the pass being planned, a result of an earlier one, or nothing yet
TOKEN_BYTES = 4


class ResumePoint(NamedTuple):
    """A place in a state, or in a question after it, that can be continued."""

    key: bytes = b""  # the tokens up to here; bytes compare and hash at memory speed
    node: Node = None

    @property
    def length(self) -> int:
        return len(self.key) // TOKEN_BYTES


class Progress(NamedTuple):
    """How far a job has come: first through its state, then through its tasks in order."""

    state: ResumePoint = ResumePoint()
    task: int = 0  # the first unfinished one
    forks: tuple[ResumePoint, ...] = ()  # shared beginnings that later tasks may continue, shortest first
    partial: ResumePoint | None = None  # how far that task has come, if it is too long for one pass


@dataclass
class Outcome:
    logits: list[Floats] = field(default_factory=list)  # one array a branch, at temperature 1
    cached_tokens: int = 0  # state tokens that were not computed for this request
    model_seconds: float = 0.0  # of the passes it ran in
    queue_seconds: float = 0.0  # the rest of its time in the engine
    hidden: list[Floats] = field(default_factory=list)  # each branch's `BranchOutput.hidden`, if the prompt asks
    state_means: Floats | None = None  # [depths, H], if the prompt asks


class Job:
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.key = prompt.state.tobytes()  # its state's key in the prefix cache
        self._branch_keys, self.tasks = [], []
        if not prompt.pooling.state_only:
            self._branch_keys = branch_keys(prompt)
            self.tasks = plan_tasks(dict(zip(self._branch_keys, prompt.branches, strict=True)))
        if prompt.pooling.depths:
            self.tasks.append(pooling_task(prompt))
        self._rows_before = [0, *accumulate(task.new_rows for task in self.tasks)]
        # Never marked as running, so that the caller can cancel between any two passes.
        self.future: Future[Outcome] = Future()
        self.progress = Progress()
        self.outcome = Outcome()
        self.outputs: dict[bytes, BranchOutput] = {}  # of its finished tasks
        self.readouts: list[Floats] = []  # hidden states of its unfinished task
        self.run_alone = False  # set after a failed pass, to find out which job was at fault
        self.use_fp32 = False
        self.failed_allocations = 0  # in a row
        self._submitted = time.perf_counter()

    def rows_left(self, start: ResumePoint) -> int:
        """An estimate of the rows still to compute, if its state continues from `start`."""
        questions = self._rows_before[-1] - self._rows_before[self.progress.task]
        return len(self.prompt.state) - start.length + questions

    def end(self, error: BaseException | None = None) -> None:
        self.progress = Progress()  # frees its prefixes
        if error is None:
            outputs = [self.outputs[key] for key in self._branch_keys]
            self.outcome.logits = [output.logits for output in outputs]
            self.outcome.hidden = [output.hidden for output in outputs if output.hidden is not None]
            if self.prompt.pooling.depths:
                self.outcome.state_means = self.outputs[self.tasks[-1].key].hidden
        self.outcome.queue_seconds = time.perf_counter() - self._submitted - self.outcome.model_seconds
        settle(self.future, error or self.outcome)
