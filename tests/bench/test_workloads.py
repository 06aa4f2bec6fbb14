from itertools import islice

import pytest
from tokenizers import Tokenizer

from kev_bench.model import word_tokenizer
from kev_bench.workloads import WORKLOADS, calls_of
from kev_convert.store.releases import DEMO_FOLDER
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.protocol.render import render_question
from kev_mlx.protocol.request import Request
from tests.support.golden import checkpoint_folder

TOKENIZERS = {
    "random": word_tokenizer(4096),
    "demo": Tokenizer.from_file(str(DEMO_FOLDER / "tokenizer.json")),
    "trained": Tokenizer.from_file(str(checkpoint_folder("qwen35-lora") / "tokenizer.json")),
}


def prompts(workload, tokenizer, calls, vary=False):
    def encode(request):
        questions = Request.parse(request).questions
        return Encoder(tokenizer).encode(request["state"], {n: render_question(n, q) for n, q in questions.items()})

    return [list(map(encode, call)) for call in islice(calls_of(workload, tokenizer, vary), calls)]


@pytest.mark.parametrize("tokenizer", TOKENIZERS)
@pytest.mark.parametrize(
    ("workload", "requests", "state", "questions", "tokens"),
    [
        ("ticket", 1, 25, 3, 100),
        ("standard", 1, 230, 5, 350),
        ("uneven", 1, 230, 5, 350),
        ("repeat", 1, 230, 5, 350),
        ("document", 1, 8000, 5, 8120),
        ("transcript", 1, 2000, 3, 2072),
        ("crowd", 32, 25, 3, 100),
    ],
)
def test_lengths_are_exact(tokenizer, workload, requests, state, questions, tokens):
    [call] = prompts(workload, TOKENIZERS[tokenizer], 1)
    assert [(len(p.state), len(p.branches), p.tokens) for p in call] == [(state, questions, tokens)] * requests


def test_rules_are_yes_no_questions_of_unequal_length():
    [[prompt]] = prompts("rules", TOKENIZERS["random"], 1)
    assert len(prompt.state) == 1000
    assert [len(branch.readouts) for branch in prompt.branches] == [3] * 64
    assert len({len(branch.tokens) for branch in prompt.branches}) == 8


@pytest.mark.parametrize("workload", ["ticket", "standard", "repeat"])
def test_timed_calls_vary_in_length_around_the_nominal_one(workload):
    [[nominal]] = prompts(workload, TOKENIZERS["random"], 1)
    lengths = [prompt.tokens for [prompt] in prompts(workload, TOKENIZERS["random"], 6, vary=True)]
    assert len(set(lengths)) > 2 and all(abs(length / nominal.tokens - 1) < 0.05 for length in lengths)


@pytest.mark.parametrize("workload", [name for name in WORKLOADS if name != "retry"])
def test_calls_are_seeded_and_new_where_they_should_be(workload):
    first, second = (list(islice(calls_of(workload, TOKENIZERS["random"]), 3)) for _ in range(2))
    assert first == second
    requests = [request for call in first for request in call]
    assert len({str(request["questions"]) for request in requests}) == len(requests)
    assert len({request["state"][:40] for request in requests}) == (1 if WORKLOADS[workload].primed else len(requests))


@pytest.mark.parametrize(("workload", "growth"), [("repeat", 0), ("transcript", 100)])
def test_a_primed_state_is_continued(workload, growth):
    [before], [after] = prompts(workload, TOKENIZERS["trained"], 2)
    assert after.state.tobytes().startswith(before.state.tobytes())
    assert len(after.state) - len(before.state) == growth
