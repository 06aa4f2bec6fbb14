"""Nothing is lost, half-written or stale."""

import os
import shutil
from types import SimpleNamespace

import numpy as np
import pytest

import kev_convert
from kev_convert import RELEASES, CheckpointError, Converted, Precision
from kev_convert.files import new_folder
from kev_convert.resolving import find_converted
from kev_convert.store import budget
from kev_convert.store.cache import cached_entries
from tests.convert.support import edit_tensors, run, same_tensors, start

UP = "layers.0.mlp.up_proj"
SIXTEEN_GB_MAC = int(10.67 * 2**30)
# Ends the process, with no clean-up, at the first file operation of this kind whose path has this ending.
DIE = """
import os, sys
@sys.addaudithook
def die(event, args):
    if event == {!r} and ".partial" in str(args) and str(args[0]).endswith({!r}):
        os._exit(9)
"""


def retrain(lora):
    """Files of the same size and date, as `cp -p` or a sync tool can leave them."""
    path = lora.folder / "adapter_model.safetensors"
    before = path.stat()
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(np.float32(0.5).tobytes())
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def drafts(folder):
    return list(folder.rglob("*.partial"))


def test_a_second_start_converts_nothing(lora, capsys):
    assert find_converted(str(lora.folder), base=lora.base, dtype="float32") is None
    first = lora.resolve()
    assert "Converting" in capsys.readouterr().err
    (lora.folder / "report.json").write_text("{}")
    shutil.rmtree(lora.base)
    assert lora.resolve() == first == find_converted(str(lora.folder), base=lora.base, dtype="float32")
    assert capsys.readouterr().err == ""


def test_a_retrained_adapter_is_converted_again(lora, tmp_path):
    old = lora.convert(tmp_path / "old")
    assert same_tensors(lora.resolve(), old)
    retrain(lora)
    assert not same_tensors(lora.convert(tmp_path / "new"), old)
    assert not same_tensors(lora.resolve(), old)
    assert len(cached_entries()) == 1


def test_a_recalibrated_head_and_a_changed_base_are_converted_again(lora):
    name, shard = "norm.weight", lora.open().backbone.stored["norm.weight"]
    lora.resolve()
    lora.edit_head(temperature=3.0)
    assert lora.resolve().manifest.temperature == 3
    edit_tensors(shard.path, lambda tensors: tensors[shard.name].fill(1))
    assert set(lora.resolve().read(name)) == {2}


def test_a_failed_reconversion_keeps_the_old_one_but_does_not_serve_it(lora):
    old = lora.resolve()
    (lora.folder / "adapter_model.safetensors").write_bytes(b"half")
    with pytest.raises(CheckpointError, match="damaged"):
        lora.resolve()
    assert Converted.open(old.folder) == old


@pytest.mark.parametrize("existing", ["file", "folder", "model", "source"])
def test_out_never_overwrites(existing, lora, tmp_path):
    out = lora.folder if existing == "source" else tmp_path / "out"
    if existing == "model":
        lora.convert(out)
    elif existing != "source":
        path = out / ".notes" if existing == "folder" else out
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    with pytest.raises(CheckpointError, match="already exists"):
        lora.convert(out, dtype="float16")
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_out_may_be_an_empty_folder_or_a_new_path(lora, tmp_path):
    (tmp_path / "empty").mkdir()
    assert same_tensors(lora.convert(tmp_path / "empty"), lora.convert(tmp_path / "a" / "b [1]"))


def test_of_two_writers_the_first_to_finish_wins(tmp_path):
    out = tmp_path / "out"
    with pytest.raises(CheckpointError, match="already exists"), new_folder(out) as slow:
        with new_folder(out) as quick:
            (quick / "quick").touch()
        (slow / "slow").touch()  # its draft was not cleared as abandoned
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "quick"]


