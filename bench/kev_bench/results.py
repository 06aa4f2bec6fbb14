"""What a run finds. `--json` writes exactly this. Times are in milliseconds and memory in bytes."""

from statistics import geometric_mean, median
from typing import Self

from pydantic import BaseModel

from kev_bench.workloads import CORE_WORKLOADS
from kev_kernels.verdicts import Verdict


class Times(BaseModel):
    first_ms: float  # not among the others: it builds kernels and grows the buffer pool
    runs_ms: list[float]
    median_ms: float

    @classmethod
    def of(cls, seconds: list[float]) -> Self:
        first, *runs = (1000 * run for run in seconds)
        return cls(first_ms=first, runs_ms=runs, median_ms=median(runs))


class EngineResult(BaseModel):
    times: Times
    working_bytes: int | None = None  # the most that one call added to MLX's memory
    peak_bytes: int | None = None  # that and the engine's weights
    working_bytes_without_loop: int | None = None
    # Of a baseline, against ours:
    difference: float | None = None  # the largest in any probability
    tolerance: float | None = None
    ratio: float | None = None  # of the medians; None unless the engines agree

    @property
    def disagrees(self) -> bool:
        return self.tolerance is not None and self.ratio is None


class WorkloadResult(BaseModel):
    tokens: int  # the median of the timed calls
    rows: int  # that we computed, likewise
    engines: dict[str, EngineResult]  # ours first
    llama_cpp: Times | None  # to read as many tokens as one sequence
    floor: Times | None  # None if we computed no rows
    floor_ratio: float | None  # our median over the floor's


class Counts(BaseModel):
    """One call of a workload on Metal."""

    passes: int
    rows: int
    padded_rows: int
    launches: int
    launches_before_answer: int
    matmuls: int
    moved_bytes: int  # read and written outside the matmuls
    launches_by_kind: dict[str, int]
    moved_bytes_by_kind: dict[str, int]


class ModelResult(BaseModel):
    name: str
    layers: int
    depth: int  # of the whole model
    precisions: dict[str, str]  # by engine
    workloads: dict[str, WorkloadResult]
    geometric_means: dict[str, float]  # by baseline; none for one that disagrees on any workload
    counts: dict[str, dict[str, Counts]]  # by workload, then by engine; at the whole depth
    kernels: list[Verdict]


def geometric_means(workloads: dict[str, WorkloadResult]) -> dict[str, float]:
    ratios: dict[str, list[float]] = {}
    core = [workload for name, workload in workloads.items() if name in CORE_WORKLOADS]
    for workload in core:
        for name, engine in workload.engines.items():
            if engine.ratio is not None:
                ratios.setdefault(name, []).append(engine.ratio)
    return {name: geometric_mean(each) for name, each in ratios.items() if len(each) == len(core)}


class ModelTimes(BaseModel):
    layers: int
    depth: int
    times: Times


class Generation(BaseModel):
    qwen35: ModelTimes
    qwen3: ModelTimes
    interleaved: bool  # false if the two do not fit in memory together
    ratio: float


class ScalingPoint(BaseModel):
    """One request, at one of several sizes."""

    size: int  # questions, or state tokens
    tokens: int
    ms: float
    working_bytes: int
    peak_bytes: int
    key_value_bytes: int  # of its state


class RowCount(BaseModel):
    tokens: int
    rows: int


class Startup(BaseModel):
    ready_ms: float
    reading_ms: float
    serving_overhead_ms: float  # all that the client waits for but the model
    protocol_ms: float  # the part of that spent tokenizing and building the response


class Scaling(BaseModel):
    model: str
    layers: int
    questions: list[ScalingPoint]
    states: list[ScalingPoint]
    preamble_tokens: int
    tickets: list[RowCount]
    startup: Startup


class Results(BaseModel):
    machine: dict[str, str]
    repeats: int
    caveats: list[str]  # to be repeated wherever a figure is shown
    notes: list[str]  # what was left out
    models: list[ModelResult] = []
    generations: dict[str, Generation] = {}  # by the size of the Qwen3.5 model
    scaling: Scaling | None = None
    training: dict[str, str] = {}  # a table's rows

    @property
    def disagrees(self) -> bool:
        return any(e.disagrees for m in self.models for w in m.workloads.values() for e in w.engines.values())
