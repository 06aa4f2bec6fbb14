"""Requests that were once answered wrongly, or wrongly refused."""

import json
from itertools import permutations
from pathlib import Path

import pytest

from tests.server.harness import ANSWER, NOUL, TICKET, refusal, state_of

LINES = Path(__file__).with_name("faults.jsonl").read_text().splitlines()
REQUESTS = {line["name"]: line["request"] for line in map(json.loads, LINES)}


def post(client, request, path=ANSWER):
    return client.post(path, content=json.dumps(request))


@pytest.mark.parametrize("path", [ANSWER, ANSWER + "/separate", ANSWER + "/permute"])
@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("levels-as-text", 422, "must be an array"),
        ("misspelt-field", 422, "Did you mean 'instructions'?"),
        ("yes-no-criteria", 422, "'true' and 'false'"),
        ("mistyped-model", 404, "It has: qwen2-lora, "),
    ],
)
def test_request_that_would_be_misread_is_refused_on_every_route(client, path, name, status, words):
    request = REQUESTS[name]
    if path.endswith("permute"):
        request = {"request": request, "question": next(iter(request["questions"]))}
    assert words in refusal(post(client, request, path), status)


def test_half_an_emoji_is_answered(client):
    request = REQUESTS["half-emoji"]
    replaced = request | {"state": "Great job \ufffd"}
    assert post(client, request).json()["answers"] == post(client, replaced).json()["answers"]


def test_structured_levels_come_back_as_sent(client):
    request = REQUESTS["structured-levels"]
    legend = post(client, request).json()["answers"]["risk"]["legend"]
    assert list(legend.values()) == request["questions"]["risk"]["criteria"]


def test_distinct_orders_are_all_the_orders_if_there_are_few(client):
    permute = {"request": REQUESTS["three-orders"], "question": "channel", "n_perm": 8, "distinct": True}
    orders = [tuple(run["order"]) for run in post(client, permute, ANSWER + "/permute").json()["runs"]]
    assert sorted(orders) == sorted(permutations(["email", "phone", "chat"]))


def test_totals_and_scores_pass_a_gateways_check(client):
    for number in range(20):
        answers = post(client, TICKET | {"state": f"Order {number} is late."}).json()["answers"].values()
        for answer in (answer for answer in answers if answer["type"] != "noul"):
            probabilities = list(answer["probabilities"].values())
            assert sum(probabilities) == pytest.approx(1, abs=1e-6)
            if answer["type"] == "score":
                assert answer["score"] == pytest.approx(sum(i * p for i, p in enumerate(probabilities)), abs=1e-6)


@pytest.mark.parametrize(
    "sent",
    [
        {"state": state_of(70_000), "questions": NOUL},
        {"state": state_of(60_000), "questions": {"q": {"type": "noul", "instructions": state_of(20_000)}}},
    ],
    ids=["state", "state-and-question"],
)
def test_too_many_tokens_gets_the_error_on_which_jevs_clients_split(client, sent):
    response = post(client, sent)
    assert "-token limit" in refusal(response, 400)
    assert response.json()["detail"]["error_type"] == "max_tokens_exceeded"
