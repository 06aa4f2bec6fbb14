"""The engines that are timed. Each turns prepared requests into logits, and can forget what it has cached."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Any

import mlx.core as mx

from kev_bench.child import Child
from kev_bench.model import BenchModel
from kev_bench.on_mlx_lm import OnMlxLm
from kev_convert import geometry_config
from kev_kernels.choice import choose_route
from kev_kernels.device import on_gpu
from kev_kernels.route import Route
from kev_kernels.tree import Floats
from kev_mlx.engine import Outcome, on_mlx_thread
from kev_mlx.kev import Kev
from kev_mlx.loading import start_engine
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.result import PreparedRequest
from kev_mlx.settings import Settings

OURS, MLX_LM, PYTORCH, LLAMA_CPP = "kev-mlx", "mlx-lm", "pytorch", "llama.cpp"


class KevMlx:
    """Our engine, as `kev_mlx.load` starts it."""

    name = OURS

    def __init__(self, model: BenchModel, route: Route | None = None) -> None:
        self.model, self.dtype, self.weight_bytes = model, model.manifest.dtype, model.weight_bytes
        settings, dtype = Settings.from_environment(), getattr(mx, self.dtype)
        chosen = route or choose_route(model.geometry.kernel_shapes(), dtype)
        engine = on_mlx_thread(lambda: start_engine(model.backbone(), model.head, dtype, chosen, settings))
        self.kev = Kev(model.manifest, settings, Encoder(model.tokenizer), engine)
        self.pass_rows: list[int] = []  # of the latest run

    def run(self, prepared: Sequence[PreparedRequest]) -> list[Outcome]:
        self.pass_rows = pass_rows = []
        self.kev.engine.on_pass = lambda report: pass_rows.append(report.rows)
        return [result.outcome for result in self.kev.run(prepared)]

    def forget(self) -> None:
        on_mlx_thread(self.kev.engine.forget)


@dataclass
class Baseline:
    """Upstream's method, one request after another."""

    name: str
    dtype: str
    head: dict[str, Floats]
    call: Callable[..., Any]  # a method of its `TwoPass`, by name
    weight_bytes: int | None = None  # None if MLX cannot see its memory

    def run(self, prepared: Sequence[PreparedRequest]) -> list[Outcome]:
        outcomes = []
        for prompt in (request.prompt for request in prepared):
            reading = self.call("read", prompt.state, [(each.tokens, each.readouts) for each in prompt.branches])
            outcomes.append(Outcome([self._logits(rows) for rows in reading.readouts], reading.cached_tokens))
        return outcomes

    def forget(self) -> None:
        self.call("forget")

    def _logits(self, rows: Floats) -> Floats:
        query = self.head["q.weight"] @ rows[-1] + self.head["q.bias"]
        keys = rows[:-1] @ self.head["k.weight"].T + self.head["k.bias"]
        logits: Floats = keys @ query / len(query) ** 0.5
        return logits


Contender = KevMlx | Baseline


def mlx_lm_baseline(model: BenchModel, dtype: str) -> Baseline:
    method = on_mlx_thread(lambda: OnMlxLm(model, dtype))

    def call(name: str, *arguments: Any) -> Any:
        return on_mlx_thread(lambda: attrgetter(name)(method)(*arguments))

    return Baseline(MLX_LM, dtype, model.head, call, method.weight_bytes)


def pytorch_baseline(model: BenchModel, dtype: str, child: Child) -> Baseline:
    def call(name: str, *arguments: Any) -> Any:
        return child.call(f"kev_bench.on_torch:METHOD.{name}", *arguments)

    call("build", geometry_config(model.geometry), dtype, "mps" if on_gpu() else "cpu")
    for name, values in model.numpy_weights():
        call("set_weight", name, values)
    return Baseline(PYTORCH, dtype, model.head, call)


def baseline_dtype(ours: str) -> str:
    """Upstream's type, unless ours is wider. On a CPU only float32 is multiplied quickly."""
    return "bfloat16" if on_gpu() and ours != "float32" else "float32"
