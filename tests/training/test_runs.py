import json
import shutil

import mlx.core as mx
import pytest
from typer.main import get_command
from typer.testing import CliRunner

import kev_mlx
from kev_convert import CheckpointError, open_checkpoint
from kev_mlx.calibration.answers import Answers
from kev_mlx.calibration.choosing import choose_calibration
from kev_mlx.cli import app
from kev_mlx.cli.upstream import translate
from kev_mlx.errors import KevError
from kev_mlx.evaluation.bootstrap import Difference
from kev_mlx.evaluation.metrics import metrics
from kev_mlx.evaluation.scored import score_logits, score_probabilities
from kev_mlx.training import memory, run
from kev_mlx.training.recipe import Recipe
from kev_mlx.training.report import Change
from kev_mlx.training.resume import lock_output
from kev_mlx.training.run import train
from kev_mlx.training.source import TrainingSource
from kev_mlx.training.trainer import Trainer
from tests.support import golden
from tests.training.support import origin, records, ticket, write

SMALL = origin("qwen2-lora") | {"lr": 1e-3, "batch": 2, "accum": 1, "dtype": "float32"}


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data.jsonl", map(ticket, range(7)))


def served_metrics(model, name, tickets):
    kev, rows = kev_mlx.load(model, base=golden.base_folder(name), dtype="float32"), []
    for record in records(tickets):
        rows += score_probabilities(record, kev.run([kev.prepare(record.request)])[0].probabilities)
    return metrics(rows)


def test_the_command_learns_from_a_bare_base(tmp_path):
    data, out = write(tmp_path / "data.jsonl", map(ticket, range(80))), tmp_path / "out"
    flags = ["--base", golden.base_folder("qwen3-lora"), "--out", out, "--lr", 2e-3, "--batch", 4, "--accum", 1]
    flags += ["--epochs", 3, "--lora", 4, "--head_dim", 32, "--lora-targets", "attn", "--holdout", 0.25]
    result = CliRunner().invoke(app, ["train", *map(str, [data, *flags])])
    assert result.exit_code == 0, result.exception
    assert "Better than before in accuracy and log loss." in result.stdout
    assert "Training on 60 records in 45 steps; 20 are held out." in result.stderr
    assert "0:00:00 left  step 45/45  loss" in result.stderr and "tokens/s" in result.stderr
    checkpoint = open_checkpoint(str(out))  # which finds its base
    assert (checkpoint.adapter.rank, checkpoint.adapter.scale, checkpoint.head.head_dim) == (4, 2, 32)
    assert all("self_attn" in name for name in checkpoint.adapter.pairs)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.jsonl", "out"]


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen35-full"])
def test_the_report_is_what_the_served_models_give(name, data, tmp_path, capsys):
    judged, old = [ticket(number) for number in range(20, 24)], [ticket(30), ticket(31)]
    dev, check = write(tmp_path / "dev.jsonl", [*judged, ticket(0)]), write(tmp_path / "old.jsonl", old)
    report = train(data, tmp_path / "out", **SMALL | origin(name), epochs=1, dev=dev, check=[check])
    assert "dev.jsonl: it is also in the training data" in capsys.readouterr().err
    for change, tickets in zip(report.changes, (judged, old), strict=True):
        before, after = (served_metrics(m, name, tickets) for m in (golden.checkpoint_folder(name), tmp_path / "out"))
        assert change.metrics["nll"].reference == pytest.approx(before["nll"], abs=1e-3)
        assert change.metrics["nll"].candidate == pytest.approx(after["nll"], abs=5e-3)
        assert abs(after["nll"] - before["nll"]) > 0.02


def test_init_from_inherits_and_records_its_parent(data, tmp_path):
    train(data, tmp_path / "out", **origin("qwen3-lora"), bits=8)
    head = open_checkpoint(str(tmp_path / "out"), base=golden.base_folder("qwen3-lora")).head
    expected = golden.MANIFEST["qwen3-lora"]
    assert (head.base, head.base_revision, head.lora) == (expected["base"], expected["base_revision"], 16)
    assert len(head.notes["init_source"]["weights_sha256"]) == 64
    settings = json.loads((tmp_path / "out" / "training_config.json").read_text())["args"]
    assert (settings["lr"], settings["epochs"], settings["bits"]) == (2e-5, 2, 8)
    assert TrainingSource(None, str(golden.base_folder("qwen3-lora"))).recipe({}).lr == 2e-4


def interrupt_at(monkeypatch, last, then=lambda: None):
    """After the step has changed the weights, and before the loop has heard of it."""
    step = Trainer.step

    def interrupted(self, number):
        result = step(self, number)
        if number == last:
            then()
            monkeypatch.setattr(Trainer, "step", step)
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(Trainer, "step", interrupted)


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen35-full"])
def test_a_resumed_run_ends_with_the_weights_of_an_unbroken_one(name, data, tmp_path, monkeypatch):
    settings = SMALL | origin(name) | {"batch": 3}
    unbroken = train(data, tmp_path / "unbroken", **settings)
    monkeypatch.setattr(run, "SAVE_SECONDS", 0)
    # A copy taken while the run is live is what a crash would leave.
    files = [tmp_path / f"{folder}.resume.safetensors" for folder in ("stopped", "crashed")]
    interrupt_at(monkeypatch, 1, then=lambda: shutil.copy(*files))
    with pytest.raises(KeyboardInterrupt):
        train(data, tmp_path / "stopped", **settings)
    for folder in ("stopped", "crashed"):
        resumed = train(data, tmp_path / folder, **settings, resume=True)
        assert resumed.losses == pytest.approx(unbroken.losses, abs=1e-4)
        if mx.default_device() == mx.cpu:  # a GPU adds scattered gradients in no fixed order
            for path in [*(tmp_path / "unbroken").glob("*.safetensors"), tmp_path / "unbroken" / "head.pt"]:
                assert (tmp_path / folder / path.name).read_bytes() == path.read_bytes()
    assert not any(file.exists() for file in files)


