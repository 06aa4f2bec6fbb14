from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from kev_bench import scaling
from kev_bench.contenders import KevMlx, mlx_lm_baseline
from kev_bench.floor import products
from kev_bench.measure import measure, time_call
from kev_bench.model import BenchModel
from kev_bench.report import markdown
from kev_bench.results import ModelResult, Results, Times, geometric_means
from kev_bench.workloads import calls_of
from kev_kernels.device import on_gpu
from kev_kernels.verdicts import Timing, Verdict


def results_of(workloads, kernels=()):
    model = ModelResult(
        name="tiny",
        layers=4,
        depth=4,
        precisions={},
        workloads=workloads,
        geometric_means=geometric_means(workloads),
        counts={},
        kernels=kernels,
    )
    return Results(machine={}, repeats=1, caveats=[], notes=[], models=[model])


@pytest.fixture(scope="module")
def baseline(model):
    return mlx_lm_baseline(model, "float32")


def test_the_first_call_stands_apart():
    assert Times.of([9, 0.001, 0.005, 0.002]) == Times(first_ms=9000, runs_ms=[1, 5, 2], median_ms=2)


def test_engines_are_primed_and_then_take_turns_on_the_same_requests(model, ours, baseline, monkeypatch):
    log = []

    def logged(name, run):
        def logging(decisions):
            [outcome] = run(decisions)
            log.append((name, decisions[0].prompt.branches[0].tokens.tobytes(), outcome.cached_tokens))
            return [outcome]

        return logging

    monkeypatch.setattr(ours, "run", logged("a", ours.run))
    monkeypatch.setattr(baseline, "run", logged("b", baseline.run))
    result = measure("repeat", ours, [baseline], repeats=2)
    names, questions, cached = zip(*log[:8], strict=True)
    assert "".join(names) == "ab" + "ab" + "ba" + "ab"
    assert questions[::2] == questions[1::2] and len(set(questions)) == 4
    assert cached == (0, 0, *[230] * 6)

    mine, theirs = result.engines.values()
    assert len(mine.times.runs_ms) == len(theirs.times.runs_ms) == len(result.floor.runs_ms) == 2
    assert theirs.difference < 1e-4
    assert theirs.ratio == theirs.times.median_ms / mine.times.median_ms
    assert mine.peak_bytes - mine.working_bytes == model.weight_bytes
    assert theirs.working_bytes_without_loop is None if on_gpu() else theirs.working_bytes_without_loop > 0


@pytest.mark.parametrize("factor", [1.1, np.nan])
def test_no_ratio_between_engines_that_disagree(model, ours, baseline, factor):
    other = mlx_lm_baseline(replace(model, head={**model.head, "q.weight": model.head["q.weight"] * factor}), "float32")
    good, bad = (measure("ticket", ours, [each], repeats=1) for each in (baseline, other))
    assert bad.engines["mlx-lm"].ratio is None

    mixed, fine = results_of({"ticket": good, "rules": bad}), results_of({"ticket": good, "rules": good})
    assert mixed.disagrees and not fine.disagrees
    assert fine.models[0].geometric_means == {"mlx-lm": pytest.approx(good.engines["mlx-lm"].ratio)}
    assert "Geometric mean" in markdown(fine)
    assert "Geometric mean" not in markdown(mixed) and markdown(mixed).count("they disagree") == 1


def test_a_gpus_precisions_agree_within_their_own_tolerance():
    model = BenchModel.random(scaling.SMALL, "float16")
    ours, baseline = KevMlx(model), mlx_lm_baseline(model, "bfloat16")
    result = measure("ticket", ours, [baseline], repeats=1).engines["mlx-lm"]
    assert result.ratio and 1e-3 < result.difference < 0.03


@pytest.mark.parametrize("workload", ["standard", "rules"])
def test_the_floor_multiplies_the_rows_that_our_passes_do(model, ours, workload, monkeypatch):
    multiplied, runner = Counter(), ours.kev.engine.runner

    def counting(x, *layers, project=runner.route.project):
        multiplied.update({id(layer): len(x) for layer in layers})
        return project(x, *layers)

    monkeypatch.setattr(runner, "route", runner.route._replace(project=counting))
    ours.forget()
    answered = time_call(ours.kev, ours, next(calls_of(workload, model.tokenizer)))
    floor = Counter()
    for group in products(ours.kev.engine.runner, ours.pass_rows, answered.readouts):
        for module, rows, _ in group:
            floor[id(module)] += rows
    assert floor == {layer: multiplied[layer] for layer in floor} and len(multiplied) == len(floor) + 2  # and the head
    assert set(floor.values()) == {sum(ours.pass_rows), answered.readouts}


def test_only_the_core_workloads_enter_the_mean(model, ours, baseline):
    ticket, retry = (measure(name, ours, [baseline], repeats=1) for name in ("ticket", "retry"))
    means = geometric_means({"ticket": ticket, "retry": retry})
    assert means == {"mlx-lm": pytest.approx(ticket.engines["mlx-lm"].ratio)}


def test_remembered_answers_help_the_retry_workload_alone(ours):
    standard, retry = (measure(name, ours, [], repeats=2) for name in ("standard", "retry"))
    assert standard.rows == standard.tokens and standard.floor
    assert retry.rows == 0 and retry.floor is None


def test_a_preamble_that_all_rules_share_is_computed_once(ours):
    result = measure("preamble", ours, [], repeats=1)
    assert result.rows <= result.tokens - 63 * 40


def test_the_third_ticket_does_not_compute_its_preamble(model, ours):
    first, _, third = scaling.shared_preamble(ours)
    assert (first.tokens, first.rows, third.tokens) == (1000, 1000, 1000)
    assert third.rows == 100 + scaling.PREAMBLE % 16  # states are shared in blocks of 16 tokens


def test_kernels_are_shown_beside_their_twins():
    timings = {"short": Timing(metal_ms=1, ops_ms=3), "long": Timing(metal_ms=4, ops_ms=2)}
    kernels = [
        Verdict(kernel="attention", shape="s", dtype="float16", timings=timings),
        Verdict(kernel="gated_delta", shape="s", dtype="float16", failure="a | b\x1b"),
    ]
    lines = [" ".join(line.split()) for line in markdown(results_of({}, kernels)).splitlines()]
    assert lines[-3:] == [
        "| attention | s | short | 1.00 | 3.00 | 3.00x | Metal |",
        "| attention | s | long | 4.00 | 2.00 | 0.50x | ops |",
        r"| gated_delta | s | – | – | – | – | not used: a \| b |",
    ]
