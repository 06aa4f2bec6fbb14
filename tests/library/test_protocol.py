import json

import pytest
import typesafe_sdk
from tokenizers import Tokenizer

from kev_mlx import RequestError
from kev_mlx.protocol import encoder as limits
from kev_mlx.protocol.dates import with_date_facts
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.protocol.orders import balanced_orders, shuffled_orders
from kev_mlx.protocol.render import RenderedQuestion, render, render_question
from kev_mlx.protocol.request import Request
from kev_mlx.protocol.response import answer
from tests.support import golden

NOUL = {"q": {"type": "noul"}}


def tokenizer(name="qwen35-lora"):
    return Tokenizer.from_file(str(golden.checkpoint_folder(name) / "tokenizer.json"))


def rendered(request):
    return {name: render_question(name, question) for name, question in Request.parse(request).questions.items()}


def encode(state, questions=NOUL, **options):
    return Encoder(tokenizer(), **options).encode(state, rendered({"state": state, "questions": questions}))


def single_pass_cases(name):
    return [case for case in golden.cases(name).values() if case["path"] == "/v1/systemone"]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ('{"a": null}', "a: "),
        ('{"a": {}, "b": 1}', "a:\n\nb: 1"),
        ('{"a": {"b": "l1\\nl2"}}', "a:\n  b: l1\nl2"),
        ('{"a": [{"b": [1]}]}', "a:\n  - b:\n      - 1"),
        ("[[], {}]", "- \n- "),
        ('["x", ["y", ["z"]]]', "- x\n- - y\n  - - z"),
        ('[" x"]', "- x"),
        ('["a\\r\\nb\\r"]', "- a\r\nb\r"),
        ("[-0, 1E2, 1e16, 0.00001, true, NaN]", "- 0\n- 100.0\n- 1e+16\n- 1e-05\n- True\n- nan"),
    ],
)
def test_json_values_render_as_in_training(value, text):
    assert render(json.loads(value), ()) == text


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_texts_and_tokens_are_upstreams(name):
    for case in single_pass_cases(name):
        request, [recorded] = golden.request_of(case), case["passes"]
        encoder, questions = Encoder(tokenizer(name), date_facts="KEV_DATE_FACTS" in case["env"]), rendered(request)
        prompt = encoder.encode(request["state"], questions)
        assert encoder.state_text(request["state"]) == recorded["state_text"]
        assert prompt.state.tolist() == recorded["state_ids"]
        for question, branch, expected in zip(questions.values(), prompt.branches, recorded["branches"], strict=True):
            assert (question.instruction, question.options) == (expected["instruction_text"], expected["option_texts"])
            assert branch.tokens.tolist() == expected["ids"]
            assert branch.readouts == [*expected["option_rows"], expected["decide_row"]]


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
def test_recorded_probabilities_give_upstreams_answers_to_the_letter(name):
    for case in single_pass_cases(name):
        questions, branches = rendered(golden.request_of(case)), case["passes"][0]["branches"]
        answers = {
            key: answer(question, branch["probabilities"]).model_dump()
            for (key, question), branch in zip(questions.items(), branches, strict=True)
        }
        assert json.dumps(answers) == json.dumps(case["response"]["answers"])


def test_confidence_examples():
    three = ("", ["0", "1", "2"], ["a", "b", "c"])
    assert answer(RenderedQuestion("choice", *three), [0.5, 0.3, 0.2]).confidence == 0.25
    score = answer(RenderedQuestion("score", *three), [0, 0.56, 0.44])
    assert (score.score, score.confidence) == (1.44, 0.34)


def test_date_facts_skip_impossible_and_repeated_dates():
    state = ["Signed January 05, 2025", "2026-02-30, Jul 4, 2026, January 05, 2025", {"ends": "2025-01-04"}]
    facts = with_date_facts(state, render(state, ()))[-1]
    assert facts == {"date_facts": "2025-01-04 is 1 day before January 05, 2025."}


