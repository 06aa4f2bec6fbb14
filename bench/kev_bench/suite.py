"""Runs a plan, one model in memory at a time."""

from collections.abc import Sequence
from contextlib import closing

import mlx.core as mx

from kev_bench.child import Child, ChildError
from kev_bench.contenders import (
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
from kev_mlx.errors import KevError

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

    def run_the_rest(baselines: Sequence[Baseline]) -> None:
        for name in [name for name in planned.workloads if name not in workloads]:
            say(f"{planned.name}: {name}")
            workloads[name] = measure(name, ours, baselines, plan.repeats)

    if PYTORCH in plan.baselines:
        try:
            with closing(Child()) as child:
                pytorch = pytorch_baseline(model, dtype, child)
                precisions[PYTORCH] = f"{dtype} on {pytorch.call('describe_device')}"
                run_the_rest([*baselines, pytorch])
        except ChildError as error:
            notes.append(f"The pytorch baseline failed on {planned.name}, and the run went on without it: {error}.")
    run_the_rest(baselines)

    say(f"{planned.name}: counting launches")
    try:
        counts = count(planned.whole, planned.workloads)
    except ChildError as error:
        raise KevError(f"The launches could not be counted: {error}.") from None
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
