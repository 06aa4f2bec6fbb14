"""The engines that are timed. All get their tokens from our encoder and build our response, and differ in between."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import mlx.core as mx
import numpy as np

from kev_bench.child import Child
from kev_bench.on_mlx_lm import OnMlxLm
from kev_bench.subject import Subject
from kev_bench.two_pass import Floats, Question, Reading, Tokens
from kev_convert import geometry_config
from kev_convert.geometry import EMBEDDING
from kev_kernels.device import on_gpu
from kev_mlx.engine import Outcome, on_mlx_thread
from kev_mlx.kev import Kev
from kev_mlx.result import PreparedRequest

OURS, MLX_LM, PYTORCH = "kev-mlx", "mlx-lm", "pytorch"


class Contender(ABC):
    name: str
    dtype: str
    weight_bytes: int | None = None  # None if MLX cannot see its memory

    @abstractmethod
    def run(self, prepared: Sequence[PreparedRequest]) -> list[Outcome]: ...

    @abstractmethod
    def forget(self) -> None:
        """Empty its cache of states."""


class Ours(Contender):
    name = OURS

    def __init__(self, subject: Subject, kev: Kev) -> None:
        self.kev, self.dtype = kev, subject.manifest.dtype
        self.backbone, self.weight_bytes = kev.engine.runner.backbone, subject.weight_bytes
        self.pass_rows: list[int] = []  # of the latest run

    def run(self, prepared: Sequence[PreparedRequest]) -> list[Outcome]:
        self.pass_rows = pass_rows = []
        self.kev.engine.on_pass = lambda report: pass_rows.append(report.rows)
        return [result.outcome for result in self.kev.run(prepared)]

    def forget(self) -> None:
        on_mlx_thread(self.kev.engine.forget)


@dataclass
class Baseline(Contender):
    """Upstream's method, one request after another."""

    head: dict[str, Floats]
    dtype: str

    @abstractmethod
    def read(self, state: Tokens, questions: list[Question]) -> Reading: ...

    def run(self, prepared: Sequence[PreparedRequest]) -> list[Outcome]:
        outcomes = []
        for prompt in (request.prompt for request in prepared):
            reading = self.read(prompt.state, [(tokens, readouts) for tokens, readouts in prompt.branches])
            outcomes.append(Outcome([self._logits(rows) for rows in reading.readouts], reading.cached_tokens))
        return outcomes

    def _logits(self, rows: Floats) -> Floats:
        query = self.head["q.weight"] @ rows[-1] + self.head["q.bias"]
        keys = rows[:-1] @ self.head["k.weight"].T + self.head["k.bias"]
        logits: Floats = keys @ query / len(query) ** 0.5
        return logits


class MlxLm(Baseline):
    name = MLX_LM

    def __init__(self, subject: Subject, dtype: str) -> None:
        super().__init__(subject.head, dtype)
        self.method = on_mlx_thread(lambda: OnMlxLm(subject, dtype))
        self.backbone, self.weight_bytes = self.method.backbone, self.method.weight_bytes

    def read(self, state: Tokens, questions: list[Question]) -> Reading:
        return on_mlx_thread(lambda: self.method.read(state, questions))

    def forget(self) -> None:
        on_mlx_thread(self.method.forget)


class PyTorch(Baseline):
    name = PYTORCH

    def __init__(self, subject: Subject, dtype: str, child: Child) -> None:
        super().__init__(subject.head, dtype)
        self._child = child
        self.device: str = self._call("build", geometry_config(subject.geometry), dtype, "mps" if on_gpu() else "cpu")
        self._call("set_weight", EMBEDDING, np.array(subject.embedding, np.float32))
        for name, array in subject.weights.items():
            self._call("set_weight", name, _in_numpy(array))

    def read(self, state: Tokens, questions: list[Question]) -> Reading:
        reading: Reading = self._call("read", state, questions)
        return reading

    def forget(self) -> None:
        self._call("forget")

    def _call(self, method: str, *arguments: Any) -> Any:
        return self._child.call(f"kev_bench.on_torch:METHOD.{method}", *arguments)


def baseline_dtype(ours: str) -> str:
    """Upstream's type, unless ours is wider. On a CPU only float32 is multiplied quickly."""
    return "bfloat16" if on_gpu() and ours != "float32" else "float32"


def _in_numpy(array: mx.array) -> Floats:
    return on_mlx_thread(lambda: np.array(array.astype(mx.float32)))
