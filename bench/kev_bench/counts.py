"""Counts that do not depend on the machine: `python -m kev_bench.counts 0.8b standard rules`. Nothing is computed."""

import math
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import mlx.core as mx

import kev_convert
from kev_bench.child import Child
from kev_bench.contenders import MLX_LM, OURS, Contender, KevMlx, mlx_lm_baseline
from kev_bench.graphs import MATMULS, cost, placeholder
from kev_bench.model import BenchModel
from kev_bench.report import counts_table, table
from kev_bench.results import Counts
from kev_bench.tracing import evaluated
from kev_bench.workloads import WORKLOADS, calls_of
from kev_convert import RELEASES, Geometry, Precision
from kev_convert.geometry import EMBEDDING
from kev_kernels.metal import METAL
from kev_kernels.ops import OPS
from kev_mlx.engine import on_mlx_thread
from kev_mlx.result import PreparedRequest

OURS_ON_OPS = f"{OURS}, ops route"
MEMORY = 2**36  # assumed, so that what the cache keeps does not depend on the machine


def count(geometry: Geometry, workloads: Sequence[str]) -> dict[str, dict[str, Counts]]:
    """The counts by workload, then by engine. They are traced in a child process."""
    with closing(Child()) as child:
        child.call("kev_bench.tracing:pretend_metal")
        counts: dict[str, dict[str, Counts]] = child.call("kev_bench.counts:count_here", geometry, workloads)
        return counts


def count_here(geometry: Geometry, workloads: Sequence[str]) -> dict[str, dict[str, Counts]]:
    """Count in this process. Call `tracing.pretend_metal` first."""
    kev_convert.usable_memory = lambda: MEMORY
    model = BenchModel.with_weights(on_mlx_thread(lambda: _no_weights(geometry)), geometry, "float16")
    ours, on_ops, baseline = KevMlx(model, METAL), KevMlx(model, OPS), mlx_lm_baseline(model, "bfloat16")
    contenders: dict[str, Contender] = {OURS: ours, OURS_ON_OPS: on_ops, MLX_LM: baseline}
    pass_rows: list[int] = []
    for engine in (ours.kev.engine, on_ops.kev.engine):
        runner: Any = engine.runner
        runner.head = lambda rows, options, route: placeholder((sum(options),), mx.float32)  # counted for no engine
        _watch(runner.backbone.layers[0], pass_rows)
    _watch(baseline.call("backbone.layers.__getitem__", 0), pass_rows)

    def counts(workload: str, contender: Contender) -> Counts:
        calls = ([ours.kev.prepare(request) for request in call] for call in calls_of(workload, model.tokenizer))
        contender.forget()
        if WORKLOADS[workload].primed:
            contender.run(next(calls))
        return _count(contender, next(calls), pass_rows)

    return {workload: {name: counts(workload, each) for name, each in contenders.items()} for workload in workloads}


def _count(contender: Contender, prepared: list[PreparedRequest], pass_rows: list[int]) -> Counts:
    on_mlx_thread(evaluated.clear)
    pass_rows.clear()
    answered_at: list[int] = []
    if isinstance(contender, KevMlx):

        def submit() -> list[Any]:  # on the MLX thread, so that no answer can come before its callback is set
            futures = contender.kev.engine.submit([request.prompt for request in prepared])
            for future in futures:
                future.add_done_callback(lambda _: answered_at.append(len(evaluated)))
            return futures

        outcomes = [future.result() for future in on_mlx_thread(submit)]
        on_mlx_thread(mx.synchronize)  # for the rest of that step, and the next, which finds nothing to do
    else:
        outcomes = contender.run(prepared)
    launches, moved = on_mlx_thread(lambda: cost(evaluated))
    later = evaluated[max(answered_at) :] if answered_at else []
    before = on_mlx_thread(lambda: cost(evaluated[: -len(later)]))[0] if later else launches
    needed = sum(d.prompt.tokens - outcome.cached_tokens for d, outcome in zip(prepared, outcomes, strict=True))
    return Counts(
        passes=len(pass_rows),
        rows=sum(pass_rows),
        padded_rows=max(0, sum(pass_rows) - needed),
        launches=launches.total(),
        launches_before_answer=before.total(),
        matmuls=sum(launches[kind] for kind in MATMULS),
        moved_bytes=moved.total(),
        launches_by_kind=dict(launches.most_common()),
        moved_bytes_by_kind=dict(moved.most_common()),
    )


def _no_weights(geometry: Geometry) -> dict[str, mx.array]:
    plan = Precision("float16").plan(geometry)
    del plan[EMBEDDING]
    return {name: placeholder(spec.shape, getattr(mx, str(spec.dtype))) for name, spec in plan.items()}


def _watch(layer: Any, pass_rows: list[int]) -> None:
    """Record the rows that really enter a layer's matmuls, whatever its engine reports."""
    projection = layer.mlp.up_proj

    def watched(x: mx.array) -> Any:
        pass_rows.append(math.prod(x.shape[:-1]))
        return projection(x)

    layer.mlp.up_proj = watched


if __name__ == "__main__":
    parser = ArgumentParser("python -m kev_bench.counts", description="Count launches and bytes on Metal, by kind.")
    parser.add_argument("size", choices=RELEASES)
    parser.add_argument("workloads", nargs="+", choices=WORKLOADS)
    arguments = parser.parse_args()
    found = count(RELEASES[arguments.size].geometry, arguments.workloads)
    for name, engines in found.items():
        for engine, each in engines.items():
            rows = ([kind, n, each.moved_bytes_by_kind.get(kind, 0)] for kind, n in each.launches_by_kind.items())
            print(table([f"`{name}` on {engine}", "Launches", "Bytes"], rows), end="\n\n")
    print(counts_table(found))
