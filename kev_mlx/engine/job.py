"""A request on its way through the engine."""

import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kev_kernels.tree import Prefix, Segment
from kev_mlx.engine.futures import settle
from kev_mlx.protocol.encoder import Prompt

Floats = NDArray[np.float32]
Node = Segment | Prefix | None  # a segment of the pass being planned, a result of an earlier one, or nothing yet
TOKEN_BYTES = 4


class Point(NamedTuple):
    """A place in a state that can be continued."""

    key: bytes = b""  # the tokens up to here; bytes compare and hash at memory speed
    node: Node = None

    @property
    def length(self) -> int:
        return len(self.key) // TOKEN_BYTES


class Progress(NamedTuple):
    state: Point = Point()
    branch: int = 0  # the first unfinished one
    offset: int = 0  # its tokens so far, if it is too long for one pass
    branch_node: Node = None  # where those end


@dataclass
class Outcome:
    logits: list[Floats] = field(default_factory=list)  # one array a branch, at temperature 1
    cached_tokens: int = 0  # state tokens taken from the cache or from another request
    model_seconds: float = 0.0  # of the passes it ran in
    queue_seconds: float = 0.0  # the rest of its time in the engine


class Job:
    def __init__(self, prompt: Prompt) -> None:
        self.prompt = prompt
        self.key = prompt.state.tobytes()
        # Pending until the very end, so that the caller can cancel between any two passes.
        self.future: Future[Outcome] = Future()
        self.progress = Progress()
        self.outcome = Outcome()
        self.readouts: list[Floats] = []  # hidden states of its unfinished branch
        self.alone = False  # a pass that it shared has failed
        self.wide = False  # needs fp32 activations
        self._submitted = time.perf_counter()

    @property
    def finished(self) -> bool:
        return self.progress.branch == len(self.prompt.branches)

    def rows_left(self, start: Point) -> int:
        branches = self.prompt.branches[self.progress.branch :]
        return len(self.prompt.state) - start.length + sum(len(b.tokens) for b in branches) - self.progress.offset

    def end(self, error: BaseException | None = None) -> None:
        self.progress = Progress()  # lets go of its prefixes
        self.outcome.queue_seconds = time.perf_counter() - self._submitted - self.outcome.model_seconds
        settle(self.future, error or self.outcome)
