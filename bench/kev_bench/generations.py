"""Each Qwen3.5 model beside its Qwen3 predecessor, both on our engine, on `standard`."""

from collections.abc import Sequence

from kev_bench.contenders import Ours
from kev_bench.measure import call
from kev_bench.plan import Model
from kev_bench.results import Generation, Member, Times
from kev_bench.subject import Subject, release_memory
from kev_bench.workloads import calls_of
from kev_convert import Precision, memory_needed, usable_memory
from kev_convert.store.budget import weight_bytes


def compare(pair: tuple[Model, Model], dtype: str, repeats: int) -> Generation:
    precision = Precision(dtype)
    together = memory_needed(pair[0].geometry, precision) + weight_bytes(pair[1].geometry, precision) <= usable_memory()
    members = []
    for models in [pair] if together else [pair[:1], pair[1:]]:
        members += _in_turns(models, dtype, repeats)
        release_memory()
    new, old = members
    return Generation(qwen35=new, qwen3=old, ratio=new.times.median_ms / old.times.median_ms, interleaved=together)


def _in_turns(models: Sequence[Model], dtype: str, repeats: int) -> list[Member]:
    subjects = [Subject.random(model.geometry, dtype) for model in models]
    engines = [Ours(subject, subject.start()) for subject in subjects]
    requests = calls_of("standard", subjects[0].tokenizer)
    turns = []
    for _ in range(1 + repeats):
        current = next(requests)
        turns.append([call(ours.kev, ours, current).seconds for ours in engines])
    return [
        Member(layers=len(model.geometry.layer_types), depth=len(model.whole.layer_types), times=Times.of(seconds))
        for model, *seconds in zip(models, *turns, strict=True)
    ]
