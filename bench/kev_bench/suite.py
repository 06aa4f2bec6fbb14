"""Runs a plan, one model in memory at a time."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import mlx.core as mx

from kev_bench.child import Child, ChildError
from kev_bench.contenders import (
    LLAMA_CPP,
    MLX_LM,
    OURS,
    PYTORCH,
    Baseline,
    KevMlx,
    baseline_dtype,
    mlx_lm_baseline,
    pytorch_baseline,
)
from kev_bench.counts import count
from kev_bench.generations import compare
from kev_bench.llama_cpp import LlamaCpp, llama_cpp
from kev_bench.machine import describe_machine
from kev_bench.measure import measure
from kev_bench.model import release_memory
from kev_bench.plan import BenchOptions, BenchPlan, ModelPlan, make_plan
from kev_bench.results import ModelResult, Results, WorkloadResult, geometric_means
from kev_bench.scaling import measure_scaling
from kev_bench.training import measure_training
from kev_convert import Converted
from kev_convert.console import say
from kev_kernels.choice import verdicts
from kev_kernels.device import on_gpu

RANDOM = "The weights are random, at the real models' dimensions. `--model` measures a real checkpoint."
ON_CPU = (
    "These are CPU figures, and say little about a Mac. mlx-lm runs DeltaNet one token at a time on a CPU, "
    "so ratios against it flatter kev-mlx, in time and in memory."
)


def run(options: BenchOptions, converted: Converted | None = None) -> Results:
    plan = make_plan(options, converted)
    results = Results(
        machine=describe_machine(with_pytorch=PYTORCH in plan.baselines),
        repeats=plan.repeats,
        caveats=[caveat for caveat, holds in ((RANDOM, not converted), (ON_CPU, not on_gpu())) if holds],
        notes=plan.notes,
    )
    for line in (*results.caveats, *results.notes):
        say(line)
    for planned in plan.models:
        if options.training:
            say(f"{planned.name}: training steps")
            with_baseline = MLX_LM in plan.baselines
            results.training |= measure_training(planned.name, planned.load(plan.dtype), plan.repeats, with_baseline)
        else:
            results.models.append(_run_model(planned, plan, results.notes))
        release_memory()
    for pair in () if options.training else plan.generations:
        say(f"{pair[0].name} beside {pair[1].name}")
        results.generations[pair[0].name] = compare(pair, plan.dtype, plan.repeats)
    if options.scaling:
        results.scaling = measure_scaling(plan.models[0], plan.dtype)
    return results


def _run_model(planned: ModelPlan, plan: BenchPlan, notes: list[str]) -> ModelResult:
    say(f"{planned.name}: building the engines")
    model, dtype = planned.load(plan.dtype), baseline_dtype(plan.dtype)
    ours = KevMlx(model)
    baselines = [mlx_lm_baseline(model, dtype)] if MLX_LM in plan.baselines else []
    precisions = {OURS: str(model.manifest.precision)} | {baseline.name: dtype for baseline in baselines}
    workloads: dict[str, WorkloadResult] = {}

    @contextmanager
    def optional(part: str) -> Iterator[None]:
        try:
            yield
        except ChildError as error:
            notes.append(f"{part} failed on {planned.name}, and the run went on without it: {error}.")

    def run_the_rest(baselines: Sequence[Baseline], llama: LlamaCpp | None) -> None:
        for name in [name for name in planned.workloads if name not in workloads]:
            say(f"{planned.name}: {name}")
            workloads[name] = measure(name, ours, baselines, plan.repeats, llama)

    with ExitStack() as stack:
        llama = None
        if LLAMA_CPP in plan.baselines and not model.geometry.delta:
            notes.append(f"Left out on {planned.name}: the llama.cpp baseline, which is for Qwen3.5 models.")
        elif LLAMA_CPP in plan.baselines:
            with optional("The llama.cpp baseline"):
                started = stack.enter_context(llama_cpp(model))
                precisions[LLAMA_CPP], llama = started.describe(), started
        if PYTORCH in plan.baselines:
            with optional("The pytorch baseline"), closing(Child()) as child:
                pytorch = pytorch_baseline(model, dtype, child)
                precisions[PYTORCH] = f"{dtype} on {pytorch.call('describe_device')}"
                run_the_rest([*baselines, pytorch], llama)
        with optional("The llama.cpp baseline"):
            run_the_rest(baselines, llama)
        run_the_rest(baselines, None)

    say(f"{planned.name}: counting launches")
    counts = {}
    with optional("Counting launches"):
        counts = count(planned.whole, planned.workloads)
    return ModelResult(
        name=planned.name,
        layers=len(planned.geometry.layer_types),
        depth=len(planned.whole.layer_types),
        precisions=precisions,
        workloads=workloads,
        geometric_means=geometric_means(workloads),
        counts=counts,
        kernels=verdicts(planned.geometry.kernel_shapes(), getattr(mx, plan.dtype)),
    )
