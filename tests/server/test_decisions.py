"""OpenAI's format, through OpenAI's SDK."""

import json

import openai
import pytest

from tests.server.harness import ANSWER, KEY, client_of, state_of

DECISIONS = "/v1/decisions"
TEXT = "I was charged twice, and I am furious."
PREDICATE = {"type": "predicate", "instructions": "Is it urgent?"}
CHOICE = {
    "type": "choice",
    "name": "team",
    "instructions": "Which team?",
    "choices": [{"value": "billing", "description": "Money"}, {"value": "shipping"}],
}
SCORE = {
    "type": "score",
    "name": "mood",
    "instructions": "How upset?",
    "levels": [{"label": "calm"}, {"label": "angry", "description": "Shouting"}],
}
IMAGE = {"type": "input_image", "image_url": "data:image/png;base64,AA=="}
SECRET = "the-patient-is-called-Quince"


def sdk_of(server, key="unused"):
    return openai.OpenAI(
        base_url=f"{server.url}/v1", api_key=key, max_retries=0, timeout=60, _strict_response_validation=True
    )


@pytest.fixture(scope="module")
def sdk(server):
    with sdk_of(server) as sdk:
        yield sdk


def decide(sdk, **changes):
    return sdk.decisions.create(**{"model": "gpt-6-luna", "input": TEXT, "questions": [PREDICATE]} | changes)


def system_one(client, state, **questions):
    return client.post(ANSWER, json={"state": state, "questions": questions}).json()


def same(expected):
    return pytest.approx(expected, abs=1.0001e-4)  # one of the two may have its state from the cache


def test_answers_are_system_ones(sdk, client):
    decision = decide(sdk, questions=[PREDICATE, CHOICE, SCORE, PREDICATE])
    urgent = {"type": "noul", "instructions": "Is it urgent?"}
    team = {"type": "choice", "instructions": "Which team?", "criteria": {"billing": "Money", "shipping": None}}
    mood = {"type": "score", "instructions": "How upset?", "criteria": ["calm", "angry: Shouting"]}
    expected = system_one(client, TEXT, urgent=urgent, team=team, mood=mood, again=urgent)
    urgent, team, mood, _ = expected["answers"].values()

    predicate, choice, score, again = decision.answers
    assert [answer.name for answer in decision.answers] == [None, "team", "mood", None]
    assert [predicate.probability, again.probability] == same([urgent["noul"]] * 2)
    assert {option.value: option.probability for option in choice.probabilities} == same(team["probabilities"])
    assert (choice.choice, choice.confidence) == (team["choice"], same(team["confidence"]))
    assert [(level.value, level.label) for level in score.probabilities] == [(0, "calm"), (1, "angry")]
    assert [level.probability for level in score.probabilities] == same(list(mood["probabilities"].values()))
    assert [score.score, score.confidence] == same([mood["score"], mood["confidence"]])
    usage = decision.usage
    assert usage.input_tokens == expected["usage"]["input_tokens"] == usage.total_tokens - usage.output_tokens
    assert decision.model == "qwen2-lora" and len(decision._request_id) == 32


@pytest.mark.parametrize(
    ("values", "names"),
    [([True, False], ["true", "false"]), (["true", True, False], ["true", "true (boolean)", "false"])],
)
def test_boolean_choices_keep_their_type(sdk, client, values, names):
    [answer] = decide(sdk, questions=[CHOICE | {"choices": [{"value": value} for value in values]}]).answers
    question = {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(names)}
    expected = system_one(client, TEXT, q=question)["answers"]["q"]
    assert json.dumps([option.value for option in answer.probabilities]) == json.dumps(values)
    assert [option.probability for option in answer.probabilities] == same(list(expected["probabilities"].values()))
    assert json.dumps(answer.choice) == json.dumps(values[names.index(expected["choice"])])


def text(words):
    return {"type": "input_text", "text": words}


@pytest.mark.parametrize(
    ("given", "state"),
    [
        ([{"role": "user", "content": TEXT}], TEXT),
        ([{"role": "user", "content": [text("One."), text("Two.")]}], "One.\nTwo."),
        ([{"role": "user", "content": [{"type": "input_json", "data": {"b": 1.0, "a": 2}}]}], {"b": 1.0, "a": 2}),
        ([{"role": "user", "content": [text("See:"), {"type": "input_json", "data": {"a": 2}}]}], ["See:", {"a": 2}]),
        (
            [
                {"type": "message", "role": "system", "content": "Be kind."},
                {"type": "function_call", "call_id": "1", "name": "find", "arguments": '{"id": 7}'},
                {"type": "function_call_output", "call_id": "1", "output": "Lost."},
                {"type": "custom_tool_call", "call_id": "2", "name": "shell", "input": "ls"},
                {"role": "assistant", "content": [{"type": "refusal", "refusal": "No."}]},
            ],
            [
                {"role": "system", "content": "Be kind."},
                {"role": "assistant", "tool": "find", "arguments": '{"id": 7}'},
                {"role": "tool", "tool": "find", "content": "Lost."},
                {"role": "assistant", "tool": "shell", "arguments": "ls"},
                {"role": "assistant", "content": "No."},
            ],
        ),
    ],
    ids=["message", "texts", "json", "mixture", "transcript"],
)
def test_input_becomes_this_state(sdk, client, given, state):
    decision = decide(sdk, input=given)
    expected = system_one(client, state, q={"type": "noul", "instructions": "Is it urgent?"})
    assert decision.answers[0].probability == same(expected["answers"]["q"]["noul"])
    assert decision.usage.input_tokens == expected["usage"]["input_tokens"]


