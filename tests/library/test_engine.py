"""Caching, chunking and recovery change what is computed, and never an answer."""

from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import cache
from random import Random
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kev_kernels.ops import OPS
from kev_mlx.engine import on_mlx_thread
from kev_mlx.engine.runner import PassResult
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


def all_rows_for(kev, name, *requests):
    """Check the answers against one uncached pass each, and return how many rows they took."""
    before = kev.engine.stats.rows
    for found, each in zip(golden.probabilities(kev, *requests), requests, strict=True):
        np.testing.assert_allclose(found, golden.probabilities(cold(name), each)[0], atol=1e-4)
    return kev.engine.stats.rows - before


def rows_for(kev, name, *requests):
    """Those of the states alone."""
    prompts = [kev.prepare(each).prompt for each in requests]
    return all_rows_for(kev, name, *requests) - sum(prompt.tokens - len(prompt.state) for prompt in prompts)


@pytest.mark.parametrize("name", MODELS)
def test_states_that_share_a_start_reuse_it(name):
    kev, a, b, c = golden.load(name), digits(1, 95), "1" + digits(2, 53), "2" + digits(3, 63)
    assert [rows_for(kev, name, request(state)) for state in (a + b, a + c, a, a + b)] == [150, 160, 0, 0]


@pytest.mark.parametrize("together", [False, True])
def test_from_the_third_ticket_a_preamble_is_not_computed_again(together):
    kev = golden.load(MODELS[0], pass_tokens=1024)
    tickets = [request(digits(0, 895) + str(n) + digits(n, 24)) for n in range(5)]
    groups = [tickets] if together else [[ticket] for ticket in tickets]
    assert sum(rows_for(kev, MODELS[0], *group) for group in groups) == 2 * 921 + 3 * 25


def test_a_preamble_of_many_chunks_is_kept_though_later_snapshots_follow_it():
    kev = golden.load(MODELS[0], pass_tokens=64)
    tickets = [request(digits(0, 207) + str(n) + digits(n, 199)) for n in range(4)]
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
    kev, events = golden.load("qwen35-lora", route=OPS), []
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
    on_mlx_thread(lambda: futures.extend(kev.engine.submit([kev.prepare(long).prompt])))
    with pytest.raises(CancelledError):
        futures[0].result()
    assert rows_for(kev, MODELS[0], long) == 400 - 3 * 64
    assert (kev.engine.queued_requests, kev.engine.queued_tokens) == (0, 0)


def test_a_full_queue_refuses_but_huge_requests_do_not_fill_it():
    kev = golden.load(MODELS[0])
    ticket, huge = (kev.prepare(request(state)).prompt for state in ("x", digits(1, 900)))

    def admitted(prompt):
        with suppress(BusyError):
            return kev.engine.submit([prompt], queue_limit=12 * ticket.tokens)[0]

    futures = on_mlx_thread(lambda: [admitted(prompt) for prompt in [huge] * 5 + [ticket] * 3])  # no pass can run
    assert [future is not None for future in futures] == [True] * 3 + [False] * 2 + [True] * 2 + [False]
    assert [len(future.result().logits) for future in futures if future] == [3] * 5
    assert len(admitted(ticket).result().logits) == 3


def test_a_guess_at_another_callers_text_is_not_confirmed_token_by_token():
    secret = digits(1, 99)

    def work_for(guess):
        kev = golden.load(MODELS[0])
        kev.decide(secret, QUESTIONS)
        results = [kev.run([kev.prepare(request(secret[:51] + guess + tail))])[0] for tail in ("a", "b")]
        return [result.outcome.cached_tokens for result in results], kev.engine.stats.rows

    right = work_for(secret[51])
    assert right == work_for(str((int(secret[51]) + 1) % 10))
    assert right[0] == [0, 48]


def rules(count, preamble=39):
    return {
        str(n): {"type": "noul", "instructions": f"{digits(0, preamble)}{n:02}{digits(n, n % 7)}"} for n in range(count)
    }


