"""The whole model through the Python interface."""

import asyncio
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kev_mlx
from kev_mlx.settings import VARIABLES
from tests.support import golden

WORDS = st.sampled_from(["late", "parcel", "refund", "twice", "7", ".", "\n", "ผม"])
TEXTS = st.lists(WORDS, max_size=12).map(" ".join)
QUESTIONS = st.fixed_dictionaries(
    {"type": st.just("score"), "instructions": TEXTS, "criteria": st.lists(TEXTS, min_size=2, max_size=3)}
)
TICKET = golden.cases("qwen35-lora")["mixed-three-types"]["request"]
uncached = cache(lambda name: golden.load(name, cache_mb=0))


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_probabilities_are_upstreams(name, monkeypatch):
    default = golden.load(name)
    for case in golden.cases(name).values():
        if case["path"] in ("/v1/systemone", "/v1/systemone/separate"):
            with monkeypatch.context() as patch:
                for variable, value in case["env"].items():
                    patch.setenv(variable, value)
                kev = golden.load(name) if case["env"] else default
            [found] = golden.probabilities(kev, golden.request_of(case))
            np.testing.assert_allclose(found, golden.recorded_probabilities(case), atol=1e-4, err_msg=case["name"])


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
@settings(max_examples=6)
@given(state=TEXTS, other_state=TEXTS, question=QUESTIONS, others=st.lists(QUESTIONS, min_size=1, max_size=3))
def test_an_answer_is_the_same_alone_among_others_reordered_and_batched(name, state, other_state, question, others):
    kev, count, others = uncached(name), len(question["criteria"]), {str(i): q for i, q in enumerate(others)}
    [alone] = golden.probabilities(kev, {"state": state, "questions": {"q": question}})
    [first] = golden.probabilities(kev, {"state": state, "questions": {"q": question, **others}})
    strangers = {"state": other_state, "questions": others}
    _, last, _ = golden.probabilities(kev, strangers, {"state": state, "questions": {**others, "q": question}}, TICKET)
    np.testing.assert_allclose(first[:count], alone, atol=1e-4)
    np.testing.assert_allclose(last[-count:], alone, atol=1e-4)


def test_orders_average_the_permuted_answers_in_one_pass():
    kev, team = golden.load(), TICKET["questions"]["team"]
    options = list(team["criteria"].items())
    rotations = [team | {"criteria": dict(options[turn:] + options[:turn])} for turn in range(3)]
    singles = [kev.decide(TICKET["state"], {"team": q}).answers["team"].probabilities for q in rotations]
    passes = kev.engine.stats.passes
    averaged = kev.decide(TICKET["state"], TICKET["questions"], orders=3).answers["team"].probabilities
    assert kev.engine.stats.passes == passes + 1
    assert list(averaged) == list(team["criteria"])
    assert averaged == pytest.approx({name: np.mean([s[name] for s in singles]) for name in averaged}, abs=2e-4)


def test_threads_and_asyncio_get_their_own_answers():
    kev, states = golden.load(), [f"ticket {number}" for number in range(12)]

    def urgency(response):
        return response.answers["urgent"].noul

    async def gather():
        blocking = kev.decide(states[0], TICKET["questions"])
        return [blocking, *await asyncio.gather(*(kev.decide_async(s, TICKET["questions"]) for s in states[1:]))]

    expected = [urgency(kev.decide(state, TICKET["questions"])) for state in states]
    with ThreadPoolExecutor(6) as pool:
        threaded = list(pool.map(lambda state: kev.decide(state, TICKET["questions"]), states))
    for responses in (threaded, asyncio.run(gather()), kev.decide_many(TICKET | {"state": s} for s in states)):
        assert list(map(urgency, responses)) == pytest.approx(expected, abs=2e-4)


def test_a_thread_that_outlives_the_main_one_is_answered_without_heavy_imports():
    script = f"""
import sys, threading, kev_mlx
kev = kev_mlx.load({str(golden.checkpoint_folder("qwen3-lora"))!r}, base={str(golden.base_folder("qwen3-lora"))!r})
def late():
    threading.main_thread().join()
    print(list(kev.decide("x", {{"q": {{"type": "noul"}}}}).answers), {{"torch", "mlx_lm"}} & set(sys.modules))
threading.Thread(target=late).start()
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=300)
    assert (result.returncode, result.stdout) == (0, "['q'] set()\n"), result.stderr


def test_decide_many_says_which_request_is_bad_and_runs_none():
    kev = golden.load()
    with pytest.raises(kev_mlx.RequestError, match="index 1"):
        kev.decide_many([TICKET, {"state": "x"}])
    assert kev.engine.stats.passes == 0


@pytest.mark.parametrize("variable", VARIABLES.values())
def test_a_bad_variable_is_refused_by_name(variable, monkeypatch):
    monkeypatch.setenv(variable, "-2")
    with pytest.raises(kev_mlx.KevError, match=f"{variable} cannot be '-2'"):
        kev_mlx.load("demo")
