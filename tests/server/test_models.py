"""Which model answers, and what the server says about it."""

import json
import shutil
from dataclasses import replace
from urllib.parse import unquote

import pytest

from kev_convert import RELEASES, Check
from kev_convert.formats.manifest import read_manifest, write_manifest
from kev_mlx.errors import KevError
from kev_server.names import name_models
from tests.server.harness import ANSWER, TICKET, client_of, refusal
from tests.support import golden

GATEWAYS = ["typesafe/jev-1.13", "~typesafe/jev-latest", "typesafe-ai/jev", "openrouter/typesafe/jev-1.13:free", "Jev"]


@pytest.mark.parametrize("name", ["jev-latest", "jev-1.13.0", "jev-preview", "kev-latest", "", *GATEWAYS])
def test_jevs_names_go_to_the_default_and_are_echoed(client, name):
    response = client.post(ANSWER, json=TICKET | {"model": name})
    assert (response.json()["model"], response.headers["x-kev-model"]) == (name, "qwen2-lora")


@pytest.mark.parametrize("name", ["kev-4b", "Kev-27B", "0.8b", "jaredpalmer/kev-9b@main", "qwen2_lora", "jevons"])
def test_model_that_is_not_served_is_refused_with_those_that_are(client, name):
    permute = {"request": TICKET | {"model": name}, "question": "team"}
    for response in (client.post(ANSWER, json=permute["request"]), client.post(ANSWER + "/permute", json=permute)):
        assert all(served in refusal(response, 404) for served in golden.CHECKPOINTS)


def test_names_of_models():
    models = ["4b", "jaredpalmer/kev-4b@v1.0", "jaredpalmer/kev-4b@qwen3", "Kev-0.8B", "acme/triage@v2"]
    assert list(name_models(models)) == ["kev-4b", "kev-4b@v1.0", "kev-4b-qwen3", "kev-0.8b", "acme/triage@v2"]
    with pytest.raises(KevError, match="Two models"):
        name_models(["4b", "kev-4b"])


def test_cards_show_the_check_and_no_path_and_a_conversion_answers_for_its_release(start, converted, tmp_path):
    own, release = tmp_path / "modèle 日本\n1", tmp_path / "small"
    manifest, check = (
        read_manifest(converted["qwen2-lora"]),
        Check(questions=40, worst=0.02, mean=0.001, changed_answers=1),
    )
    origin = replace(manifest.provenance, repo=RELEASES["9b"].repo, commit="abc123" + "0" * 34)
    changes = {own: {"base": str(tmp_path / "my-base")}, release: {"base": RELEASES["9b"].base, "provenance": origin}}
    for folder, change in changes.items():
        shutil.copytree(converted["qwen2-lora"], folder)
        write_manifest(folder, replace(manifest, check=check, **change))

    with client_of(start("--model", own, "--model", release, "--dtype=float32").ready()) as client:
        cards = client.get("/v1/models").json()["models"]
        assert [card["name"] for card in cards] == ["kev-latest", "jev-latest", own.name, "small"]
        assert (cards[0]["run"], cards[0]["base"], cards[0]["demo"]) == (own.name, "my-base", False)
        assert Check(**cards[0]["check"]) == check
        missing = client.post(ANSWER, json=TICKET | {"model": "kev-4b"})
        said = json.dumps(cards) + refusal(missing, 404) + client.get("/metrics").text
        assert tmp_path.name not in said and "golden" not in said
        assert unquote(client.post(ANSWER, json=TICKET).headers["x-kev-model"]) == own.name
        for name in ("kev-9b", "jaredpalmer/kev-9b@abc123"):
            assert client.post(ANSWER, json=TICKET | {"model": name}).headers["x-kev-model"] == "small"
        assert refusal(client.post(ANSWER, json=TICKET | {"model": "kev-9b@v0.9"}), 404)


def test_answers_and_cards_carry_each_models_own_fingerprint(client):
    cards = {card["name"]: card["fingerprint"] for card in client.get("/v1/models").json()["models"]}
    for name, fingerprint in cards.items():
        assert client.post(ANSWER, json=TICKET | {"model": name}).headers["x-kev-fingerprint"] == fingerprint
    assert len(set(cards.values())) == len(golden.CHECKPOINTS)
