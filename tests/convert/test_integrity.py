"""A model is known by its content, and never answers from damaged files or from two models' files at once."""

import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import kev_convert
import kev_mlx
from kev_convert import CheckpointError, Converted, digests, embedding
from kev_convert.errors import ModelChangedError
from kev_convert.formats.precision import Precision
from kev_convert.geometry import EMBEDDING
from kev_kernels.home import home
from kev_mlx import loading
from kev_mlx.evaluation import fidelity
from tests.convert.support import edit_json, edit_tensors, zero_some
from tests.support.golden import probabilities

FORMAT_1 = Path(__file__).parent / "format-1"
TOKENS = np.array([7, 3, 7, 200])


def ask(kev, state="The parcel is late."):
    return probabilities(kev, {"state": state, "questions": {"q": {"type": "noul", "instructions": "Late?"}}})[0]


def change_weights(full):
    """The embedding table alone, so that the head and all the small files stay the same."""
    tensor = full.open().backbone.stored[EMBEDDING]
    edit_tensors(tensor.path, lambda tensors: np.negative(tensors[tensor.name], out=tensors[tensor.name]))


def copy_over(new, live):
    for path in new.iterdir():
        shutil.copy2(path, live)


@pytest.fixture
def live_and_new(full, tmp_path):
    live = full.convert(tmp_path / "live")
    change_weights(full)
    return live, full.convert(tmp_path / "new")


@pytest.fixture(autouse=True)
def all_files_are_large(monkeypatch):
    monkeypatch.setattr(digests, "ALWAYS_HASHED_BYTES", 0)


def test_the_fingerprint_follows_content_and_not_place(full, tmp_path):
    first = full.convert(tmp_path / "first")
    moved = shutil.copytree(first.folder, tmp_path / "moved")
    assert first.fingerprint == Converted.open(moved).fingerprint == full.resolve().fingerprint
    others = [first, full.resolve(dtype="float16"), full.resolve(bits=8)]
    change_weights(full)
    others.append(full.resolve())
    full.edit_head(temperature=3.0)
    others.append(full.resolve())
    edit_json(full.folder / "config.json", rms_norm_eps=1e-5)
    others.append(full.resolve())
    edit_json(full.folder / "tokenizer.json", normalizer={"type": "Lowercase"})
    others.append(full.resolve())
    assert len({converted.fingerprint for converted in others}) == len(others)


def test_the_lineage_is_the_same_at_every_precision_and_temperature_but_not_on_another_base(lora, tmp_path):
    first = lora.convert(tmp_path / "first", dtype="bfloat16")
    lora.edit_head(temperature=3.0)
    relatives = first, lora.resolve(), lora.resolve(bits=4), kev_convert.resolve(str(first.folder), bits=8)
    assert {converted.lineage for converted in relatives} == {first.lineage}
    norm = lora.open().backbone.stored["norm.weight"]
    edit_tensors(norm.path, lambda tensors: tensors[norm.name].fill(1))
    assert lora.resolve().lineage != first.lineage


def test_format_1_has_a_fingerprint_of_its_weights_and_is_left_as_it_is(tmp_path):
    copy = shutil.copytree(FORMAT_1, tmp_path / "copy")
    assert Converted.open(copy).fingerprint == Converted.open(FORMAT_1).fingerprint
    assert all((copy / path.name).read_bytes() == path.read_bytes() for path in FORMAT_1.iterdir())
    assert kev_convert.convert(str(copy), tmp_path / "again").manifest.sha256
    zero_some(copy / "model.safetensors")
    assert Converted.open(copy).fingerprint != Converted.open(FORMAT_1).fingerprint


