"""Releases and recalibrated copies, as `train` and `calibrate` write them."""

import os

import numpy as np
import pytest

import kev_convert
from kev_convert import ArrayWeights, CheckpointError, save_calibrated, write_release
from kev_convert.digests import sha256
from tests.convert.support import Copy, same_tensors
from tests.support.golden import CHECKPOINTS

FIT = {"n": 12, "method": "grid"}


def rewritten(copy, out):
    source = copy.open()
    tensors = {name: source.backbone.read(name) for name in source.geometry.tensor_shapes()}
    weights = source.adapter or ArrayWeights(source.geometry, tensors)
    write_release(out, source.head, source.tokenizer(), weights, {"training_config.json": {"epochs": 1}})
    return Copy(out, copy.base)


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_rewritten_release_is_the_same_model(name, tmp_path):
    original = Copy.of(name, tmp_path)
    copy = rewritten(original, tmp_path / "out")
    assert same_tensors(copy.resolve(), original.resolve())
    np.testing.assert_equal(vars(copy.open().head), vars(original.open().head))
    assert copy.open().tokenizer().to_str() == original.open().tokenizer().to_str()
    assert (copy.folder / "training_config.json").exists()
    with pytest.raises(CheckpointError, match="already exists"):
        rewritten(original, copy.folder)


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen35-full"])
def test_transformers_and_peft_read_a_written_release_as_we_do(name, tmp_path):
    torch, peft, transformers = map(pytest.importorskip, ["torch", "peft", "transformers"])
    original = Copy.of(name, tmp_path)
    copy, tokens = rewritten(original, tmp_path / "out"), torch.arange(20)[None]

    def hidden(folder):
        if not (folder / "adapter_config.json").exists():
            return transformers.AutoModel.from_pretrained(folder, dtype=torch.float32)(tokens)[0]
        base = transformers.AutoModel.from_pretrained(copy.base, dtype=torch.float32).language_model
        return peft.PeftModel.from_pretrained(base, folder)(tokens)[0]

    assert torch.equal(hidden(copy.folder), hidden(original.folder))
    ours, theirs = (torch.load(one.folder / "head.pt", weights_only=True) for one in (copy, original))
    torch.testing.assert_close(ours.pop("head"), theirs.pop("head"), rtol=0, atol=0)
    assert ours == theirs


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen35-full"])
def test_a_recalibrated_release_stays_a_release_and_keeps_its_notes(name, tmp_path):
    original = Copy.of(name, tmp_path)
    save_calibrated(str(original.folder), tmp_path / "out", 1.5, FIT, base=original.base)
    copy = Copy(tmp_path / "out", original.base)
    assert copy.open().head.notes == original.open().head.notes | {"temperature_fit": FIT}
    assert (copy.resolve().manifest.temperature, copy.resolve().manifest.temperature_fit) == (1.5, FIT)
    assert same_tensors(copy.resolve(), original.resolve())
    assert original.resolve().manifest.temperature != 1.5


@pytest.mark.parametrize("named", ["converted", "release"])
def test_a_temperature_fitted_on_quantized_weights_is_saved_with_them(named, lora, tmp_path):
    quantized = lora.convert(tmp_path / "quantized", bits=4)
    options = {"base": lora.base, "dtype": "float32", "bits": 4} if named == "release" else {}
    save_calibrated(str((lora if options else quantized).folder), tmp_path / "out", 1.5, FIT, **options)
    copy = kev_convert.resolve(str(tmp_path / "out"))
    assert (copy.manifest.temperature, copy.manifest.temperature_fit) == (1.5, FIT)
    assert same_tensors(copy, quantized)


def test_a_folders_release_date_is_its_heads_or_else_its_newest_files(lora):
    for path in lora.folder.iterdir():
        os.utime(path, (0, 0))
    assert lora.open().origin.release_date() == "unknown"
    os.utime(lora.folder / "tokenizer.json", (0, 1_700_000_000))
    assert lora.open().origin.release_date() == "2023-11-14"
    os.utime(lora.folder / "head.pt", (0, 1_600_000_000))
    assert lora.resolve().manifest.release_date == "2020-09-13"


def test_a_head_keeps_entries_that_are_our_method_switched_off_or_bookkeeping(lora, tmp_path):
    expected = lora.resolve()
    entries = {"lora_placement": "full", "query_readout": "decide", "option_readout": "close", "multimodal": False}
    entries |= {"head_residual_dim": 0, "interpolation": {"alpha": 0.85}, "wandb": "run-7", "bookkeeping": ["wandb"]}
    lora.edit_head(**entries)
    assert lora.resolve().fingerprint == expected.fingerprint
    assert entries.items() <= rewritten(lora, tmp_path / "out").open().head.notes.items()


def test_a_released_head_and_copies_of_it_load_whatever_it_notes(lora, tmp_path, monkeypatch):
    lora.edit_head(unheard_of="yes")
    monkeypatch.setattr("kev_convert.formats.head._RELEASED_SHA256", {sha256(lora.folder / "head.pt")})
    assert rewritten(lora, tmp_path / "out").open().head.notes["unheard_of"] == "yes"
