"""Caching, chunking and recovery change what is computed, and never an answer."""

from concurrent.futures import CancelledError
from functools import cache
from random import Random

import mlx.core as mx
import numpy as np
import pytest

from kev_mlx.engine import on_mlx_thread
from kev_mlx.errors import BusyError, ModelError
from kev_mlx.models.layers import Layer
from tests.support import golden

QUESTIONS = golden.cases("qwen35-lora")["mixed-three-types"]["request"]["questions"]
MODELS = ["qwen35-full", "qwen3-lora"]
cold = cache(lambda name: golden.load(name, cache_mb=0, pass_tokens=10_000))


def digits(seed, count):
    """A text of exactly `count` tokens."""
    return "".join(Random(seed).choices("0123456789", k=count))


def request(state, questions=QUESTIONS):
    return {"state": state, "questions": questions}


def rows_for(kev, name, *requests):
    """Check the answers against one uncached pass each, and return how many state rows they took."""
    before = kev.engine.stats.rows
    for found, each in zip(golden.probabilities(kev, *requests), requests, strict=True):
        np.testing.assert_allclose(found, golden.probabilities(cold(name), each)[0], atol=1e-4)
    prompts = [kev.prepare(each).prompt for each in requests]
    return kev.engine.stats.rows - before - sum(prompt.tokens - len(prompt.state) for prompt in prompts)


@pytest.mark.parametrize("name", MODELS)
def test_states_that_share_a_start_reuse_it(name):
    kev, a, b, c = golden.load(name), digits(1, 99), "1" + digits(2, 49), "2" + digits(3, 59)
    assert [rows_for(kev, name, request(state)) for state in (a + b, a + c, a, a + b)] == [150, 160, 0, 0]


@pytest.mark.parametrize("together", [False, True])
def test_from_the_third_ticket_a_preamble_is_not_computed_again(together):
    kev = golden.load(MODELS[0], pass_tokens=1024)
    tickets = [request(digits(0, 899) + str(n) + digits(n, 24)) for n in range(5)]
    groups = [tickets] if together else [[ticket] for ticket in tickets]
    assert sum(rows_for(kev, MODELS[0], *group) for group in groups) == 2 * 925 + 3 * 25


def test_a_preamble_of_many_chunks_is_kept_though_later_snapshots_follow_it():
    kev = golden.load(MODELS[0], pass_tokens=64)
    tickets = [request(digits(0, 199) + str(n) + digits(n, 199)) for n in range(4)]
    assert [rows_for(kev, MODELS[0], ticket) for ticket in tickets][2:] == [200, 200]


@pytest.mark.parametrize("name", MODELS)
def test_a_growing_transcript_computes_only_what_is_new(name):
    kev, transcript = golden.load(name), digits(0, 150) + "."
    rows_for(kev, name, request(transcript))
    for turn in range(7):
        transcript += "\n" + digits(turn, 20) + "."
        assert rows_for(kev, name, request(transcript)) <= 22 + 8
    assert len(kev.engine.cache) <= 4
    assert max(len(point.node.blocks) for point in kev.engine.cache.points()) <= 8


def test_text_that_changes_the_last_tokens_still_finds_the_state():
    kev, start = golden.load(MODELS[0]), digits(0, 200) + " charg"
    before, after = (kev.prepare(request(state)).prompt.state for state in (start, start + "ed twice"))
    assert before.tolist() != after[: len(before)].tolist()
    rows_for(kev, MODELS[0], request(start))
    assert rows_for(kev, MODELS[0], request(start + "ed twice")) < 16


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize(("pass_tokens", "cache_mb"), [(1, 0), (7, 100), (33, 0.2), (100, 0)])
def test_any_split_into_passes_gives_the_same_answers(name, pass_tokens, cache_mb):
    kev, reports = golden.load(name, pass_tokens=pass_tokens, cache_mb=cache_mb), []
    kev.engine.on_pass = reports.append
    assert rows_for(kev, name, request(digits(1, 40)), request("2")) <= 43
    assert max(report.rows for report in reports) <= pass_tokens
    assert kev.engine.cache.nbytes <= cache_mb * 2**20


def test_eviction_in_mid_request_loses_nothing():
    kev = golden.load(MODELS[0], pass_tokens=64)
    kev.engine.on_pass = lambda report: kev.engine.cache.clear()
    assert rows_for(kev, MODELS[0], request(digits(1, 299))) == 300


@pytest.mark.parametrize("pass_tokens", [64, 1024])
def test_a_state_shared_by_waiting_requests_is_computed_once_even_without_a_cache(pass_tokens):
    kev = golden.load(MODELS[0], cache_mb=0, pass_tokens=pass_tokens)
    assert rows_for(kev, MODELS[0], *(request(digits(1, 199), {name: q}) for name, q in QUESTIONS.items())) == 200


