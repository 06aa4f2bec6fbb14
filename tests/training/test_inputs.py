"""What people give `train`: upstream's commands, adapters made with PEFT, sheets, and the server's settings."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import kev_mlx
from kev_convert import open_checkpoint
from kev_convert.formats.adapter import ADAPTER_CONFIG, write_adapter
from kev_convert.formats.head import read_head, write_head
from kev_kernels.device import on_gpu
from kev_mlx import KevError, train
from kev_mlx.training import run as run_module
from kev_mlx.training.source import TrainingSource
from kev_mlx.training.trainer import Trainer
from tests.support import golden
from tests.training.support import TEXTS, origin, ticket, write

SMALL = origin("qwen3-lora") | {"batch": 3, "accum": 1, "epochs": 1, "dtype": "float32"}
BASE = golden.base_folder("qwen3-lora")


@pytest.fixture(autouse=True)
def without_the_hub(monkeypatch):
    """Any Hub id leads to the tiny base."""
    for module in ("checkpoint", "backbone"):
        monkeypatch.setattr(f"kev_convert.{module}.locate", lambda name: Path(name) if Path(name).is_dir() else BASE)


@pytest.fixture
def data(tmp_path):
    return write(tmp_path / "data.jsonl", map(ticket, range(4)))


@pytest.fixture
def parent(tmp_path):
    return shutil.copytree(golden.checkpoint_folder("qwen3-lora"), tmp_path / "parent", copy_function=shutil.copyfile)


def test_upstreams_command_runs_and_its_skill_can_go_on_from_the_result(run, data, parent):
    """The flags and the notes are those of `skills/kev-finetune`."""
    head = read_head(parent / "head.pt")
    flags = f"--device {'mps' if on_gpu() else 'cpu'} --dtype bf16 --base {head.base} --lora 16 --head_dim 256"
    flags += " --lora_targets dense --option_isolation 0 --special_embeddings 0 --weights_dtype fp32 --epochs 1"
    flags += f" --lr 5e-5 --batch 4 --accum 2 --checkpointing 1 --p_none_pair=0.25 --base_revision {head.base_revision}"
    printed = run("train", "--data", data, "--init_from", parent, *flags.split()).out
    assert printed.endswith("To use it: kev-mlx serve --model runs/kev\n")
    args = read_head(Path("runs/kev/head.pt")).notes["args"]
    expected = {"lr": 5e-5, "batch": 4, "accum": 2, "checkpointing": 1, "lora_targets": "dense", "dtype": "bfloat16"}
    assert expected.items() <= args.items() and type(args["checkpointing"]) is int
    assert json.loads(Path("runs/kev/training_config.json").read_text())["args"] == args


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--checkpointing 0", {"checkpointing": False}),
        ("--checkpointing=1", {"checkpointing": True}),
        ("--checkpointing", {"checkpointing": True}),
        ("--no-checkpointing --replay 0 --perm_kl 0.0", {"checkpointing": False}),
        ("--dtype fp32 --weights_dtype bf16", {"dtype": "bf16"}),
    ],
)
def test_upstreams_spellings(run, monkeypatch, flags, expected):
    def stop(data, out, **given):
        assert data == Path("my_data.jsonl") and expected.items() <= given.items()
        raise KevError("as expected")

    monkeypatch.setattr(run_module, "train", stop)
    assert "as expected" in run("train", *flags.split(), "my_data.jsonl", "--out", "out", status=1).err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--device cuda", "this machine trains on its"),
        ("--replay 2000", "Add the records that you want to DATA"),
        ("--option_isolation 1", "train with upstream Kev"),
        ("--full_ft 1", "Use --lora 0"),
        ("--base Qwen/Qwen3-0.6B-Base", "is neither a folder nor the base of"),
        ("--base kev-fixtures/qwen3-tiny-base --base_revision other", "is neither a folder nor the base of"),
        ("--dev other.jsonl --holdout 0.2", "not both"),
    ],
)
def test_what_cannot_be_done_says_what_to_do(run, data, flags, message):
    model = golden.checkpoint_folder("qwen3-lora")
    assert message in run("train", data, "--init_from", model, "--out", "out", *flags.split(), status=1).err


def test_an_adapter_of_some_layers_goes_on_as_one(data, parent, tmp_path):
    whole = open_checkpoint(str(parent), base=BASE).adapter
    first = {name: pair for name, pair in whole.pairs.items() if name.startswith("layers.0.")}
    write_adapter(parent, replace(whole, pairs=first), "base")
    config = json.loads((parent / ADAPTER_CONFIG).read_text()) | {"layers_to_transform": [0]}
    (parent / ADAPTER_CONFIG).write_text(json.dumps(config))
    with pytest.raises(KevError, match=r"--lora-targets is all, but .* has a set of its own"):
        train(data, tmp_path / "out", **SMALL | {"init_from": parent}, lora_targets="all")
    train(data, tmp_path / "out", **SMALL | {"init_from": parent})
    assert set(open_checkpoint(str(tmp_path / "out"), base=BASE).adapter.pairs) == set(first) != set(whole.pairs)
    assert json.loads((tmp_path / "out" / ADAPTER_CONFIG).read_text())["target_modules"] == sorted(first)


def test_with_date_facts_it_trains_on_the_text_that_is_served(run, tmp_path, monkeypatch):
    dated, seen, batches = ticket(0) | {"state": "Ordered on 2024-01-05, came on 2024-03-01."}, [], Trainer.batches
    plain = golden.load("qwen3-lora").prepare(dated).prompt.state
    monkeypatch.setenv("KEV_DATE_FACTS", "1")
    monkeypatch.setattr(Trainer, "batches", lambda *given: seen.extend(found := batches(*given)) or found)
    data, dev = write(tmp_path / "data.jsonl", [dated]), write(tmp_path / "dev.jsonl", [ticket(1)])
    printed = run("train", data, "--dev", dev, "--out", "out", "--init-from", SMALL["init_from"], "--base", BASE).out
    served = kev_mlx.load("out", base=BASE).prepare(dated).prompt.state
    assert seen[0].prompts[0].state.tolist() == served.tolist() != plain.tolist()
    assert "To use it: KEV_DATE_FACTS=1 kev-mlx serve" in printed


def test_a_scaled_adapter_is_not_trained_as_if_it_were_whole(data, tmp_path, monkeypatch):
    monkeypatch.setenv("KEV_LORA_SCALE", "0.5")
    with pytest.raises(KevError, match="KEV_LORA_SCALE"):
        train(data, tmp_path / "out", **SMALL)


def test_a_sheet_and_rows_in_memory_train_as_their_requests_do(run, tmp_path):
    question = {"type": "choice", "criteria": dict.fromkeys(TEXTS)}
    rows = [{"id": f"T{n}", "body": ticket(n)["state"], "queue": list(TEXTS)[n % 3], "agent": "x"} for n in range(7)]
    requests = [{"state": row["body"], "questions": {"team": question | {"label": row["queue"]}}} for row in rows]
    rows.append({"id": "T9", "body": "Not yet routed", "queue": "", "agent": "x"})
    with Path("export.csv").open("w", newline="") as file:
        csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    Path("questions.json").write_text(json.dumps({"team": question}))
    flags = [word for name, value in SMALL.items() for word in (f"--{name}", value)]
    sheet = ["export.csv", "--questions", "questions.json", "--column", "body", "--label", "team=queue"]
    assert "team on 1 row" in run("train", *sheet, "--out", "sheet", *flags).err
    expected = pytest.approx(train(requests, "requests", **SMALL).losses, abs=1e-4)
    assert json.loads(Path("sheet/training_metrics.json").read_text())["losses"] == expected
    reading = {"questions": {"team": question}, "columns": ["body"], "labels": {"team": "queue"}}
    assert train(rows, "rows", **SMALL, **reading).losses == expected


def test_a_revision_is_used_where_the_parent_pins_none(parent, monkeypatch):
    head, opened = read_head(parent / "head.pt"), []
    write_head(parent / "head.pt", replace(head, base_revision=None))
    monkeypatch.setattr("kev_convert.backbone.locate", lambda name: opened.append(name) or BASE)
    TrainingSource(parent, f"{head.base}@v2")
    assert opened == [f"{head.base}@v2"]
