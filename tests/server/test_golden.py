"""Every exchange recorded from upstream Kev, over HTTP."""

import json

import pytest
from tokenizers import Tokenizer

from tests.server.harness import client_of, refusal
from tests.support import golden

LAST_DIGIT = 1.0001e-4
# These are sums or quotients of probabilities, or differences of rounded ones.
DERIVED = {"score": 3 * LAST_DIGIT, "confidence": 3 * LAST_DIGIT, "spread": 2 * LAST_DIGIT}
SAME_ON_ANY_MACHINE = ("base", "lora", "dtype", "temperature", "max_state_tokens", "truncate_states", "cuda_graphs")
ANSWERED = [(name, case) for name in golden.CHECKPOINTS for case in golden.cases(name) if case != "models"]


def send(server, case, model=None):
    """`model` goes last in the text, where it wins over any earlier one and changes nothing else."""
    body = case.get("body") or json.dumps(case.get("request"))
    if model and case["path"].endswith("permute"):
        body = json.dumps(case["request"] | {"request": case["request"]["request"] | {"model": model}})
    elif model:
        body = body.rstrip().removesuffix("}") + f', "model": "{model}"}}'
    with client_of(server, headers={"content-type": "application/json"}) as client:
        return client.request(case["method"], case["path"], content=body if case["method"] == "POST" else None)


def assert_same(actual, recorded, tolerance=LAST_DIGIT):
    assert type(actual) is type(recorded)
    if isinstance(recorded, dict):
        assert list(actual) == list(recorded)
        for key in recorded:
            assert_same(actual[key], recorded[key], DERIVED.get(key, tolerance))
    elif isinstance(recorded, list):
        for one, other in zip(actual, recorded, strict=True):
            assert_same(one, other)
    else:
        assert actual == (pytest.approx(recorded, abs=tolerance) if isinstance(recorded, float) else recorded)


@pytest.mark.parametrize(("checkpoint", "name"), ANSWERED)
def test_answer_is_upstreams(server_with, checkpoint, name):
    case = golden.cases(checkpoint)[name]
    response = send(server_with(**case["env"]), case, checkpoint)
    assert response.status_code == case["status"]
    assert response.headers["x-kev-model"] == checkpoint
    actual, recorded = response.json(), case["response"]
    for timed in actual.get("runs", [actual]):
        assert timed["latency_ms"] > 0
        timed["latency_ms"] = 0
    if "answers" in recorded:
        recorded["model"] = checkpoint
        # Upstream's count is of the JSON of its own answers, and ours of ours.
        tokenizer = Tokenizer.from_file(str(golden.checkpoint_folder(checkpoint) / "tokenizer.json"))
        for side in (actual, recorded):
            assert side["usage"].pop("output_tokens") == len(tokenizer.encode(json.dumps(side["answers"])).ids)
        for key, question in golden.request_of(case)["questions"].items():
            recorded["answers"][key] = golden.with_our_differences(
                recorded["answers"][key], actual["answers"][key], question
            )
    for timed in recorded.get("runs", [recorded]):
        timed["latency_ms"] = 0
    assert_same(actual, recorded)


@pytest.mark.parametrize("checkpoint", golden.CHECKPOINTS)
def test_card_is_upstreams(client, checkpoint):
    recorded = golden.cases(checkpoint)["models"]["response"]["models"][0]
    [card] = [card for card in client.get("/v1/models").json()["models"] if card["name"] == checkpoint]
    assert list(card)[: len(recorded)] == list(recorded)
    assert card["description"] == recorded["description"].replace("checkpoints/", "")
    for field in SAME_ON_ANY_MACHINE:
        assert card[field] == recorded[field]
    for counters in ("prefix_cache", "batches"):
        assert list(card[counters]) == list(recorded[counters])


@pytest.mark.parametrize("name", golden.cases("errors"))
def test_refusal_is_upstreams(server_with, name):
    case = golden.cases("errors")[name]
    response = send(server_with(**case["env"]), case)
    # Upstream gives 422 for too many tokens. Jev's clients split their text and try again only on this 400.
    too_long = case["status"] == 422 and "-token" in str(case["response"]["detail"])
    message = refusal(response, 400 if too_long else case["status"])
    assert not too_long or response.json()["detail"]["error_type"] == "max_tokens_exceeded"
    if name == "state-over-limit":
        assert "tokens, over the 65,536-token limit" in message and "KEV_TRUNCATE_STATES=1" in message