def test_waiting_requests_share_one_pass():
    kev = golden.load(MODELS[0], pass_tokens=1024)
    rows_for(kev, MODELS[0], *(request(f"ticket {number}") for number in range(8)))
    assert kev.engine.stats.passes == 1


def test_the_device_is_given_each_layer_before_the_next_is_built(monkeypatch):
    kev, events = golden.load("qwen35-lora"), []
    build, launch = Layer.__call__, mx.async_eval
    monkeypatch.setattr(Layer, "__call__", lambda *arguments: events.append("build") or build(*arguments))
    monkeypatch.setattr(mx, "async_eval", lambda *arrays: events.append("launch") or launch(*arrays))
    kev.decide("x", QUESTIONS)
    assert events == ["build", "launch"] * (len(kev.engine.runner.backbone.layers) - 1) + ["build"]


def test_a_cancelled_request_stops_and_its_retry_resumes():
    kev, long = golden.load(MODELS[0], pass_tokens=64), request(digits(1, 399))
    futures = []

    def leave(report):
        if kev.engine.stats.passes == 3:
            futures[0].cancel()

    kev.engine.on_pass = leave
    on_mlx_thread(lambda: futures.extend(kev.engine.submit([kev.plan(long).prompt])))
    with pytest.raises(CancelledError):
        futures[0].result()
    assert rows_for(kev, MODELS[0], long) == 400 - 3 * 64
    assert (kev.engine.queued_requests, kev.engine.queued_tokens) == (0, 0)


def test_a_full_queue_refuses_but_one_huge_request_does_not_fill_it():
    kev = golden.load(MODELS[0])
    ticket, huge = (kev.prepare(request(state)).prompt for state in ("x", digits(1, 900)))

    def submit(prompt):
        return kev.engine.submit([prompt], queue_limit=4 * ticket.tokens)[0]

    def while_no_pass_can_run():
        admitted = [submit(prompt) for prompt in (ticket, huge, ticket)]
        with pytest.raises(BusyError):
            submit(ticket)
        return admitted

    assert [len(future.result().logits) for future in on_mlx_thread(while_no_pass_can_run)] == [3, 3, 3]
    assert len(submit(ticket).result().logits) == 3


def failing(kev, monkeypatch, message, when):
    """Make the model raise as MLX would, on the trees that `when` picks."""
    backbone = kev.engine.runner.backbone

    def forward(tree, *arguments, **keywords):
        if when(tree):
            raise RuntimeError(message)
        return backbone(tree, *arguments, **keywords)

    monkeypatch.setattr(kev.engine.runner, "backbone", forward)


def test_a_failed_allocation_evicts_and_tries_again(monkeypatch):
    kev = golden.load(MODELS[0])
    kev.decide(digits(1, 99), QUESTIONS)
    failing(kev, monkeypatch, "[metal::malloc] Resource limit exceeded.", lambda tree: len(kev.engine.cache) > 0)
    assert rows_for(kev, MODELS[0], request("x")) == 2
    assert kev.engine.stats.oom_retries == 1


def test_a_request_that_never_fits_fails_alone(monkeypatch):
    kev = golden.load(MODELS[0])
    failing(kev, monkeypatch, "[malloc] Unable to allocate 9 bytes.", lambda tree: len(tree.tokens) > 200)
    big, small = kev.engine.submit([kev.prepare(request(state)).prompt for state in (digits(1, 300), "x")])
    with pytest.raises(ModelError, match="Out of memory"):
        big.result()
    assert len(small.result().logits) == 3


def test_a_dead_worker_fails_every_request_and_hangs_none(monkeypatch):
    kev = golden.load(MODELS[0])
    failing(kev, monkeypatch, "GPU lost", lambda tree: True)
    with pytest.raises(ModelError, match="GPU lost"):
        kev.decide_many([request("x"), request(digits(1, 2000))])
    with pytest.raises(ModelError, match="stopped"):
        kev.decide("x", QUESTIONS)


@pytest.mark.skipif(mx.metal.is_available(), reason="a GPU takes blocks of queries too large to show it at this size")
def test_a_long_state_takes_little_more_memory_than_its_keys_and_values():
    kev = golden.load("qwen2-lora", pass_tokens=512)

    def peak(tokens):
        on_mlx_thread(lambda: (kev.engine.cache.clear(), mx.synchronize(), mx.reset_peak_memory()))
        kev.decide(digits(tokens, tokens), QUESTIONS)
        return mx.get_peak_memory()

    short, long = peak(2500), peak(5000)
    assert long - short < 2 * kev.engine.cache.nbytes
