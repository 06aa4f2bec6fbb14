"""A run that is stopped, cannot write, or is resumed as another loses nothing and mixes nothing."""

import errno
import json
import os
import resource
import shutil
import signal
from contextlib import nullcontext
from pathlib import Path

import pytest

import kev_mlx
from kev_convert import checkpoint
from kev_mlx import KevError, train
from kev_mlx.training import run as run_module
from kev_mlx.training.trainer import Trainer
from tests.support import golden

STORED = Path(__file__).parent / "fed1701"  # written by that release; `stopped` had made two steps of four
EXPECTED = json.loads((STORED / "expected.json").read_text())
REQUEST = json.loads((STORED / "data.jsonl").read_text().splitlines()[0])
BASE = golden.base_folder("qwen2-lora")
RUN = {"init_from": STORED / "trained", "base": BASE, "lr": 1e-3, "batch": 3, "accum": 1, "epochs": 1, "dtype": "fp32"}


def go(out, **changes):
    return train(changes.pop("data", STORED / "data.jsonl"), out, **RUN | changes)


def probabilities(model):
    with kev_mlx.load(model, base=BASE, dtype="float32") as kev:
        return golden.probabilities(kev, REQUEST)[0]


def before_step(monkeypatch, number, action):
    step = Trainer.step

    def stepping(self, current):
        if current == number:
            monkeypatch.setattr(Trainer, "step", step)
            action()
        return step(self, current)

    monkeypatch.setattr(Trainer, "step", stepping)


def assert_resumes(out, **changes):
    assert go(out, resume=True, **changes).losses == pytest.approx(EXPECTED["losses"], abs=1e-4)


@pytest.mark.parametrize("name", ["trained", "calibrated"])
def test_a_released_versions_checkpoint_answers_as_it_did(name):
    assert probabilities(STORED / name) == pytest.approx(EXPECTED[name], abs=1e-5)


def test_a_released_versions_run_resumes_to_the_same_model(tmp_path):
    shutil.copy(STORED / "stopped.resume.safetensors", tmp_path)
    with pytest.raises(KevError, match="KEV_DATE_FACTS was 0 and is now 1"):
        go(tmp_path / "stopped", resume=True, date_facts=True)
    assert_resumes(tmp_path / "stopped")
    assert probabilities(tmp_path / "stopped") == pytest.approx(EXPECTED["unbroken"], abs=1e-4)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_saves_the_run_as_ctrl_c_does(number, tmp_path, monkeypatch, capsys, request):
    request.addfinalizer(lambda own=signal.signal(number, signal.SIG_DFL): signal.signal(number, own))  # noqa: B008
    before_step(monkeypatch, 2, lambda: signal.getsignal(number) != signal.SIG_DFL and signal.raise_signal(number))
    with pytest.raises(SystemExit, match=str(128 + number)):
        go(tmp_path / "out")
    assert "Stopping after step 2. Repeat the command with --resume" in capsys.readouterr().err
    assert signal.getsignal(number) == signal.SIG_DFL
    assert_resumes(tmp_path / "out")


def test_a_disk_that_fills_in_mid_run_keeps_the_last_save(tmp_path, monkeypatch):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    monkeypatch.setattr(run_module, "SAVE_SECONDS", 0)
    monkeypatch.setattr(
        run_module, "progress", lambda *_: nullcontext(lambda note: None)
    )  # the limit holds for logs too
    before_step(monkeypatch, 2, lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1])))
    try:
        with pytest.raises(KevError, match=r"could not be saved.*with --resume: it goes on after step 2\."):
            go(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in tmp_path.iterdir()] == ["out.resume.safetensors"]
    assert_resumes(tmp_path / "out")


def test_a_disk_that_is_full_at_the_end_loses_no_step(tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(KevError, match=r"No space.*--resume: it goes on after step 4"):
        patch.setattr(checkpoint, "write_tokenizer", full)
        go(tmp_path / "out")
    monkeypatch.delattr(Trainer, "step")
    assert_resumes(tmp_path / "out")


def test_a_run_is_not_resumed_on_changed_base_weights(tmp_path, monkeypatch):
    base = shutil.copytree(BASE, tmp_path / "base", copy_function=shutil.copyfile)
    before_step(monkeypatch, 1, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        go(tmp_path / "out", base=base)
    with (base / "model.safetensors").open("r+b") as file:
        file.seek(-5000, os.SEEK_END)
        file.write(bytes(1000))
    with pytest.raises(KevError, match="the base or the tokenizer has changed"):
        go(tmp_path / "out", base=base, resume=True)
    assert_resumes(tmp_path / "out")  # on another copy of the same base


def test_what_is_learned_from_a_private_file_is_private(tmp_path, monkeypatch):
    data = Path(shutil.copy(STORED / "data.jsonl", tmp_path))
    data.chmod(0o600)
    before_step(monkeypatch, 1, lambda: signal.default_int_handler(signal.SIGINT, None))
    with pytest.raises(KeyboardInterrupt):
        go(tmp_path / "out", data=data)
    assert (tmp_path / "out.resume.safetensors").stat().st_mode & 0o077 == 0
    assert_resumes(tmp_path / "out", data=data)
    assert not any(path.stat().st_mode & 0o077 for path in (tmp_path / "out", *(tmp_path / "out").iterdir()))
