"""Counts that do not depend on the machine, for both MLX engines on their Metal paths. Nothing is computed."""

import math
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import mlx.core as mx
import numpy as np

import kev_convert
from kev_bench.child import Child
from kev_bench.contenders import Contender, MlxLm, Ours
from kev_bench.results import Counts, Traces
from kev_bench.subject import Subject
from kev_bench.tracing import constant, operations, tally
from kev_bench.workloads import WORKLOADS, calls_of
from kev_convert import Geometry, Precision
from kev_convert.backbone import EMBEDDING
from kev_kernels.metal import METAL
from kev_mlx.decision import Decision
from kev_mlx.engine import on_mlx_thread
from kev_mlx.protocol.encoder import Branch

MEMORY = 2**36  # assumed, so that what the cache keeps does not depend on the machine


def trace(geometry: Geometry, workloads: Sequence[str]) -> Traces:
    with closing(Child("kev_bench.tracing")) as child:
        traces: Traces = child.call("trace_here", geometry, workloads)
        return traces


def trace_here(geometry: Geometry, workloads: Sequence[str]) -> Traces:
    """Only after `tracing.pretend_metal`."""
    kev_convert.usable_memory = lambda: MEMORY
    subject = Subject.around(on_mlx_thread(lambda: _no_weights(geometry)), geometry, "float16")
    kev, baseline = subject.start(METAL), MlxLm(subject, "bfloat16")
    contenders = [Ours(subject, kev), baseline]
    for backbone in (kev.engine.runner.backbone, baseline.method.backbone):
        _watch(backbone.layers[0])

    def counts(workload: str, contender: Contender, as_one_question: bool = False) -> Counts:
        calls = ([kev.plan(request) for request in call] for call in calls_of(workload, subject.tokenizer))
        contender.forget()
        if WORKLOADS[workload].primed:
            contender.run(next(calls))
        return _count(contender, [_one_question(d) if as_one_question else d for d in next(calls)])

    def per_question(contender: Contender) -> int:
        """What it costs to ask the same tokens as five questions, not one."""
        five, one = (counts("standard", contender, as_one).copied_bytes for as_one in (False, True))
        return (five - one) // 4

    return Traces(
        layers=len(geometry.layer_types),
        workloads={workload: {each.name: counts(workload, each) for each in contenders} for workload in workloads},
        copied_bytes_per_question={each.name: per_question(each) for each in contenders},
    )


def _count(contender: Contender, decisions: list[Decision]) -> Counts:
    tally.clear()
    operations.clear()
    outcomes = contender.run(decisions)
    needed = sum(d.prompt.tokens - outcome.cached_tokens for d, outcome in zip(decisions, outcomes, strict=True))
    return Counts(
        passes=tally["passes"],
        rows=tally["rows"],
        padded_rows=tally["rows"] - needed,
        operations=operations.total(),
        matmuls=operations["Matmul"] + operations["AddMM"],
        copied_bytes=tally["copied_bytes"],
        operations_by_kind=dict(operations.most_common()),
    )


def _no_weights(geometry: Geometry) -> dict[str, mx.array]:
    plan = Precision("float16").plan(geometry)
    del plan[EMBEDDING]
    return {name: constant(spec.shape, getattr(mx, str(spec.dtype))) for name, spec in plan.items()}


def _watch(layer: Any) -> None:
    """Count what really enters a layer's matmuls, whatever its engine reports."""
    mlp = layer.mlp

    def watched(x: mx.array) -> Any:
        tally.update(passes=1, rows=math.prod(x.shape[:-1]))
        return mlp(x)

    layer.mlp = watched


def _one_question(decision: Decision) -> Decision:
    tokens: list[int] = []
    readouts: list[int] = []
    for branch in decision.prompt.branches:
        readouts += [len(tokens) + offset for offset in branch.readouts]
        tokens += branch.tokens.tolist()
    joined = Branch(np.array(tokens, np.int32), readouts)
    return replace(decision, prompt=replace(decision.prompt, branches=[joined]))
