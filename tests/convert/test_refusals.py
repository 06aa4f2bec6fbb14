"""Each fault is refused by name, and leaves no model behind."""

import json
import re
import shutil

import numpy as np
import pytest

import kev_convert
from kev_convert import CheckpointError
from kev_convert.formats.config import read_geometry
from kev_convert.store.cache import cached_entries
from kev_convert.store.origin import HubId, locate
from kev_convert.store.releases import DEMO_FOLDER, RELEASES
from tests.convert.support import Copy, edit_json, edit_tensors
from tests.support.golden import base_folder

PAIR = "base_model.model.layers.0.mlp.up_proj.lora_{}.weight"
SHARD = "model.safetensors-00002-of-00002.safetensors"


def refused(copy, words, **options):
    with pytest.raises(CheckpointError, match=words):
        copy.resolve(**options)
    assert cached_entries() == []


def spoil(path, fault):
    if fault == "missing":
        path.unlink()
    else:
        path.write_bytes({"truncated": path.read_bytes()[:-40], "empty": b"", "html": b"<html>Sign in</html>"}[fault])


@pytest.mark.parametrize("fault", ["missing", "truncated", "empty", "html"])
@pytest.mark.parametrize("name", ["head.pt", "adapter_config.json", "adapter_model.safetensors", "config.json", SHARD])
def test_a_spoilt_source_file(name, fault, lora):
    spoil(lora.folder / name if (lora.folder / name).exists() else lora.base / name, fault)
    refused(lora, re.escape(name))


@pytest.mark.parametrize("fault", ["missing", "truncated"])
@pytest.mark.parametrize("name", ["kev.json", "config.json", "model.safetensors", "head.safetensors", "tokenizer.json"])
def test_a_spoilt_converted_file(name, fault, lora, tmp_path):
    spoil(lora.convert(tmp_path / "out").folder / name, fault)
    with pytest.raises(CheckpointError, match=re.escape(name)):
        kev_convert.resolve(str(tmp_path / "out")).tokenizer()


def test_a_spoilt_tokenizer_is_not_replaced_by_the_bases(lora):
    spoil(lora.folder / "tokenizer.json", "truncated")
    refused(lora, r"tokenizer\.json is damaged")


@pytest.mark.parametrize("name", ["head.pt", "adapter_model.safetensors"])
def test_a_git_lfs_pointer(name, lora):
    (lora.folder / name).write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    refused(lora, "git lfs pull")


def test_configs_saved_with_a_byte_order_mark_are_read(lora):
    for path in (lora.folder / "adapter_config.json", lora.base / "config.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert lora.resolve().manifest.lora == 16


@pytest.mark.parametrize(
    ("option", "value"),
    {
        "use_dora": True,
        "fan_in_fan_out": True,
        "lora_bias": True,
        "rank_pattern": {"q_proj": 4},
        "alpha_pattern": {"q_proj": 4},
        "modules_to_save": ["norm"],
        "trainable_token_indices": [1],
        "layer_replication": [[0, 2]],
        "bias": "all",
        "peft_type": "IA3",
        "init_lora_weights": "pissa",
        "an_option_of_next_year": 1,
        "lora_alpha": None,
    }.items(),
)
def test_an_adapter_option_that_changes_the_arithmetic(option, value, lora):
    edit_json(lora.folder / "adapter_config.json", **{option: value})
    refused(lora, option)


@pytest.mark.parametrize(
    "name", [PAIR.format("A").replace(".0.", ".9."), "base_model.model.embed_tokens.lora_embedding_A", "stray"]
)
def test_an_adapter_tensor_that_finds_no_weight(name, lora):
    lora.edit_adapter(lambda tensors: tensors.update({name: tensors[PAIR.format("A")]}))
    refused(lora, f"{name} .* finds no weight")


@pytest.mark.parametrize("sides", ["A", "B", "AB"])
def test_an_adapter_that_lacks_tensors(sides, lora):
    lora.edit_adapter(lambda tensors: [tensors.pop(PAIR.format(side)) for side in sides])
    refused(lora, f"lacks {PAIR.format(sides[0])}")


def test_an_adapter_of_another_rank_than_its_config(lora):
    edit_json(lora.folder / "adapter_config.json", r=8)
    refused(lora, "r = 8")


@pytest.mark.parametrize(("value", "words"), [(np.nan, "not finite"), (1e9, "too large for float16")])
def test_weights_that_the_type_cannot_hold(value, words, lora):
    lora.edit_adapter(lambda tensors: tensors[PAIR.format("B")].fill(value))
    refused(lora, f"layers.0.mlp.up_proj.weight holds values .*{words}", dtype="float16")


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"base": None}, "no 'base'"),
        ({"head": {"q.bias": np.zeros(256)}}, "must hold"),
        ({"head": [1]}, "not a dict of tensors"),
        ({"head_dim": 128}, "head_dim"),
        ({"temperature": 0}, "temperature"),
        ({"temperature": float("nan")}, "temperature"),
        ({"temperature": "2"}, "temperature"),
        ({"weights": "full"}, "weights = 'full'"),
        ({"option_isolation": True}, "option_isolation"),
        ({"special_embeddings": True}, "special_embeddings"),
        ({"lora_placement": "question"}, "lora_placement = 'question'"),
        ({"lora_placement": "question", "bookkeeping": ["lora_placement"]}, "lora_placement = 'question'"),
        ({"query_readout": "mean"}, "query_readout = 'mean'"),
        ({"option_readout": "mean"}, "option_readout = 'mean'"),
        ({"router": {"experts": 4}}, "router = "),
        ({"soft_prompt": np.zeros((2, 4), np.float32)}, "soft_prompt = "),
    ],
)
def test_a_head_that_cannot_be_served(entries, words, lora):
    lora.edit_head(**entries)
    refused(lora, words)


