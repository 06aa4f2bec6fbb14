"""Which model answers, and what the server says about it."""

import json
import shutil
from dataclasses import replace
from urllib.parse import unquote

import pytest

import kev_convert
from kev_convert import RELEASES, Check
from kev_convert.formats.manifest import read_manifest, write_manifest
from kev_convert.store.budget import WORKING_BYTES
from kev_mlx.errors import KevError
from kev_mlx.settings import Settings
from kev_server.models import load_models, name_models
from tests.server.harness import ANSWER, TICKET, client_of, refusal
from tests.support import golden


@pytest.mark.parametrize("name", ["jev-latest", "jev-1.13.0", "kev-latest", "anything", ""])
def test_other_names_go_to_the_default_and_are_echoed(client, name):
    response = client.post(ANSWER, json=TICKET | {"model": name})
    assert (response.json()["model"], response.headers["x-kev-model"]) == (name, "qwen2-lora")


@pytest.mark.parametrize("name", ["kev-4b", "Kev-27B", "0.8b", "jaredpalmer/kev-9b@main"])
def test_release_that_is_not_served_is_refused_with_those_that_are(client, name):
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
    origin = replace(manifest.provenance, repo=RELEASES["9b"].repo)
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
        assert client.post(ANSWER, json=TICKET | {"model": "kev-9b"}).headers["x-kev-model"] == "small"


def test_models_that_fit_only_apart_are_refused(converted, monkeypatch):
    monkeypatch.setattr(kev_convert, "usable_memory", lambda: WORKING_BYTES + 3_000_000)
    named = {"a": str(converted["qwen2-lora"]), "b": str(converted["qwen3-lora"])}
    assert load_models({"a": named["a"]}, None, None, Settings(dtype="float32"))
    with pytest.raises(KevError, match="together"):
        load_models(named, None, None, Settings(dtype="float32"))
