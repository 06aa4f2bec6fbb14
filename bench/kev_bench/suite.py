"""Runs a plan, one model in memory at a time."""

from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import mlx.core as mx

import kev_convert
from kev_bench import scaling
from kev_bench.child import Child, ChildError
from kev_bench.contenders import MLX_LM, OURS, PYTORCH, Contender, MlxLm, Ours, PyTorch, baseline_dtype
from kev_bench.counts import count
from kev_bench.generations import compare
from kev_bench.machine import describe_machine
from kev_bench.measure import measure
from kev_bench.plan import Model, Options, Plan, make_plan
from kev_bench.release import write_random_release
from kev_bench.results import ModelResult, Results, Scaling, WorkloadResult, geometric_means
from kev_bench.startup import measure_startup
from kev_bench.subject import Subject, release_memory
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


def run(options: Options, converted: Converted | None = None) -> Results:
    plan = make_plan(options, converted)
    results = Results(
        machine=describe_machine(with_pytorch=PYTORCH in plan.baselines),
        repeats=plan.repeats,
        caveats=[caveat for caveat, holds in ((RANDOM, not converted), (ON_CPU, not on_gpu())) if holds],
        notes=plan.notes,
    )
    for line in (*results.caveats, *results.notes):
        say(line)
    for model in plan.models:
        if options.training:
            say(f"{model.name}: training steps")
            with_baseline = MLX_LM in plan.baselines
            results.training |= measure_training(model.name, _subject(model, plan.dtype), plan.repeats, with_baseline)
        else:
            results.models.append(_run_model(model, plan, results.notes))
        release_memory()
    for pair in () if options.training else plan.generations:
        say(f"{pair[0].name} beside {pair[1].name}")
        results.generations[pair[0].name] = compare(pair, plan.dtype, plan.repeats)
    if options.scaling:
        results.scaling = _run_scaling(plan.models[0], plan.dtype)
    return results


def _run_model(model: Model, plan: Plan, notes: list[str]) -> ModelResult:
    say(f"{model.name}: building the engines")
    subject, dtype = _subject(model, plan.dtype), baseline_dtype(plan.dtype)
    ours = Ours(subject, subject.start())
    baselines: list[Contender] = [MlxLm(subject, dtype)] if MLX_LM in plan.baselines else []
    precisions = {OURS: str(subject.manifest.precision)} | {baseline.name: dtype for baseline in baselines}
    workloads: dict[str, WorkloadResult] = {}

    def run_the_rest(baselines: Sequence[Contender]) -> None:
        for name in [name for name in model.workloads if name not in workloads]:
            say(f"{model.name}: {name}")
            workloads[name] = measure(name, subject.tokenizer, ours, baselines, plan.repeats)

    if PYTORCH in plan.baselines:
        try:
            with closing(Child()) as child:
                pytorch = PyTorch(subject, dtype, child)
                precisions[PYTORCH] = f"{dtype} on {pytorch.device}"
                run_the_rest([*baselines, pytorch])
        except ChildError as error:
            notes.append(f"The pytorch baseline failed on {model.name}, and the run went on without it: {error}.")
    run_the_rest(baselines)

    say(f"{model.name}: counting launches")
    try:
        counts = count(model.whole, model.workloads)
    except ChildError as error:
        raise KevError(f"The launches could not be counted: {error}.") from None
    return ModelResult(
        name=model.name,
        layers=len(model.geometry.layer_types),
        depth=len(model.whole.layer_types),
        precisions=precisions,
        workloads=workloads,
        geometric_means=geometric_means(workloads),
        counts=counts,
        kernels=verdicts(model.geometry.kernel_shapes(), getattr(mx, plan.dtype)),
    )


def _run_scaling(model: Model, dtype: str) -> Scaling:
    say("scaling: more questions, and a shared preamble")
    subject = _subject(model, dtype)
    ours = Ours(subject, subject.start())
    questions, tickets = scaling.more_questions(subject, ours), scaling.shared_preamble(subject, ours)
    del subject, ours
    release_memory()
    say("scaling: longer states")
    states = scaling.longer_states(dtype)
    say("scaling: loading and serving")
    with _on_disk(model, dtype) as converted:
        startup = measure_startup(converted)
    return Scaling(
        model=model.name,
        layers=len(model.geometry.layer_types),
        questions=questions,
        states=states,
        preamble_tokens=scaling.PREAMBLE,
        tickets=tickets,
        startup=startup,
    )


def _subject(model: Model, dtype: str) -> Subject:
    if model.converted:
        return Subject.converted(model.converted, model.geometry)
    return Subject.random(model.geometry, dtype)


@contextmanager
def _on_disk(model: Model, dtype: str) -> Iterator[Converted]:
    if model.converted:
        yield model.converted
        return
    with TemporaryDirectory(prefix="kev-bench-") as folder:
        checkpoint = write_random_release(model.geometry, Path(folder))
        yield kev_convert.convert(str(checkpoint), Path(folder, "converted"), dtype=dtype)
