import shutil
from dataclasses import asdict

import numpy as np
import pytest
from typer.testing import CliRunner

import kev_convert
import kev_mlx
from kev_convert import Check, Converted, Precision
from kev_convert.store.cache import cached_entries
from kev_mlx import KevError
from kev_mlx.cli import app
from kev_mlx.evaluation import fidelity
from tests.convert.measure import stand_in_change
from tests.convert.support import Copy

SHIPPED = fidelity.shipped_requests()


@pytest.fixture(autouse=True)
def few_requests(monkeypatch):
    monkeypatch.setattr(fidelity, "shipped_requests", lambda: SHIPPED[:3])


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def served(converted):
    kev = kev_mlx.load(converted.folder)
    results = kev.run([kev.prepare(request) for request in fidelity.shipped_requests()])
    return [np.array(p) for result in results for p in result.probabilities.values()]


def test_the_figures_are_per_question():
    check = fidelity.compare(np.array([[0.5, 0.3, 0.2], [1, 0, 0]]), np.array([[0.3, 0.4, 0.3], [0.9, 0.1, 0]]))
    assert check == Check(2, pytest.approx(0.2), pytest.approx(0.15), 1)


def test_fp32_does_not_differ_from_itself_on_all_the_shipped_requests(full, monkeypatch):
    monkeypatch.setattr(fidelity, "shipped_requests", lambda: SHIPPED)
    check = fidelity.measure(full.resolve(), full.open())
    assert (check.questions, check.changed_answers) == (56, 0)
    assert check.worst < 1e-5


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen2-lora"])
def test_layer_by_layer_gives_the_figures_of_the_two_models_served_whole(name, tmp_path):
    copy = Copy.of(name, tmp_path)
    quantized = copy.resolve(bits=4)
    check = fidelity.measure(quantized, copy.open())
    assert check.worst > 0.02
    assert asdict(check) == pytest.approx(asdict(fidelity.compare(served(copy.resolve()), served(quantized))), abs=2e-4)


def test_an_fp16_overflow_is_measured_as_it_is_served(lora):
    def inflate(tensors):
        for module in ("up", "gate"):
            tensors[f"base_model.model.layers.0.mlp.{module}_proj.lora_B.weight"] *= 1e4

    lora.edit_adapter(inflate)
    layers = []
    check = fidelity.measure(lora.resolve(dtype="float16"), lora.open(), lambda: layers.append(1))
    assert len(layers) == 3 * len(lora.open().geometry.layer_types)
    assert check.worst < 0.05


def test_bits_checks_by_default_and_stores_the_figures(lora, tmp_path):
    common = "convert", lora.folder, "--base", lora.base, "--out"
    output = command(*common, tmp_path / "checked", "--bits", 8)
    check = Converted.open(tmp_path / "checked").manifest.check
    assert f"worst {check.worst:.4f}, mean {check.mean:.4f}, changed answers {check.changed_answers}" in output
    assert kev_mlx.load(tmp_path / "checked").manifest.check == check
    command(*common, tmp_path / "unchecked", "--bits", 8, "--no-check")
    command(*common, tmp_path / "plain")
    assert [Converted.open(tmp_path / name).manifest.check for name in ("unchecked", "plain")] == [None, None]
    with pytest.raises(KevError, match="itself quantized"):
        command("convert", tmp_path / "checked", "--check")


def test_a_check_against_a_narrow_copy_says_so(lora, tmp_path):
    narrow = lora.convert(tmp_path / "narrow", dtype="bfloat16")
    assert "its bfloat16 source" in command("convert", narrow.folder, "--bits", 8)
    assert kev_convert.resolve(str(narrow.folder), bits=8).manifest.check.reference == "bfloat16"


def test_models_lists_refreshes_and_removes(lora, full, home):
    lora.resolve(), lora.resolve(dtype="float16", bits=8), full.resolve()
    listing = command("models")
    assert all(f"\n {name} " in listing for name in kev_convert.RELEASES)
    assert listing.count(str(lora.folder)) == 2

    (lora.resolve().folder / "model.safetensors").unlink()
    with pytest.raises(kev_convert.CheckpointError, match="models --refresh"):
        lora.resolve()
    assert command("models", "--refresh", lora.folder).count("Refreshed") == 2
    assert lora.resolve().manifest.bits is None

    shutil.rmtree(lora.folder)
    assert command("models", "--remove", lora.folder).count("Removed") == 2
    assert [entry.model for entry in cached_entries()] == [str(full.folder)]
    command("models", "--remove", full.folder)
    assert (full.folder / "head.pt").exists()
    assert not list(home.rglob("*.safetensors"))
    with pytest.raises(KevError, match="No conversion of 4b"):
        command("models", "--remove", "4b")


def test_fp16_is_close_to_fp32_on_trained_weights(shared, stand_in):
    check = stand_in_change(shared, stand_in.base, Precision("float16"))
    assert check.questions >= 200
    assert check.worst <= 0.01
    assert check.mean <= 0.0006