@pytest.mark.parametrize("other", ["qwen35-full", "qwen3-lora", "qwen2-lora"])
def test_a_base_of_the_wrong_shape(other, lora):
    refused(lora, r"\.weight.*Is this the base", base=base_folder(other))


def test_shards_that_disagree_with_their_config(full):
    edit_json(full.folder / "config.json", intermediate_size=128)
    refused(full, r"layers\.0\.mlp\.gate_proj\.weight .* \(192, 64\), .* \(128, 64\)")


def test_a_tensor_that_the_config_has_no_place_for(tmp_path):
    copy, name = Copy.of("qwen3-lora", tmp_path), "model.layers.0.self_attn.o_proj.bias"
    edit_tensors(copy.base / "model.safetensors", lambda tensors: tensors.update({name: np.ones(64, np.float32)}))
    refused(copy, name)


def test_a_tokenizer_with_more_tokens_than_the_embedding(full):
    edit_json(full.folder / "config.json", vocab_size=1000)
    refused(full, "room for 1,000")


def test_a_converted_folder_as_the_base(tmp_path):
    copy = Copy.of("qwen3-lora", tmp_path)  # it has a base's very names, and would get the adapter twice
    refused(copy, "already converted", base=copy.convert(tmp_path / "out").folder)


def test_a_base_converted_by_mlx_lm(lora, tmp_path):
    (lora.convert(tmp_path / "out").folder / "kev.json").unlink()
    refused(lora, "already converted for mlx-lm", base=tmp_path / "out")


@pytest.mark.parametrize(
    ("key", "value", "words"),
    [
        ("model_type", "llama", "llama"),
        ("hidden_act", "gelu", "gelu"),
        ("rope_scaling", {"type": "yarn", "factor": 4}, "yarn"),
        ("use_sliding_window", True, "use_sliding_window"),
        ("attention_bias", True, "attention_bias"),
        ("hidden_size", None, "hidden_size is missing"),
        ("num_key_value_heads", 7, "shared evenly"),
        ("layer_types", ["full_attention"], "layer_types"),
    ],
)
def test_a_config_that_would_change_the_forward_pass(key, value, words):
    with pytest.raises(CheckpointError, match=words):
        read_geometry(json.loads((base_folder("qwen3-lora") / "config.json").read_text()) | {key: value})


@pytest.mark.parametrize(
    ("entries", "words"),
    [
        ({"format_version": 2, "dtype": {"a": "new shape"}}, "format 2, .* Upgrade"),
        ({"temperature": -1}, "temperature"),
        ({"dtype": "float16"}, "kev.json implies float16"),
        ({"bits": 3}, "kev.json is damaged"),
        ({"lora": "many"}, "lora"),
    ],
)
def test_a_manifest_that_cannot_be_trusted(entries, words, lora, tmp_path):
    edit_json(lora.convert(tmp_path / "out").folder / "kev.json", **entries)
    with pytest.raises(CheckpointError, match=words):
        kev_convert.resolve(str(tmp_path / "out"))


@pytest.mark.parametrize(("options", "words"), [({"bits": 3}, "8, 6 or 4"), ({"dtype": "int8"}, "'int8'")])
def test_an_unknown_precision(options, words, lora):
    refused(lora, words, **options)


def test_a_local_base_that_is_not_there(lora):
    shutil.rmtree(lora.base)
    refused(lora, f"no folder {re.escape(str(lora.base))}")
    lora.edit_head(base=str(lora.base))
    refused(lora, "--base DIR", base=None)


@pytest.mark.parametrize(
    ("name", "words"), [("0.8", "Did you mean 0.8b"), ("./nowhere", "no model or folder"), ("", "''")]
)
def test_a_mistyped_name(name, words):
    with pytest.raises(CheckpointError, match=words):
        kev_convert.resolve(name)


def test_what_names_mean(lora, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demo").mkdir()
    assert locate("demo") == DEMO_FOLDER
    assert locate("Kev-4B") == locate("4b") == HubId("jaredpalmer/kev-4b", RELEASES["4b"].revision)
    assert locate("jaredpalmer/kev-4b") == HubId("jaredpalmer/kev-4b")
    assert locate("9b@v1") == HubId("jaredpalmer/kev-9b", "v1")
    assert locate("a/b@refs/pr/1") == HubId("a/b", "refs/pr/1")
    assert locate("4b-qwen3") == HubId("jaredpalmer/kev-4b", "qwen3")
    assert locate(lora.folder.rename(tmp_path / "4b").name) == tmp_path / "4b"
    names = ["kev-4b", "jaredpalmer/kev-4b", "jaredpalmer/kev-4b@qwen3", "other/kev-4b", "kev-latest"]
    assert list(map(kev_convert.release_name, names)) == ["4b", "4b", "4b-qwen3", None, None]
