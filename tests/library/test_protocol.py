import json
from dataclasses import dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from itertools import permutations

import numpy as np
import pytest
import typesafe_sdk
from hypothesis import example, given
from hypothesis import strategies as st
from pydantic import BaseModel
from tokenizers import Tokenizer

from kev_mlx import RequestError
from kev_mlx.protocol import encoder as limits
from kev_mlx.protocol import pieces
from kev_mlx.protocol.dates import with_date_facts
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.protocol.orders import balanced_orders, shuffled_orders
from kev_mlx.protocol.render import RenderedQuestion, render, render_questions
from kev_mlx.protocol.request import PermuteRequest, Request
from kev_mlx.protocol.response import answer
from tests.support import golden

NOUL = {"q": {"type": "noul"}}


def tokenizer(name="qwen35-lora"):
    return Tokenizer.from_file(str(golden.checkpoint_folder(name) / "tokenizer.json"))


def rendered(request):
    return render_questions(Request.parse(request).questions)


def encode(state, questions=NOUL, **options):
    request = Request.parse({"state": state, "questions": questions})
    return Encoder(tokenizer(), **options).encode(request.state, render_questions(request.questions))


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
        ("[-0, 1E2, 1e16, 0.00001, true, Infinity]", "- 0\n- 100.0\n- 1e+16\n- 1e-05\n- True\n- inf"),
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
def test_recorded_probabilities_give_upstreams_answers_but_for_the_total(name):
    for case in single_pass_cases(name):
        request, branches = golden.request_of(case), case["passes"][0]["branches"]
        for (key, question), branch in zip(rendered(request).items(), branches, strict=True):
            asked, recorded = request["questions"][key], case["response"]["answers"][key]
            ours = answer(question, branch["probabilities"], asked.get("criteria") or ()).model_dump()
            expected = golden.with_our_differences(recorded, ours, asked)
            if round(sum(recorded.get("probabilities", {"": 1}).values()), 6) != 1:
                assert ours["probabilities"] == pytest.approx(recorded["probabilities"], abs=1.0001e-4)
                expected["probabilities"] = ours["probabilities"]
            assert json.dumps(ours) == json.dumps(expected)


@given(st.lists(st.floats(0, 1), min_size=1, max_size=255).filter(any))
@example([1, 1, 1])
@example([1] * 255)
def test_probabilities_total_one_and_the_score_is_their_mean(weights):
    exact, keys = [weight / sum(weights) for weight in weights], [str(level) for level in range(len(weights))]
    score, choice = (answer(RenderedQuestion(kind, "", keys, keys), exact) for kind in ("score", "choice"))
    sent = list(score.probabilities.values())
    assert sum(sent) == pytest.approx(1, abs=1e-9)
    assert sent == pytest.approx(exact, abs=1e-4)
    assert score.score == pytest.approx(sum(level * p for level, p in enumerate(sent)), abs=1e-9)
    assert choice.probabilities == score.probabilities
    assert choice.probabilities[choice.choice] == max(sent)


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
        ("SECRET", {"q": {"type": "score", "criteria": {"SECRET": 1}}}, "criteria: The levels must be an array"),
        ("SECRET", {"q": {"type": "score", "criteria": {"SECRET", "b"}}}, "criteria: The levels must be an array"),
        ("SECRET", {str(index): NOUL["q"] for index in range(10_001)}, "10,001 questions"),
        ("SECRET", {"q": {"type": "score", "criteria": "SECRET,high"}}, "criteria: The levels must be an array"),
        ("SECRET", {"q": {"type": "noul", "instruction": "SECRET"}}, "'instruction'. Did you mean 'instructions'"),
        ("SECRET", {"q": {"type": "noul", "Question": "SECRET"}}, "'Question'. Did you mean 'instructions'"),
        ("SECRET", {"q": {"type": "noul", "critera": {"true": "SECRET"}}}, "'critera'. Did you mean 'criteria'"),
        ("SECRET", {"q": {"type": "choice", "options": {"SECRET": None}}}, "'options'. Did you mean 'criteria'"),
        ("SECRET", {"q": {"type": "noul", "criteria": {"yes": "SECRET"}}}, "criteria: .* under 'true' and 'false'"),
        (float("nan"), NOUL, "state: NaN"),
        ({"subject": "SECRET", "notes": [np.float32("nan")]}, NOUL, "state: NaN"),
        ([np.datetime64("NaT")], NOUL, "state: NaN"),
        ("SECRET", {"q": {"type": "choice", "criteria": {"a": float("nan")}}}, "criteria.a: NaN"),
        ({"SECRET", "b"}, NOUL, "state: Kev reads text and JSON values, not set"),
        ([object()], NOUL, "state: Kev reads text and JSON values, not object"),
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
    with pytest.raises(RequestError, match=r"at least 8,193 tokens"):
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


def test_distinct_orders_are_all_of_them_when_there_are_few():
    assert sorted(shuffled_orders(3, 8, seed=0, distinct=True)) == list(map(list, permutations(range(3))))
    orders = shuffled_orders(4, 20, seed=0, distinct=True)
    assert (orders[0], len({tuple(order) for order in orders})) == ([0, 1, 2, 3], 20)


