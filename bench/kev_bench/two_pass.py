"""Upstream Kev's method, for any framework: read the state, then copy its cache for each padded question.

PyTorch's process imports this too, so it must not import kev_mlx.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kev_kernels.tree import Floats

Tokens = NDArray[np.int32]
QuestionTokens = tuple[Tokens, list[int]]  # its tokens, and the offsets of those that the head reads

STATE_CHUNK = 1024
PASS_TOKENS = 16_384
CACHED_STATES = 4


class Readouts(NamedTuple):
    readouts: list[Floats]  # [options + 1, H] for each question
    cached_tokens: int


class TwoPass(ABC):
    def __init__(self) -> None:
        self._states: dict[bytes, Any] = {}  # least recently used first

    @abstractmethod
    def read_state(self, chunks: list[Tokens]) -> Any:
        """The cache after these tokens."""

    @abstractmethod
    def read_questions(self, cache: Any, tokens: Tokens, rows: list[int], offsets: list[int]) -> Floats:
        """The final hidden states at `tokens[rows, offsets]`, each row continuing a copy of the cache."""

    def read(self, state: Tokens, questions: Sequence[QuestionTokens]) -> Readouts:
        key = state.tobytes()
        hit = key in self._states
        chunks = [state[start : start + STATE_CHUNK] for start in range(0, len(state), STATE_CHUNK)]
        self._states[key] = cache = self._states.pop(key) if hit else self.read_state(chunks)
        if len(self._states) > CACHED_STATES:
            del self._states[next(iter(self._states))]

        at_once = max(1, PASS_TOKENS // (len(state) + max(len(tokens) for tokens, _ in questions)))
        readouts = []
        for start in range(0, len(questions), at_once):
            group = questions[start : start + at_once]
            width = max(len(tokens) for tokens, _ in group)
            padded = np.stack([np.pad(tokens, (0, width - len(tokens))) for tokens, _ in group])
            rows = [row for row, (_, offsets) in enumerate(group) for _ in offsets]
            hidden = self.read_questions(cache, padded, rows, [offset for _, offsets in group for offset in offsets])
            readouts += np.split(hidden, np.flatnonzero(np.diff(rows)) + 1)
        return Readouts(readouts, len(state) * hit)

    def forget(self) -> None:
        self._states.clear()
