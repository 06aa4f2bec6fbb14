"""Times one workload on several engines: the same requests for all, in turns, and their answers compared."""

import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from statistics import median_low
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_bench.contenders import MLX_LM, Baseline, Contender, KevMlx
from kev_bench.floor import floor_seconds
from kev_bench.llama_cpp import LlamaCpp
from kev_bench.on_mlx_lm import without_token_loop
from kev_bench.results import EngineResult, Times, WorkloadResult
from kev_bench.workloads import WORKLOADS, RequestBody, calls_of
from kev_kernels.device import on_gpu
from kev_mlx.engine import on_mlx_thread
from kev_mlx.kev import Kev
from kev_mlx.result import Result

# How far one probability may move, by the coarser engine's type. Upstream reports up to 0.054 for bfloat16.
TOLERANCES = {"float32": 1e-3, "float16": 0.02, "bfloat16": 0.1}
SETTLING_SECONDS = 0.15  # a CPU's BLAS threads spin for a while after the engine that used them has finished


class Measurement(NamedTuple):
    seconds: float
    working_bytes: int
    probabilities: list[float]
    tokens: int
    readouts: int


def time_call(kev: Kev, contender: Contender, requests: Sequence[RequestBody]) -> Measurement:
    """Time a call from text to responses. `kev` tokenizes and responds, and `contender` computes the logits."""
    before = on_mlx_thread(_reset_peak)
    began = time.perf_counter()
    prepared = [kev.prepare(request) for request in requests]
    results = [Result(*pair, kev.temperature) for pair in zip(prepared, contender.run(prepared), strict=True)]
    with suppress(ValueError):  # a baseline's NaN, which is reported as a disagreement
        list(map(Result.response, results))
    seconds = time.perf_counter() - began
    answers = [each for result in results for each in result.probabilities.values()]
    return Measurement(
        seconds,
        working_bytes=max(0, on_mlx_thread(mx.get_peak_memory) - before),  # after our snapshots too
        probabilities=[probability for answer in answers for probability in answer],
        tokens=sum(request.prompt.tokens for request in prepared),
        readouts=sum(len(branch.readouts) for request in prepared for branch in request.prompt.branches),
    )


def measure(
    workload: str, ours: KevMlx, baselines: Sequence[Baseline], repeats: int, llama: LlamaCpp | None = None
) -> WorkloadResult:
    contenders: list[Contender] = [ours, *baselines]
    kev, requests = ours.kev, calls_of(workload, ours.model.tokenizer, vary=True)
    for contender in contenders:
        contender.forget()
    if WORKLOADS[workload].primed:
        primer = next(requests)
        for contender in contenders:
            time_call(kev, contender, primer)

    calls: dict[str, list[Measurement]] = {contender.name: [] for contender in contenders}
    floor, rows, llama_seconds = [], [], []
    for turn in range(1 + repeats):
        current, first = next(requests), turn % len(contenders)
        for contender in contenders[first:] + contenders[:first]:
            time.sleep(WORKLOADS[workload].pause or (0 if on_gpu() else SETTLING_SECONDS))
            calls[contender.name].append(time_call(kev, contender, current))
        readouts = calls[ours.name][-1].readouts
        rows.append(sum(ours.pass_rows))
        if llama and WORKLOADS[workload].is_one_sequence:
            llama_seconds.append(llama.seconds(calls[ours.name][-1].tokens))
        if ours.pass_rows:
            floor.append(on_mlx_thread(partial(floor_seconds, kev.engine.runner, ours.pass_rows, readouts)))

    engines = {contender.name: _summary(contender, calls[contender.name]) for contender in contenders}
    our_median = engines[ours.name].times.median_ms
    for baseline in baselines:
        result = engines[baseline.name]
        result.difference = _largest_difference(calls[ours.name], calls[baseline.name])
        result.tolerance = max(TOLERANCES[ours.dtype], TOLERANCES[baseline.dtype])
        if result.difference <= result.tolerance:  # which NaN is not
            result.ratio = result.times.median_ms / our_median
        if baseline.name == MLX_LM and ours.model.geometry.delta and not on_gpu():
            with without_token_loop():
                result.working_bytes_without_loop = time_call(kev, baseline, next(requests)).working_bytes
    floor_times = Times.of(floor) if floor else None
    return WorkloadResult(
        tokens=median_low(each.tokens for each in calls[ours.name][1:]),
        rows=median_low(rows[1:]),
        engines=engines,
        llama_cpp=Times.of(llama_seconds) if llama_seconds else None,
        floor=floor_times,
        floor_ratio=our_median / floor_times.median_ms if floor_times else None,
    )


def _summary(contender: Contender, calls: list[Measurement]) -> EngineResult:
    result = EngineResult(times=Times.of([each.seconds for each in calls]))
    if contender.weight_bytes is not None:
        result.working_bytes = max(each.working_bytes for each in calls)
        result.peak_bytes = contender.weight_bytes + result.working_bytes
    return result


def _largest_difference(ours: list[Measurement], theirs: list[Measurement]) -> float:
    first, second = (np.concatenate([each.probabilities for each in calls]) for calls in (ours, theirs))
    return float(np.abs(first - second).max())


def _reset_peak() -> int:
    mx.synchronize()
    mx.reset_peak_memory()
    return mx.get_active_memory()
