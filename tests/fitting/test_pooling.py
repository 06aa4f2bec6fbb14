"""A state's means are the same however the engine comes by them."""

from dataclasses import replace
from random import Random

import numpy as np
import pytest

from kev_kernels.tree import Segment, Tree
from kev_mlx.engine import on_mlx_thread
from kev_mlx.protocol.encoder import Pooling
from tests.fitting.material import QUESTIONS
from tests.support import golden

FULL, SHALLOW = Pooling((0, 1, 2)), Pooling((0, 1), state_only=True)
PREAMBLE = "".join(Random(0).choices("0123456789", k=100))
MODELS = pytest.mark.parametrize("name", ["qwen35-lora", "qwen3-lora"])


def prompt(kev, state, pooling):
    return replace(kev.prepare({"state": state, "questions": QUESTIONS}).prompt, pooling=pooling)


def checked(kev, *requests):
    """The outcomes of (state, pooling) pairs queued together, held to the backbone on each state alone."""
    prompts = [prompt(kev, *request) for request in requests]
    outcomes = [future.result() for future in kev.engine.submit(prompts)]
    for each, outcome in zip(prompts, outcomes, strict=True):
        assert len(outcome.logits) == (0 if each.pooling.state_only else len(QUESTIONS))
        if each.pooling.depths:
            np.testing.assert_allclose(
                outcome.state_means, on_mlx_thread(lambda each=each: means(kev, each)), atol=1e-4
            )
    return outcomes


def means(kev, prompt):
    hidden = kev.engine.runner.backbone(
        Tree([Segment(prompt.state, readouts=[0])]), hidden_after=prompt.pooling.depths
    ).hidden
    return [np.array(hidden[depth])[1:].sum(0) / max(1, len(prompt.state) - 1) for depth in prompt.pooling.depths]


@MODELS
@pytest.mark.parametrize("pass_tokens", [40, 512])
def test_mixed_and_cut_into_passes(name, pass_tokens):
    kev = golden.load(name, pass_tokens=pass_tokens)
    states = "", "short", PREAMBLE + "a", PREAMBLE + "b"
    outcomes = checked(kev, *((state, pooling) for state in states for pooling in (SHALLOW, Pooling(), FULL)))
    for plain, pooled in zip(outcomes[1::3], outcomes[2::3], strict=True):
        np.testing.assert_allclose(np.concatenate(pooled.logits), np.concatenate(plain.logits), atol=1e-4)


@MODELS
def test_a_prefix_serves_only_passes_that_it_holds_enough_for(name):
    kev = golden.load(name)

    def cached(ending, pooling):
        return checked(kev, (PREAMBLE + ending, pooling))[0].cached_tokens

    assert [cached("", SHALLOW), cached("", SHALLOW), cached("a", SHALLOW)] == [0, 101, 101]
    assert [cached("", Pooling()), cached("", FULL), cached("", FULL)] == [0, 0, 101]
    assert [cached("b", SHALLOW), cached("c", FULL), cached("d", Pooling())] == [101, 101, 101]


def test_shallow_rows_share_a_pass_and_compute_no_question():
    kev = golden.load()
    checked(kev, *((str(number), SHALLOW) for number in range(100, 150)))
    assert (kev.engine.stats.passes, kev.engine.stats.rows) == (1, 50 * 4)


def test_a_repeated_state_is_pooled_once():
    kev = golden.load(remembered_answers=100)
    checked(kev, ("123", SHALLOW), ("123", SHALLOW))
    checked(kev, ("123", SHALLOW))
    assert kev.engine.stats.rows == 4


def test_a_thousand_states_that_each_continue_the_one_before_share_a_pass():
    kev = golden.load(pass_tokens=1024, cache_mb=0)
    whole = prompt(kev, PREAMBLE * 11, Pooling((0,), state_only=True))
    prompts = [replace(whole, state=whole.state[:length]) for length in range(1, 1025)]
    last = kev.engine.submit(prompts)[-1].result()
    np.testing.assert_allclose(last.state_means, on_mlx_thread(lambda: means(kev, prompts[-1])), atol=1e-4)
    assert (kev.engine.stats.passes, kev.engine.stats.rows) == (1, 1024)
