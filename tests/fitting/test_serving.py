"""A fit and its parent on one server."""

from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from typesafe_sdk import TypeSafeClient

from kev_bench.server_process import ServerProcess
from tests.fitting.material import OTHER, QUESTIONS, TEXTS
from tests.server.harness import ANSWER, client_of


def numbers(answer):
    return answer.get("probabilities") or answer["noul"]


def test_under_load_each_caller_gets_the_answer_that_it_would_get_alone(fitted, demo):
    questions, models = QUESTIONS | {"other": OTHER}, {"router": fitted.kev, "demo": demo}
    requests = [
        {"model": model, "state": text, "questions": dict(list(questions.items())[number % 3 : 3 + number % 2])}
        for number, text in enumerate(TEXTS[:80])
        for model in ("router", "demo", "router")
    ]
    env = {"KEV_REMEMBERED_ANSWERS": "0", "KEV_PREFIX_MIN_TOKENS": "0"}
    with ServerProcess("--model", fitted.folder, "--model", "demo", env=env) as server:
        server.ready()
        with client_of(server) as client, ThreadPoolExecutor(24) as callers:
            responses = list(callers.map(lambda request: client.post(ANSWER, json=request).json(), requests))
            cards = {card["name"]: card["stages"] for card in client.get("/v1/models").json()["models"]}
        stages = Counter(each.get("x_stage") for response in responses for each in response["answers"].values())
        for stage in ("shortcut", "fitted", "parent"):
            assert server.metric("kev_answers_total", model="router", stage=stage) == stages[stage] > 0
        assert server.metric("kev_cache_hits_total", model="router") > 0
        with TypeSafeClient(base_url=server.url, api_key="unused") as sdk:
            parsed = sdk.system_one(TEXTS[0], QUESTIONS)

    assert cards["router"] == list(fitted.kev.stages) and cards["demo"] == []
    assert parsed.answers["team"].choice == responses[0]["answers"]["team"]["choice"]
    for request, response in zip(requests, responses, strict=True):
        alone = models[request["model"]].decide_many([request])[0].model_dump()["answers"]
        assert response["answers"].keys() == alone.keys()
        for name, answer in response["answers"].items():
            assert answer.get("x_stage") == alone[name].get("x_stage")
            assert numbers(answer) == pytest.approx(numbers(alone[name]), abs=3e-4)