def test_the_sdks_question_objects_read_as_their_dicts():
    objects = {
        "a": typesafe_sdk.Noul(instructions="x", criteria={"true": "t"}),
        "b": typesafe_sdk.Choice(criteria={"p": None, "q": {"r": [1]}}),
        "c": typesafe_sdk.Score(instructions=["y"], criteria=("low", "high")),
    }
    dicts = {name: question.model_dump() for name, question in objects.items()}
    assert rendered({"state": "", "questions": objects}) == rendered({"state": "", "questions": dicts})


@pytest.mark.parametrize(
    ("state", "questions", "cause"),
    [
        ("SECRET", {"q": {"type": "SECRET"}}, "questions.q: A question's type must be"),
        ("SECRET", {"q": {"type": ["SECRET"]}}, "questions.q: A question's type must be"),
        ("SECRET", {"q": typesafe_sdk.Box(instructions="SECRET")}, "questions.q: A box question"),
        ("SECRET", {"q": "SECRET"}, "questions.q: A question must be an object"),
        ("SECRET", {"q": {"type": "score", "criteria": {"SECRET": 1}}}, "criteria: .* Sequence"),
        ("SECRET", {"q": {"type": "score", "criteria": {"SECRET", "b"}}}, "criteria: .* Sequence"),
        ("SECRET", {str(index): NOUL["q"] for index in range(10_001)}, "10,001 questions"),
        ("SECRET\ud800", NOUL, "state: The text holds a lone surrogate"),
        ("SECRET", {"q": {"type": "noul", "instructions": "\ud800"}}, "questions.q: The text holds a lone surrogate"),
        ({"a": b"SECRET"}, NOUL, "state: Kev reads text and JSON values, not bytes"),
        (json.loads("[" * 32 + "0," * 200_000 + "0" + "]" * 32), NOUL, "state: .* 8,388,608 characters"),
        (json.loads("[" * 33 + "]" * 33), NOUL, "state: Nested deeper than the limit of 32"),
    ],
    ids=lambda value: "",
)
def test_a_bad_request_names_the_cause_and_not_the_text(state, questions, cause):
    with pytest.raises(RequestError, match=cause) as error:
        encode(state, questions)
    assert "SECRET" not in str(error.value)


def test_limits_are_inclusive():  # each digit is one token
    assert len(encode("7" * 65_535).state) == 65_536
    with pytest.raises(RequestError, match=r"65,537 tokens, over the 65,536-token limit.*KEV_TRUNCATE_STATES=1"):
        encode("7" * 65_536)
    question = {"type": "choice", "instructions": "7" * 73_722, "criteria": {"7": None}}
    assert encode("", {"q": question}).tokens == 73_728
    with pytest.raises(RequestError, match="73,728-token limit"):
        encode("7", {"q": question})


def test_truncation_keeps_the_start_and_counts_the_whole():
    prompt = encode("1" + "7" * 70_000, truncate_states=True)
    assert prompt.state.tolist() == encode("1" + "7" * 65_534).state.tolist()
    assert prompt.state_tokens_sent == 70_002


def test_a_huge_state_is_refused_without_tokenizing_it_all(monkeypatch):
    monkeypatch.setattr(limits, "MAX_STATE_TOKENS", 1000)
    with pytest.raises(RequestError, match=r"at least 7,\d\d\d tokens"):
        encode("7" * 10_000_000)


def test_all_questions_together_have_a_limit(monkeypatch):
    monkeypatch.setattr(limits, "MAX_REQUEST_TOKENS", 100)
    with pytest.raises(RequestError, match="over the 100-token limit"):
        encode("", {str(index): NOUL["q"] for index in range(20)})


def test_balanced_orders_differ_and_show_each_option_in_each_place():
    assert balanced_orders(4, 2) == [[0, 1, 2, 3], [2, 3, 0, 1]]
    assert balanced_orders(2, 8) == [[0, 1], [1, 0]]
    assert balanced_orders(1, 8) == [[0]]
    orders = balanced_orders(4, 64)
    assert len({tuple(order) for order in orders}) == 8
    assert all(sorted(place) == [0, 0, 1, 1, 2, 2, 3, 3] for place in zip(*orders, strict=True))


def test_shuffled_orders_are_upstreams():
    assert shuffled_orders(4, 3, seed=0) == [[0, 1, 2, 3], [2, 0, 1, 3], [0, 1, 3, 2]]