def alone(name, state, questions, **options):
    """Each branch in a pass of its own, where it can share nothing."""
    prompt = cold(name).prepare(request(state, questions), **options).prompt
    singles = [replace(prompt, branches=[branch]) for branch in prompt.branches]
    return np.concatenate([cold(name).engine.submit([single])[0].result().logits[0] for single in singles])


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("pass_tokens", [23, 1024])
def test_questions_that_begin_alike_share_their_beginning(name, pass_tokens):
    kev, questions = golden.load(name, pass_tokens=pass_tokens), rules(10)
    [result] = kev.run([kev.prepare(request("x", questions))])
    np.testing.assert_allclose(np.concatenate(result.outcome.logits), alone(name, "x", questions), atol=1e-4)
    assert kev.engine.stats.rows == result.prepared.prompt.tokens - 9 * 41  # QUESTION, the preamble and a 0


@pytest.mark.parametrize("pass_tokens", [7, 50, 1024])
def test_option_orders_share_their_instruction_after_a_shared_preamble(pass_tokens):
    kev, choice = golden.load(MODELS[0], pass_tokens=pass_tokens), {"type": "choice", "criteria": dict.fromkeys("123")}
    questions = {n: choice | {"instructions": digits(0, 19) + n + digits(n, 10)} for n in "12"}
    [result] = kev.run([kev.prepare(request("x", questions), orders=3)])
    expected = alone(MODELS[0], "x", questions, orders=3)
    np.testing.assert_allclose(np.concatenate(result.outcome.logits), expected, atol=1e-4)
    assert kev.engine.stats.rows == 2 + 20 + 2 * 12 + 6 * 9


@pytest.mark.parametrize("pass_tokens", [16, 1024])
def test_a_question_is_answered_once_for_a_state(pass_tokens):
    kev, first = golden.load(MODELS[0], remembered_answers=100, pass_tokens=pass_tokens), request(digits(1, 40))
    tokens = kev.prepare(first).prompt.tokens
    twins = request(first["state"], QUESTIONS | {"again": QUESTIONS["team"]})
    assert all_rows_for(kev, MODELS[0], twins) == tokens
    on_mlx_thread(kev.engine.cache.clear)
    assert all_rows_for(kev, MODELS[0], first, twins) == 0
    assert kev.run([kev.prepare(first)])[0].outcome.cached_tokens == 41
    assert all_rows_for(kev, MODELS[0], request(digits(2, 40))) == tokens


def test_duplicates_in_one_pass_are_computed_once_with_nothing_remembered():
    kev, ticket = golden.load(MODELS[0], cache_mb=0, remembered_answers=100), request("x")
    assert [all_rows_for(kev, MODELS[0], *[ticket] * 50) for _ in range(2)] == [kev.prepare(ticket).prompt.tokens] * 2


def test_remembered_answers_are_bounded():
    kev = golden.load(MODELS[0], remembered_answers=6)
    assert [all_rows_for(kev, MODELS[0], request(state)) > 0 for state in "abacab"] == [1, 1, 0, 1, 0, 1]


def test_hidden_rows_come_with_the_logits_when_asked_for_even_if_those_are_remembered():
    kev = golden.load(MODELS[0], remembered_answers=100)
    prompt = kev.prepare(request("x")).prompt
    plain, asked = (kev.engine.submit([replace(prompt, wants_hidden=wanted)])[0].result() for wanted in (False, True))
    assert plain.hidden == []
    # The head is linear in the options' rows, so their mean gives the mean logit.
    means = on_mlx_thread(lambda: kev.engine.runner.logits(np.concatenate(asked.hidden), [1, 1, 1]))
    np.testing.assert_allclose(np.concatenate(means), [logits.mean() for logits in plain.logits], atol=1e-4)


@settings(max_examples=12)
@given(st.randoms(), st.integers(3, 80), st.integers(0, 8))
def test_overlapping_requests_get_the_answers_that_each_question_gets_alone(random, pass_tokens, remembered):
    kev = golden.load(MODELS[1], pass_tokens=pass_tokens, remembered_answers=remembered)
    texts = [digits(random.randrange(2), random.choice([0, 9, 20])) + digits(random.randrange(3), 10) for _ in range(5)]
    pool = [{"type": "noul", "instructions": text} for text in texts]
    asked = [(random.choice("xy"), dict(zip("abcd", random.choices(pool, k=4), strict=True))) for _ in range(3)]
    for each, result in zip(asked, kev.run([kev.prepare(request(*each)) for each in asked]), strict=True):
        np.testing.assert_allclose(np.concatenate(result.outcome.logits), alone(MODELS[1], *each), atol=1e-4)


