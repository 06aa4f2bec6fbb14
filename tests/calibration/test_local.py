"""A calibration that is sure only of questions like those that the model got right."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from pytest import approx

import kev_convert
import kev_mlx
from kev_convert.formats.head import head_shapes, read_head, write_head
from kev_convert.store.releases import DEMO_FOLDER
from kev_mlx.calibration import local as local_module
from kev_mlx.calibration import run as run_module
from kev_mlx.calibration.answers import Answers
from kev_mlx.calibration.choosing import choose_calibration
from tests.evaluation.material import random_rows
from tests.support import golden

TEXTS = {
    "billing": "I was charged twice for the {}",
    "shipping": "My {} still has not arrived",
    "returns": "The {} is too small, I want to exchange it",
}
THINGS = ["order", "jacket", "bicycle", "lamp", "parcel", "chair", "phone", "watch"]
ENDINGS = ["", ". Thanks", ". Please help", ". No rush", " today"]
TEAM = {"type": "choice", "instructions": "Which team?", "criteria": dict.fromkeys(TEXTS)}
BILLING = {"type": "noul", "instructions": "Is this about billing?"}
REQUEST = {"state": "I was charged twice for the boots", "questions": {"team": TEAM, "billing": BILLING}}


def tickets():
    """The demo model knows the team. The other question's labels are drawn by lot, so it is sure of them in vain."""
    random = np.random.default_rng(0)
    return [
        {
            "state": text.format(thing) + ending,
            "questions": {"team": TEAM | {"label": team}, "billing": BILLING | {"label": bool(random.integers(2))}},
        }
        for team, text in TEXTS.items()
        for thing in THINGS
        for ending in ENDINGS
    ]


@pytest.fixture(scope="module")
def calibrated(tmp_path_factory):
    out = tmp_path_factory.mktemp("local") / "model"
    assert kev_mlx.calibrate(tickets(), out, model="demo", dtype="float32").method == "local"
    return out


def probabilities(model, *requests, **settings):
    with kev_mlx.load(model, dtype="float32", **settings) as kev:
        return np.concatenate(golden.probabilities(kev, *requests or [REQUEST]))


def clustered(count, informed):
    """Two clusters of hidden rows. The model knows the first; and the second, if `informed`."""
    random, questions = np.random.default_rng(0), random_rows(count, spread=4)
    second = np.arange(count) % 2 == 1
    if not informed:
        questions = [
            replace(q, label=int(random.integers(len(q.keys)))) if s else q
            for q, s in zip(questions, second, strict=True)
        ]
    rows = random.normal(size=(count, 1, 32)) + 2 * random.normal(size=(2, 1, 32))[second.astype(int)]
    return Answers(questions, questions, list(rows.astype(np.float32)))


def test_it_trusts_the_known_and_doubts_both_the_guessed_and_the_new():
    answers = clustered(400, informed=False)
    fit = choose_calibration(answers)
    assert fit.local_out_of_fold["nll"] < fit.out_of_fold["nll"] - 0.1
    known, guessed = (fit.local.calibration.factors(np.concatenate(answers.option_rows[i::2])) for i in (0, 1))
    new = fit.local.calibration.factors(np.random.default_rng(1).normal(0, 50, (20, 32)).astype(np.float32))
    assert np.median(known) / fit.local.temperature == approx(1, abs=0.3)
    assert np.median(guessed) < 0.15 and np.median(new) < 0.15


@pytest.mark.parametrize(("count", "informed", "asked"), [(400, True, False), (60, False, False), (400, False, True)])
def test_uniform_or_few_labels_get_one_temperature(count, informed, asked):
    fit = choose_calibration(clustered(count, informed), one_temperature=asked)
    assert fit.method == "temperature" and fit.stored == (fit.temperature, {})


def test_labels_that_the_model_cannot_match_get_a_warning_and_not_a_model_that_guesses():
    served, _, rows = clustered(400, informed=False)
    fit = choose_calibration(Answers(served[1::2], served[1::2], rows[1::2]))
    assert fit.local_out_of_fold["nll"] < fit.out_of_fold["nll"] - 0.1
    assert fit.method == "temperature" and fit.at_grid_end


def test_the_neighbours_are_bounded(monkeypatch):
    monkeypatch.setattr(local_module, "MOST_NEIGHBOURS", 80)
    assert choose_calibration(clustered(200, informed=False)).local.calibration.neighbours.shape == (80, 32)


def test_the_saved_model_is_sure_only_where_it_was_right(calibrated):
    before, after = probabilities("demo"), probabilities(calibrated)
    assert min(before[0], before[4], after[0]) > 0.9 and 0.5 < after[4] < 0.7


def test_questions_stay_isolated_and_ids_play_no_part(calibrated):
    alone = [{"state": REQUEST["state"], "questions": {"x": q}, "_meta": {"source": "y"}} for q in (TEAM, BILLING)]
    assert probabilities(calibrated, *alone) == approx(probabilities(calibrated), abs=1e-4)


