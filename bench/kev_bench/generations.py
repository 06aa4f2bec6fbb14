"""Each Qwen3.5 model beside its Qwen3 predecessor, both on our engine, on `standard`."""

from collections.abc import Sequence
from itertools import islice

from kev_bench.contenders import KevMlx
from kev_bench.measure import time_call
from kev_bench.model import release_memory
from kev_bench.plan import ModelPlan
from kev_bench.results import Generation, ModelTimes, Times
from kev_bench.workloads import calls_of
from kev_convert import Precision, memory_needed, usable_memory
from kev_convert.store.budget import weight_bytes


def compare(pair: tuple[ModelPlan, ModelPlan], dtype: str, repeats: int) -> Generation:
    precision = Precision(dtype)
    together = memory_needed(pair[0].geometry, precision) + weight_bytes(pair[1].geometry, precision) <= usable_memory()
    timed = []
    for plans in [pair] if together else [pair[:1], pair[1:]]:
        timed += _in_turns(plans, dtype, repeats)
        release_memory()
    new, old = timed
    return Generation(qwen35=new, qwen3=old, ratio=new.times.median_ms / old.times.median_ms, interleaved=together)


def _in_turns(plans: Sequence[ModelPlan], dtype: str, repeats: int) -> list[ModelTimes]:
    engines = [KevMlx(plan.load(dtype)) for plan in plans]
    calls = islice(calls_of("standard", engines[0].model.tokenizer, vary=True), 1 + repeats)
    turns = [[time_call(ours.kev, ours, requests).seconds for ours in engines] for requests in calls]
    return [
        ModelTimes(layers=len(plan.geometry.layer_types), depth=len(plan.whole.layer_types), times=Times.of(seconds))
        for plan, *seconds in zip(plans, *turns, strict=True)
    ]