def test_a_misspelt_field_is_refused_at_every_level_and_other_unknown_ones_are_ignored():
    request = {"state": "x", "questions": {"q": {"type": "noul", "instructions": "y", "weight": 2, "text": "z"}}}
    assert Request.parse(request | {"user": "u", "keep_alive": 5, "image": None}).questions["q"].instructions == "y"
    with pytest.raises(RequestError, match=r"'modle'\. Did you mean 'model'"):
        Request.parse(request | {"modle": "4b"})
    with pytest.raises(RequestError, match=r"'n_perms'\. Did you mean 'n_perm'"):
        PermuteRequest.parse({"request": request, "question": "q", "n_perms": 3})


def test_descriptions_that_upstream_drops_are_refused():
    with pytest.raises(RequestError, match=r"stray_keys.*under 'true' and 'false'"):
        Request.parse(golden.recorded_cases("qwen35-lora")["noul-criteria"]["request"])


def test_half_an_emoji_reads_as_the_replacement_character():
    def request(half):
        return {
            "state": {half: [half]},
            "questions": {"q": {"type": "score", "instructions": half, "criteria": [half]}},
        }

    assert Request.parse(request("Great \ud83d")) == Request.parse(request("Great \ufffd"))


def test_python_objects_read_as_the_json_that_they_stand_for():
    class Plan(Enum):
        PRO = "pro"

    class Customer(BaseModel):
        plan: Plan
        since: date

    @dataclass
    class Order:
        customer: Customer
        total: Decimal
        weight: np.float32

    state = {
        "order": Order(Customer(plan=Plan.PRO, since=date(2024, 5, 1)), Decimal("9.50"), np.float32(0.1)),
        Plan.PRO: (np.int64(3), np.bool_(True), np.str_("s"), np.array([0.1, 2], np.float32)),
        7: [datetime(2024, 5, 1, 9, 30), np.datetime64("2024-05-02")],
    }
    expected = {
        "order": {"customer": {"plan": "pro", "since": "2024-05-01"}, "total": "9.50", "weight": 0.1},
        "pro": [3, True, "s", [0.1, 2.0]],
        "7": ["2024-05-01T09:30:00", "2024-05-02"],
    }
    assert json.dumps(Request.parse({"state": state, "questions": NOUL}).state) == json.dumps(expected)


@pytest.mark.parametrize("inner", [{"a", "b"}, frozenset("ab"), b"ab"])
def test_a_set_or_bytes_inside_an_object_is_refused(inner):
    @dataclass
    class Ticket:
        tags: object

    class Model(BaseModel):
        tags: object

    for state in (Ticket(inner), Model(tags=[inner]), Model(tags={"first": Ticket(inner)})):
        with pytest.raises(RequestError, match=f"state: .* not {type(inner).__name__} objects"):
            Request.parse({"state": state, "questions": NOUL})


def test_an_object_that_holds_itself_is_refused():
    @dataclass
    class Thread:
        replies: list

    (state := Thread([])).replies.append(state)
    with pytest.raises(RequestError, match="state: "):
        Request.parse({"state": state, "questions": NOUL})


FRAGMENTS = [
    "a",
    "The",
    " ",
    "  ",
    "\n",
    "7",
    "42",
    ",",
    ".",
    "'s",
    "_",
    "e\u0301",
    "\u0301",
    "ผม",
    "好。",
    "😀",
    "<think>",
]


@given(st.lists(st.sampled_from(FRAGMENTS), max_size=60).map("".join))
def test_text_in_pieces_has_the_tokens_of_the_whole(text):
    encoder = Encoder(tokenizer())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pieces, "PIECE", 1)
        assert [token for piece in pieces.pieces(text) for token in encoder.tokenize(piece)] == encoder.tokenize(text)
    written = json.dumps({text: 0.25, "long": text * 20})
    assert encoder.count_tokens(written) == len(encoder.tokenize(written))


def test_the_tokenizer_never_gets_more_than_a_piece(monkeypatch):
    """It takes hundreds of bytes for each token, so a 4 MiB text at once would take a gigabyte."""
    lengths, tokenize = [], limits._tokenize
    monkeypatch.setattr(pieces, "LONGEST_PIECE", 10_000)
    monkeypatch.setattr(limits, "_tokenize", lambda *args: lengths.append(len(args[1])) or tokenize(*args))
    assert encode("~" * 70_000, truncate_states=True).state_tokens_sent == 70_001
    assert Encoder(tokenizer()).count_tokens("~" * 70_000) == 70_000
    assert max(lengths) == 10_000


def test_validation_stops_at_the_first_bad_value():
    nan = float("nan")
    for question in (
        {"type": "score", "criteria": [nan] * 9},
        {"type": "choice", "criteria": dict.fromkeys("ab", nan)},
    ):
        with pytest.raises(RequestError) as error:
            Request.parse({"state": "", "questions": dict.fromkeys("xyz", question)})
        assert len(error.value.problems) == 1