def test_an_unfinished_run_is_neither_overwritten_nor_resumed_as_another(data, tmp_path, monkeypatch):
    out, file = tmp_path / "out", tmp_path / "out.resume.safetensors"
    with pytest.raises(KevError, match="nothing to resume"):
        train(data, out, **SMALL, resume=True)
    interrupt_at(monkeypatch, 1)
    with pytest.raises(KeyboardInterrupt):
        train(data, out, **SMALL)
    saved = file.read_bytes()
    with pytest.raises(KevError, match="Add --resume"):
        train(data, out, **SMALL)
    with pytest.raises(KevError, match=r"--lr was 0\.001 and is now 0\.1"):
        train(data, out, **SMALL | {"lr": 0.1}, resume=True)
    with pytest.raises(KevError, match="the training data has changed"):
        train(write(tmp_path / "other.jsonl", map(ticket, range(1, 8))), out, **SMALL, resume=True)
    with pytest.raises(KevError, match="the starting model has changed"):
        train(data, out, **SMALL | origin("qwen3-lora"), resume=True)
    with lock_output(out, resume=True), pytest.raises(KevError, match="Another run"):
        assert file.read_bytes() == saved
        train(data, out, **SMALL, resume=True)
    file.write_bytes(saved[:-100])
    with pytest.raises(CheckpointError, match="damaged"):
        train(data, out, **SMALL, resume=True)


LONG = ticket(1) | {"state": "word " * 5000}
WORDY = ticket(1) | {"questions": {"q": {"type": "noul", "instructions": "word " * 5000, "label": True}}}
MISLABELLED = ticket(1) | {"questions": {"q": {"type": "score", "criteria": ["a", "b"], "label": 1.9}}}


@pytest.mark.parametrize(
    ("last", "settings", "message"),
    [
        (LONG, {}, r"line 8: The state has [\d,]+ tokens\. Shorten it, or raise --max-state"),
        (WORDY, {}, "line 8: The questions have"),
        (MISLABELLED, {}, "line 8: questions.q.label"),
        (ticket(7), {"lora": 4}, "--lora is 4, but .* has 16"),
        (ticket(7), {"lora_targets": "qv"}, "--lora-targets is qv"),
        (ticket(7), {"lr": float("nan")}, "--lr cannot be nan"),
        (ticket(7), {"epochs": 0}, "--epochs cannot be 0"),
        (ticket(7), {"p_none": 0.9}, "more than 1"),
        (ticket(7), origin("qwen35-full") | {"bits": 8}, "trains every weight"),
        (ticket(7), {"init_from": None, "base": None}, "Give --init-from"),
    ],
)
def test_faults_are_refused_before_any_weights_load(last, settings, message, tmp_path, monkeypatch):
    monkeypatch.delattr(TrainingSource, "network")
    data = write(tmp_path / "data.jsonl", [*map(ticket, range(7)), last])
    with pytest.raises(KevError, match=message):
        train(data, tmp_path / "out", **SMALL | settings)
    assert list(tmp_path.iterdir()) == [data]


def test_an_occupied_folder_a_leaking_dev_file_and_too_little_memory_are_refused(data, tmp_path, monkeypatch):
    monkeypatch.delattr(TrainingSource, "network")
    with pytest.raises(CheckpointError, match="already exists"):
        train(data, tmp_path, **SMALL)
    with pytest.raises(KevError, match="also in the training data"):
        train(data, tmp_path / "out", **SMALL, dev=data)
    monkeypatch.setattr(memory, "usable_memory", lambda: 10**6)
    with pytest.raises(KevError, match=r"needs about .* Try --batch 1"):
        train(data, tmp_path / "out", **SMALL)


def test_a_record_past_upstreams_limit_is_trained_on_whole(tmp_path):
    data = write(tmp_path / "data.jsonl", [ticket(0) | {"state": "a " * 600}])
    report = train(data, tmp_path / "out", **SMALL, epochs=1, dev=write(tmp_path / "dev.jsonl", [ticket(1)]))
    assert report.tokens > 600


def test_a_few_right_answers_do_not_make_the_model_certain():
    rows = [
        row
        for record in records(map(ticket, range(6)))
        for row in score_logits(
            record,
            {
                name: [i == label.index for i in range(len(record.questions[name].keys))]
                for name, label in record.labels.items()
            },
        )
    ]
    rows = [row.at(2.4) for row in rows]
    fit = choose_calibration(Answers(rows, rows, []))
    assert (fit.stored[0], fit.temperature) == (2.4, 0.25)


@pytest.mark.parametrize(
    ("accuracy", "loss", "verdict"),
    [
        (0, 0, "The change is within noise"),
        (0, -1, "Better than before in log loss. The change in accuracy is within noise."),
        (-1, 1, "WORSE than before in accuracy and log loss."),
        (1, 1, "WORSE than before in log loss, though better in accuracy."),
    ],
)
def test_the_verdict_is_plain(accuracy, loss, verdict):
    changes = {name: Difference(0, x, x, (x - 0.5, x + 0.5), not x) for name, x in (("acc", accuracy), ("nll", loss))}
    assert Change("dev", 1, changes, {}).verdict.startswith(verdict)


def test_every_setting_has_a_flag_in_both_spellings():
    options = {option.name: option.opts for option in get_command(app).commands["train"].params}
    assert set(Recipe.model_fields) <= set(options)
    assert all(translate([f"--{name}"]) == options[name][:1] for name in ("init_from", *Recipe.model_fields))