def test_answers_do_not_wait_for_snapshots_and_survive_their_failure(monkeypatch):
    kev, answered = golden.load(MODELS[0]), []

    def overflow(result):
        answered.append(kev.engine.queued_requests == 0)
        raise OverflowError

    expected = golden.probabilities(cold(MODELS[0]), request(digits(1, 99)))
    on_mlx_thread(lambda: monkeypatch.setattr(PassResult, "snapshots", overflow))
    np.testing.assert_allclose(golden.probabilities(kev, request(digits(1, 99))), expected, atol=1e-4)
    assert on_mlx_thread(lambda: (answered, len(kev.engine.cache))) == ([True], 0)


def test_the_wait_for_a_chunks_snapshot_counts_as_model_time(monkeypatch):
    """A chunk has no read-outs, so a GPU is first waited for there."""
    kev, waits, snapshots = golden.load(MODELS[0], pass_tokens=100), [], PassResult.snapshots
    monkeypatch.setattr("kev_mlx.engine.engine.time", SimpleNamespace(perf_counter=lambda: len(waits)))
    monkeypatch.setattr(PassResult, "snapshots", lambda result: waits.append(1) or snapshots(result))
    assert kev.decide(digits(1, 299), {"q": {"type": "noul"}}).latency_ms == 3000


def failing(kev, monkeypatch, message, when):
    """Make the model raise as MLX would, on the trees that `when` picks."""
    backbone = kev.engine.runner.backbone

    def forward(tree, *arguments, **keywords):
        if when(tree):
            raise RuntimeError(message)
        return backbone(tree, *arguments, **keywords)

    forward.embed_tokens = backbone.embed_tokens
    monkeypatch.setattr(kev.engine.runner, "backbone", forward)


def test_a_failed_allocation_evicts_and_tries_again(monkeypatch):
    kev = golden.load(MODELS[0])
    kev.decide(digits(1, 99), QUESTIONS)
    failing(kev, monkeypatch, "[metal::malloc] Resource limit exceeded.", lambda tree: len(kev.engine.cache) > 0)
    assert rows_for(kev, MODELS[0], request("x")) == 2
    assert kev.engine.stats.oom_retries == 1


def test_a_failed_allocation_in_the_head_is_tried_again_too():
    kev = golden.load(MODELS[0])
    head = kev.engine.runner.head

    def fail_once(*_):
        kev.engine.runner.head = head
        raise RuntimeError("[metal::malloc] Resource limit exceeded.")

    kev.engine.runner.head = fail_once
    assert rows_for(kev, MODELS[0], request("x")) == 2
    assert kev.engine.stats.oom_retries == 1


def test_a_request_that_never_fits_fails_alone(monkeypatch):
    kev = golden.load(MODELS[0])
    failing(kev, monkeypatch, "[malloc] Unable to allocate 9 bytes.", lambda tree: len(tree.tokens) > 200)
    big, small = kev.engine.submit([kev.prepare(request(state)).prompt for state in (digits(1, 300), "x")])
    with pytest.raises(ModelError, match="Out of memory"):
        big.result()
    assert len(small.result().logits) == 3


def test_a_request_that_never_fits_gives_up_though_others_refill_the_cache(monkeypatch):
    kev = golden.load(MODELS[0], pass_tokens=256)
    failing(kev, monkeypatch, "[malloc] Unable to allocate 9 bytes.", lambda tree: len(tree.tokens) == 256)
    big, *small = kev.submit([kev.prepare(request(digits(n, 40 if n else 900))) for n in range(25)])
    with pytest.raises(ModelError, match="Out of memory"):
        big.result()
    assert all(future.result().probabilities for future in small)
    assert kev.engine.stats.oom_retries == 3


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
        return on_mlx_thread(mx.get_peak_memory)

    short, long = peak(2500), peak(5000)
    assert long - short < 2 * kev.engine.cache.nbytes