def test_every_way_of_asking_gives_the_calibrated_answer(calibrated, run):
    expected = probabilities(calibrated)
    with kev_mlx.load(calibrated, dtype="float32") as kev:
        for _ in range(2):  # the second time from memory
            assert kev.decide(**REQUEST).nouls["billing"].noul == approx(expected[4], abs=2e-4)
        first = kev.permute({"request": REQUEST, "question": "team", "n_perm": 3}).runs[0]
        assert list(first.probabilities.values()) == approx(expected[:3], abs=2e-4)
    Path("requests.jsonl").write_text(json.dumps(REQUEST))
    run("batch", "requests.jsonl", "--out", "answers.jsonl", "--model", calibrated, "--dtype", "float32")
    assert json.loads(Path("answers.jsonl").read_text())["answers"]["billing"]["noul"] == approx(expected[4], abs=2e-4)


@pytest.mark.parametrize("orders", [1, 3])
def test_a_converted_model_is_calibrated_to_what_was_measured(tmp_path, orders):
    plain, out = kev_convert.convert("demo", tmp_path / "plain", dtype="float32"), tmp_path / "out"
    fit = kev_mlx.calibrate(tickets(), out, model=plain.folder, orders=orders)
    again = kev_mlx.calibrate(tickets(), model=out, orders=orders)
    assert (
        again.before["nll"] == approx(fit.local_out_of_fold["nll"], abs=0.05) and again.before["nll"] < fit.after["nll"]
    )
    assert again.local_out_of_fold == approx(fit.local_out_of_fold, abs=1e-3)  # it starts from the head's own logits


def test_conversion_carries_it_and_the_fingerprint_holds_it(calibrated, tmp_path):
    converted = kev_convert.convert(str(calibrated), tmp_path / "converted", dtype="float32")
    assert probabilities(converted.folder) == approx(probabilities(calibrated), abs=1e-5)
    other, head = shutil.copytree(calibrated, tmp_path / "other"), read_head(calibrated / "head.pt")
    write_head(other / "head.pt", replace(head, tensors=head.tensors | {"local.curve": np.float32([0, 1])}))
    assert kev_mlx.load(other).fingerprint != kev_mlx.load(calibrated).fingerprint
    write_head(other / "head.pt", replace(head, tensors=head.tensors | {"local.curve": np.float32([0])}))
    with pytest.raises(kev_mlx.CheckpointError, match=r"local\.curve"):
        kev_mlx.load(other)


def test_upstream_refuses_it_and_loads_the_one_temperature_copy(calibrated, tmp_path):
    torch = pytest.importorskip("torch")
    fit = kev_mlx.calibrate(tickets(), tmp_path / "one", model=calibrated, one_temperature=True)
    assert set(read_head(tmp_path / "one" / "head.pt").tensors) == set(head_shapes(1, 1))
    assert probabilities(tmp_path / "one") == approx(probabilities("demo", temperature=fit.temperature), abs=1e-5)
    head = torch.nn.ModuleDict({side: torch.nn.Linear(64, 64) for side in "qk"})
    head.load_state_dict(torch.load(tmp_path / "one" / "head.pt", weights_only=True)["head"])
    with pytest.raises(RuntimeError, match="Unexpected key"):
        head.load_state_dict(torch.load(calibrated / "head.pt", weights_only=True)["head"])


def test_train_calibrates_in_the_same_way_and_can_start_from_the_result(calibrated, tmp_path):
    first, *dev = tickets()
    report = kev_mlx.train([first], tmp_path / "out", init_from=calibrated, dev=dev, check=[dev[:20]], epochs=1)
    assert report.calibration == "local"
    measured = [kev_mlx.calibrate(dev[:20], model=model).before["nll"] for model in (calibrated, tmp_path / "out")]
    change = report.changes[1].metrics["nll"]
    assert [change.reference, change.candidate] == approx(measured, abs=5e-3)


def test_the_command_reads_a_private_sheet_and_says_what_it_chose(run):
    lines = (
        f'"{t["state"]}",{t["questions"]["team"]["label"]},{t["questions"]["billing"]["label"]}' for t in tickets()
    )
    Path("export.csv").write_text("\n".join(["body,queue,billing", *lines]))
    Path("export.csv").chmod(0o600)
    Path("questions.json").write_text(json.dumps(REQUEST["questions"]))
    command = ["calibrate", "export.csv", "--questions", "questions.json", "--label", "team=queue", "--model", "demo"]
    command += ["--json", "fit.json"]
    printed = run(*command).out
    assert "Chose a local calibration" in printed and "KEV_TEMPERATURE" not in printed
    run(*command, "--out", "out")
    assert json.loads(Path("fit.json").read_text())["method"] == "local"
    assert not any(Path(name).stat().st_mode & 0o077 for name in ("fit.json", "out", "out/head.pt"))
    assert "is not a calibration's figures" in run(*command[:-1], "questions.json", status=1).err


def test_a_model_that_changes_meanwhile_is_not_given_the_fit(calibrated, tmp_path, monkeypatch):
    model = shutil.copytree(DEMO_FOLDER, tmp_path / "model", copy_function=shutil.copyfile)

    def choose(*given):
        shutil.copyfile(calibrated / "head.pt", model / "head.pt")
        return choose_calibration(*given)

    monkeypatch.setattr(run_module, "choose_calibration", choose)
    with pytest.raises(kev_mlx.KevError, match="changed while"):
        kev_mlx.calibrate(tickets()[:40], tmp_path / "out", model=model)
    assert not (tmp_path / "out").exists()