@pytest.mark.parametrize("name", ["model.safetensors", "head.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("cached", [False, True])
def test_zeroed_bytes_are_refused_as_damage(name, cached, lora, tmp_path):
    folder = (lora.resolve() if cached else lora.convert(tmp_path / "out")).folder
    zero_some(folder / name)
    with pytest.raises(CheckpointError, match=f"{name} is damaged.*" + "models --refresh" * cached):
        lora.resolve() if cached else kev_mlx.load(folder)


def test_an_unchanged_model_is_not_hashed_again(lora, tmp_path, monkeypatch):
    folder = lora.convert(tmp_path / "out").folder.rename(tmp_path / "renamed")
    Converted.open(folder)
    monkeypatch.setattr(digests, "_BLOCK_BYTES", None)  # so that reading a file to hash it fails
    assert kev_mlx.load(folder).manifest.sha256


def test_a_folder_that_is_half_one_model_and_half_another_is_refused(live_and_new):
    live, new = live_and_new
    shutil.copy(new.folder / "kev.json", live.folder)
    with pytest.raises(CheckpointError, match="from another model"):
        kev_mlx.load(live.folder)


def test_a_model_overwritten_in_use_gives_a_clear_error_and_never_a_mixed_answer(live_and_new):
    live, new = live_and_new
    kev, expected = kev_mlx.load(live.folder), ask(kev_mlx.load(new.folder))
    assert abs(ask(kev) - expected).max() > 1e-3
    (live.folder / "model.safetensors").write_bytes(b"")  # as in the middle of `cp`
    with pytest.raises(kev_mlx.KevError, match="overwritten while it was in use"):
        ask(kev, "Quite different words.")
    copy_over(new.folder, live.folder)
    with pytest.raises(ModelChangedError):
        live.embedding()[TOKENS]
    np.testing.assert_array_equal(ask(kev_mlx.load(live.folder)), expected)


def test_a_detached_table_outlives_its_file(live_and_new):
    live, new = live_and_new
    table, expected = live.embedding(), live.read(EMBEDDING)
    table.detach()
    copy_over(new.folder, live.folder)
    np.testing.assert_array_equal(table[TOKENS], expected[TOKENS])


@pytest.mark.parametrize("overwritten_first", [False, True])
@pytest.mark.parametrize("same_volume", [False, True])
def test_a_table_is_cloned_where_the_file_system_can(same_volume, overwritten_first, live_and_new, monkeypatch):
    def fclonefileat(source, folder, path, flags):
        if not same_volume:
            return -1
        with Path(os.fsdecode(path)).open("xb") as clone:
            clone.write(os.pread(source, os.fstat(source).st_size, 0))
        monkeypatch.setattr(embedding, "row_blocks", None)  # there is nothing left to copy
        return 0

    monkeypatch.setattr(embedding, "_libc", SimpleNamespace(fclonefileat=fclonefileat))
    live, new = live_and_new
    table, expected, before = live.embedding(), live.read(EMBEDDING), set(home().iterdir())
    if overwritten_first:
        copy_over(new.folder, live.folder)
        with pytest.raises(ModelChangedError):
            table.detach()
    else:
        table.detach()
        copy_over(new.folder, live.folder)
        np.testing.assert_array_equal(table[TOKENS], expected[TOKENS])
    assert set(home().iterdir()) == before


def test_touching_linking_renaming_or_deleting_a_model_in_use_changes_nothing(live_and_new, tmp_path):
    live, new = live_and_new
    table, expected, shard = live.embedding(), live.read(EMBEDDING)[TOKENS], live.folder / "model.safetensors"
    for change in (
        shard.touch,
        lambda: (tmp_path / "link").hardlink_to(shard),
        lambda: shutil.rmtree(live.folder),
        lambda: new.folder.rename(live.folder),
    ):
        change()
        np.testing.assert_array_equal(table[TOKENS], expected)


def test_a_model_replaced_while_it_loads_is_refused(live_and_new, monkeypatch):
    (live, new), start = live_and_new, loading.start_engine  # which reads the weights
    monkeypatch.setattr(loading, "start_engine", lambda *given: (copy_over(new.folder, live.folder), start(*given))[1])
    with pytest.raises(ModelChangedError):
        kev_mlx.load(live.folder)


@pytest.mark.parametrize("changed", ["base", "converted"])
def test_a_source_that_changes_while_it_is_converted_gives_no_model(changed, lora, tmp_path, monkeypatch):
    source = lora.convert(tmp_path / "source").folder if changed == "converted" else lora.folder
    shard, blocks = max((source if changed == "converted" else lora.base).glob("model*.safetensors")), Precision.blocks

    def blocks_then_change(self, weights):
        yield from blocks(self, weights)
        zero_some(shard)

    monkeypatch.setattr(Precision, "blocks", blocks_then_change)
    with pytest.raises(ModelChangedError, match="changed while it was being read"):
        kev_convert.convert(str(source), tmp_path / "out", base=lora.base, dtype="float16")
    assert not (tmp_path / "out").exists()


def test_a_check_is_not_made_against_another_adapter(lora):
    converted = lora.resolve()
    lora.edit_adapter(lambda tensors: next(iter(tensors.values())).fill(0))
    with pytest.raises(kev_mlx.KevError, match="has changed since it was converted"):
        fidelity.measure(converted, lora.open())


def test_a_head_of_another_method_is_refused_even_if_an_earlier_version_converted_it(lora, monkeypatch):
    lora.edit_head(lora_placement="question")
    with monkeypatch.context() as earlier:
        earlier.setattr("kev_convert.formats.head._unknown_methods", lambda _: [])
        edit_json(lora.resolve().folder / "kev.json", sha256={})
    with pytest.raises(CheckpointError, match="lora_placement"):
        lora.resolve()


def test_copies_of_a_private_checkpoint_are_private(lora, tmp_path):
    (lora.folder / "head.pt").chmod(0o600)
    for converted in (lora.resolve(), lora.convert(tmp_path / "out")):
        assert not any(path.stat().st_mode & 0o077 for path in (converted.folder, *converted.folder.iterdir()))