def test_two_processes_convert_once(lora, home):
    processes = [start("convert", lora.folder, "--base", lora.base, "--dtype", "float32") for _ in range(2)]
    errors = "".join(process.communicate(timeout=120)[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert errors.count("Converting") == 1
    assert len(cached_entries()) == 1
    assert not drafts(home)


@pytest.mark.parametrize(("event", "ending"), [("open", "new/model.safetensors"), ("os.rename", "new")])
def test_a_killed_conversion_leaves_no_model_and_the_next_clears_up(event, ending, lora, tmp_path):
    out = tmp_path / "out"
    assert (
        run("convert", lora.folder, "--base", lora.base, "--out", out, setup=DIE.format(event, ending)).returncode == 9
    )
    assert drafts(tmp_path)
    assert not out.exists()
    lora.convert(out)
    assert not drafts(tmp_path)


def test_a_kill_while_replacing_a_stale_conversion_leaves_none(lora, home, tmp_path):
    lora.resolve()
    retrain(lora)
    killed = run("convert", lora.folder, "--base", lora.base, "--dtype", "fp32", setup=DIE.format("os.rename", "new"))
    assert killed.returncode == 9
    assert cached_entries() == []
    expected = lora.convert(tmp_path / "out")
    assert same_tensors(lora.resolve(), expected)
    assert not drafts(home)


def test_a_write_that_runs_out_of_room_leaves_nothing(lora, tmp_path):
    limit = "import resource, sys; sys.dont_write_bytecode = True\n"
    limit += "resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, 300_000))"
    result = run("convert", lora.folder, "--base", lora.base, "--out", tmp_path / "out", setup=limit)
    assert result.returncode == 1
    assert "nothing was saved" in result.stderr
    assert not (tmp_path / "out").exists()
    assert not drafts(tmp_path)


def test_too_little_disk_is_refused_first_with_a_precision_that_fits(lora, tmp_path, monkeypatch, capsys):
    free = budget.disk_needed(lora.open().geometry, Precision("float16"))
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free))
    with pytest.raises(CheckpointError, match=r"needs [\d.]+ MB of disk .* MB is free.*`--dtype float16`"):
        lora.convert(tmp_path / "out")
    assert "Converting" not in capsys.readouterr().err
    lora.convert(tmp_path / "out", dtype="float16")


def test_downloads_count_against_the_disk_that_they_share(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=12 * 10**9))
    arguments = "4b", RELEASES["4b"].geometry, Precision("float16"), tmp_path / "out"
    budget.require_disk(*arguments, [])
    with pytest.raises(CheckpointError, match=r"needs 17\.7 GB"):
        budget.require_disk(*arguments, [(tmp_path / "hub", 93 * 10**8)])


def test_too_little_memory_is_refused_unless_it_is_for_another_machine(lora, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "usable_memory", lambda: budget.WORKING_BYTES)
    for attempt in (lora.resolve, lambda: lora.convert(tmp_path / "out")):
        with pytest.raises(CheckpointError, match="of memory"):
            attempt()
    assert cached_entries() == []
    lora.convert(tmp_path / "out", check_memory=False)
    with pytest.raises(CheckpointError, match="of memory"):
        kev_convert.resolve(str(tmp_path / "out"))


def test_a_16_gb_mac_runs_4b_and_is_offered_9b_in_8_bits(monkeypatch):
    monkeypatch.setattr(budget, "on_gpu", lambda: True)
    monkeypatch.setattr(budget, "usable_memory", lambda: SIXTEEN_GB_MAC)
    assert (kev_convert.default_model(), kev_convert.default_dtype()) == ("4b", "float16")
    with pytest.raises(CheckpointError, match=r"15\.3 GB .* 11\.5 GB.*convert 9b --bits 8 --out.*--model 4b"):
        budget.require_memory("9b", RELEASES["9b"].geometry, Precision("float16"))
    monkeypatch.setattr(budget, "usable_memory", lambda: SIXTEEN_GB_MAC // 2)
    assert kev_convert.default_model() == "0.8b"