def choices(*options):
    return {"questions": [CHOICE | {"choices": list(options)}]}


@pytest.mark.parametrize(
    ("changes", "param", "code", "words"),
    [
        (choices({"value": SECRET}), "questions[0].choices", "array_below_min_length", "at least 2"),
        (choices({"value": SECRET}, {"value": SECRET}), "questions[0].choices", None, "its own value"),
        (choices({"value": "a"}, {"value": 1}), "questions[0].choices[1].value", None, "text or a boolean"),
        (choices({"value": "a", "desc": SECRET}), "questions[0].choices[0].desc", "unknown_parameter", "not permitted"),
        ({"questions": [PREDICATE] * 401}, "questions", "array_above_max_length", "400"),
        ({"questions": [{"type": "predicate"}]}, "questions[0].instructions", "missing_required_parameter", "required"),
        ({"questions": [PREDICATE, {"type": SECRET}]}, "questions[1]", "invalid_value", "predicate, choice, score"),
        ({"questions": [PREDICATE | {"instructions": [IMAGE]}]}, "questions[0].instructions[0]", None, "text only"),
        ({"questions": [PREDICATE, PREDICATE | {"instructions": state_of(80_000)}]}, "questions[1]", None, "limit"),
        ({"extra_body": {"questions": {"q": {"type": "noul"}}}}, "questions", None, "/v1/systemone"),
        ({"input": [{"role": "user", "content": [text(SECRET), IMAGE]}]}, "input[0].content[1]", None, "text only"),
        ({"input": [{"type": "function_call_output", "call_id": "9", "output": ""}]}, "input[0].call_id", None, "call"),
        ({"input": [{"role": "user", "content": ""}] * 10_001}, "input", "array_above_max_length", "10000"),
        ({"input": state_of(70_000)}, "input", None, "65,536-token limit"),
    ],
)
def test_bad_input_gets_openais_400(sdk, changes, param, code, words):
    with pytest.raises(openai.BadRequestError) as caught:
        decide(sdk, **changes)
    error = caught.value
    assert (error.type, error.param, error.code) == ("invalid_request_error", param, code)
    assert words in error.body["message"] and SECRET not in error.response.text and error.request_id


@pytest.mark.parametrize(
    "question",
    [
        PREDICATE | {"name": "\ud83d"},
        SCORE | {"levels": [{"label": "\ud83d"}] * 2},
        CHOICE | {"choices": [{"value": "\ud83d"}, {"value": "a"}]},
        PREDICATE | {"\ud83d": 1},
    ],
)
def test_half_an_emoji_that_would_be_echoed_is_refused(client, question):
    response = client.post(DECISIONS, content=json.dumps({"input": TEXT, "questions": [question]}))
    assert response.status_code == 400 and response.json()["error"]["param"].startswith("questions[0]")


def test_models_are_listed_and_chosen(sdk):
    assert [model.id for model in sdk.models.list()][:3] == ["kev-latest", "jev-latest", "qwen2-lora"]
    assert [decide(sdk, model=name).model for name in ("openai/gpt-6-luna", "qwen3-lora")] == [
        "qwen2-lora",
        "qwen3-lora",
    ]
    with pytest.raises(openai.NotFoundError, match="qwen3-lora") as caught:
        decide(sdk, model="qwen3_lora")
    assert (caught.value.param, caught.value.code) == ("model", "model_not_found")


def test_guards_limits_and_metrics_are_the_same(keyed, server, sdk):
    with sdk_of(keyed, "wrong") as stranger, pytest.raises(openai.AuthenticationError) as caught:
        decide(stranger)
    assert caught.value.code == "invalid_api_key"
    with pytest.raises(openai.PermissionDeniedError, match="--allow-origin"):
        decide(sdk, extra_headers={"origin": "https://example.com"})
    with pytest.raises(openai.APIStatusError, match="4,194,304 bytes"):
        decide(sdk, input="7" * 5_000_000)
    before = keyed.metric("kev_requests_total", route=DECISIONS, status="200"), keyed.metric("kev_input_tokens_total")
    with sdk_of(keyed, KEY) as member:
        tokens = decide(member).usage.input_tokens
    after = keyed.metric("kev_requests_total", route=DECISIONS, status="200"), keyed.metric("kev_input_tokens_total")
    assert after == (before[0] + 1, before[1] + tokens)
    with client_of(server) as client:
        assert "Invalid JSON" in client.post(DECISIONS, content="{").json()["error"]["message"]


def test_full_queue_is_openais_429(rigged):
    (rigged.rig / "hold").touch()
    callers = [rigged.connect() for _ in range(3)]
    for count, (connection, letter) in enumerate(zip(callers, "fgh", strict=True), 1):
        rigged.send(connection, DECISIONS, {"input": state_of(4000, letter), "questions": [PREDICATE]})
        rigged.wait_until(lambda count=count: rigged.metric("kev_queue_requests") == count)
    with sdk_of(rigged) as sdk, pytest.raises(openai.RateLimitError) as caught:
        decide(sdk, input=state_of(4000))
    assert caught.value.code == "rate_limit_exceeded" and caught.value.response.headers["retry-after-ms"]
    for connection in callers:
        connection.close()
