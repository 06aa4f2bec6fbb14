"""`kev-mlx fit`, and its folder in the other commands."""

import csv
import json
from dataclasses import replace

import numpy as np
import pytest

import kev_convert
import kev_mlx
from kev_mlx.errors import CheckpointError, KevError
from kev_mlx.fitting import rows as fitting_rows
from kev_mlx.models.local_calibration import LocalCalibration
from tests.fitting.material import OTHER, QUESTIONS, ROWS, TEXTS, assert_same, results

MONEY = {"money": QUESTIONS["money"]}
UNLABELLED = [{"text": text} for text in TEXTS]


@pytest.fixture
def sheet(tmp_path):
    def write(rows, name="rows.csv"):
        with (tmp_path / name).open("w", newline="") as file:
            writer = csv.DictWriter(file, list(rows[0]))
            writer.writeheader()
            writer.writerows(rows)
        (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
        return name, "--questions", "questions.json"

    return write


def test_the_report_the_figures_and_a_second_fit_in_the_same_place(run, sheet, tmp_path):
    data = sheet(ROWS)
    (tmp_path / "rows.csv").chmod(0o600)
    out = run(
        "fit", *data, "--model", "demo", "--out", "router", "--fast", "--tolerance", 0.05, "--json", "fit.json"
    ).out
    assert "team: 200 different rows, 193 labelled. Nothing clearly helps" in out and "hidden states helps" in out
    assert "A shortcut, the state alone through 1 of 2 layers" in out and "times as fast as demo" in out
    before, after, _ = json.loads((tmp_path / "fit.json").read_text())["questions"][2]["metrics"]["acc"]
    assert before[1][1] < after[1][0] and f"{after[0]:.3f} ({after[1][0]:.3f} to {after[1][1]:.3f})" in out
    assert (tmp_path / "router").stat().st_mode & 0o077 == 0

    out = run("fit", *sheet(ROWS[:30]), "--model", "demo", "--out", "router", "--fast").out
    assert "No shortcut. It takes at least 189 rows" in out
    assert "shortcut" not in kev_mlx.load(tmp_path / "router").stages


def test_batch_ask_eval_and_compare_take_a_fit(run, sheet, fitted, tmp_path):
    data, model = sheet(ROWS[:40]), ("--model", fitted.folder)
    stages = [each.stages["money"] for each in results(fitted.kev, TEXTS[:40])]
    assert {*stages} == {"shortcut", "fitted"}
    table = run("batch", *data, *model, "--format", "csv").out
    assert [row["money.stage"] for row in csv.DictReader(table.splitlines())] == stages
    lines = run("batch", *data, *model).out.splitlines()
    assert [json.loads(line)["answers"]["money"]["x_stage"] for line in lines] == stages

    (tmp_path / "request.json").write_text(json.dumps({"state": TEXTS[0], "questions": MONEY}))
    assert json.loads(run("ask", "request.json", *model, "--json").out)["answers"]["money"]["x_stage"] == stages[0]
    data = sheet([row | {"text": f"Hello. {row['text']}"} for row in ROWS[:40]])  # eval leaves out the fitted ones
    run("eval", *data, *model, "--json", "after.json")
    run("eval", *data, "--model", "demo", "--json", "before.json")
    assert "better" in run("compare", "before.json", "after.json").out


@pytest.mark.parametrize(
    "command",
    [
        "convert {fit} --out new",
        "models --remove {fit}",
        "bench --model {fit}",
        "train {data} --init-from {fit} --out new",
        "calibrate {data} --model {fit} --out new",
        "fit {data} --model {fit} --out new",
        "fit {data} --model demo --escalate {fit} --out new",
    ],
)
def test_a_command_that_needs_weights_asks_for_the_parent(run, sheet, fitted, tmp_path, command):
    arguments = command.format(fit=fitted.folder, data=" ".join(sheet(ROWS[:40]))).split()
    assert "its parent" in run(*arguments, status=1).err
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (UNLABELLED, {}, "has a label. Name the labels' column"),
        (ROWS[:19] * 5, {}, "at least 20 different labelled rows, and the data has at most 19"),
        (ROWS, {"tolerance": 2}, "--tolerance is a share"),
        (ROWS, {"tolerance": float("nan")}, "--tolerance is a share"),
        (ROWS, {"escalate": "demo"}, "names the model that is being fitted"),
        (ROWS, {"answers": "answers.jsonl"}, "needs --fast"),
        (ROWS, {"dtype": "float16"}, "already loaded"),
        ([*ROWS, ROWS[0] | {"text": "my order " * 40_000}], {}, "line 201: state: The state has at least"),
    ],
)
def test_what_cannot_be_fitted_is_refused_before_any_pass(demo, tmp_path, rows, options, message):
    passes = demo.engine.stats.passes
    with pytest.raises(KevError, match=message):
        kev_mlx.fit(rows, tmp_path / "fit", model=demo, questions=QUESTIONS, **options)
    assert demo.engine.stats.passes == passes and not any(tmp_path.iterdir())


@pytest.mark.parametrize("names", [["notes.txt"], ["fit.json", "fit.safetensors", "notes.txt"], ["fit.json"]])
def test_only_an_earlier_fit_is_replaced(demo, tmp_path, names):
    for name in names:
        (tmp_path / name).write_text("{}")
    with pytest.raises(CheckpointError, match="already exists"):
        kev_mlx.fit(ROWS, tmp_path, model=demo, questions=QUESTIONS)
    assert sorted(path.name for path in tmp_path.iterdir()) == names


def test_where_nothing_helps_the_fit_is_its_parent(demo, tmp_path):
    team = {"team": QUESTIONS["team"]}
    summary = kev_mlx.fit(ROWS[:60], tmp_path, model=demo, questions=team, columns=["text"])
    assert summary.questions[0].method == "unchanged" and summary.speed_up is None
    [ours], [parents] = (results(kev, TEXTS[:1], team, orders=2) for kev in (kev_mlx.load(tmp_path), demo))
    assert ours.probabilities["team"] == pytest.approx(parents.probabilities["team"], abs=1e-6)


def test_with_no_labels_a_shortcut_learns_from_the_model_or_from_its_logs(demo, run, sheet, tmp_path):
    options = {"model": demo, "questions": QUESTIONS, "fast": True, "tolerance": 0.08}
    own = kev_mlx.fit(UNLABELLED, tmp_path / "own", **options)
    assert [each.tolerance_bounds for each in own.questions] == ["changed answers"] * 3
    assert all(each.harm <= 0.08 and each.shortcut_share and not each.metrics for each in own.questions)

    run("batch", *sheet(UNLABELLED), "--model", "demo", "--out", "answers.jsonl")
    logs = [
        {"request": {"state": text, "questions": QUESTIONS}, "response": json.loads(line)}
        for text, line in zip(TEXTS, (tmp_path / "answers.jsonl").read_text().splitlines(), strict=True)
    ]
    with kev_mlx.load("demo", cache_mb=0) as kev:
        from_batch = kev_mlx.fit(UNLABELLED, tmp_path / "batch", answers="answers.jsonl", **options | {"model": kev})
        tokens = sum(kev.prepare(log["request"]).prompt.tokens for log in logs)
        assert kev.engine.stats.rows < 0.5 * tokens  # the questions ran only to be timed
    from_logs = kev_mlx.fit(logs, tmp_path / "logs", **options | {"questions": None})
    for summary in (from_batch, from_logs):
        assert summary.logged and not own.logged
        for found, wanted in zip(summary.questions, own.questions, strict=True):
            assert found.shortcut_share.value == pytest.approx(wanted.shortcut_share.value, abs=0.05)


def test_requests_may_name_and_order_one_question_differently(demo, tmp_path):
    """The labels are the right ones moved on by one, so that there is much to correct."""
    keys, random = list(QUESTIONS["team"]["criteria"]), np.random.default_rng(0)
    moved = dict(zip(keys, keys[1:] + keys[:1], strict=True))
    rows = [{"text": row["text"], "team": moved[row["team"]]} for row in ROWS[:80] if row["team"]]

    def request(number, row):
        order = random.permutation(keys).tolist() if number else keys
        question = QUESTIONS["team"] | {"criteria": dict.fromkeys(order), "label": row["team"]}
        rare = OTHER | {"instructions": f"Question {number}", "label": "calm"}
        return {"state": row["text"], "questions": {f"q{number}": question, "rare": rare}}

    team = {"team": QUESTIONS["team"]}
    [question] = kev_mlx.fit([request(*each) for each in enumerate(rows)], tmp_path / "varied", model=demo).questions
    assert (question.labels, question.method) == (len(rows), "correction")
    kev_mlx.fit(rows, tmp_path / "plain", model=demo, questions=team)
    assert_same(*(results(kev_mlx.load(tmp_path / name), TEXTS[100:110], team) for name in ("varied", "plain")))


def test_of_too_many_rows_the_labelled_ones_are_kept(demo, tmp_path, monkeypatch):
    monkeypatch.setattr(fitting_rows, "MOST_ROWS", 50)
    rows = [{"text": row["text"], "urgent": row["urgent"] if number >= 170 else ""} for number, row in enumerate(ROWS)]
    urgent = {"urgent": QUESTIONS["urgent"]}
    [question] = kev_mlx.fit(rows * 2, tmp_path, model=demo, questions=urgent, fast=True).questions
    assert (question.rows, question.labels) == (50, 30)


def test_a_locally_calibrated_parent_is_followed_and_is_another_parent(tmp_path):
    random = np.random.default_rng(0)
    arrays = np.zeros(64), np.ones(64), random.normal(size=(5, 64)) / 8, np.ones(5), [-1, 2]
    local = LocalCalibration(*(np.asarray(array, np.float32) for array in arrays)).head_tensors()
    kev_convert.save_calibrated("demo", tmp_path / "parent", 1.0, {}, local=local)
    parent = kev_mlx.load(tmp_path / "parent")
    [question] = kev_mlx.fit(ROWS[:80], tmp_path / "fit", model=parent, questions=MONEY, columns=["text"]).questions
    [ours], [parents] = (
        results(kev, TEXTS[:1], MONEY | {"other": OTHER}) for kev in (kev_mlx.load(tmp_path / "fit"), parent)
    )
    assert ours.stages == {"money": "fitted", "other": "parent"} and question.method == "correction"
    assert ours.probabilities["other"] == pytest.approx(parents.probabilities["other"], abs=1e-5)
    assert not np.allclose(parents.logits["other"], replace(parents, calibration=None).logits["other"])

    description = tmp_path / "fit" / "fit.json"
    description.write_text(description.read_text().replace(json.dumps(str(tmp_path / "parent")), '"demo"'))
    with pytest.raises(CheckpointError, match="not the model that"):
        kev_mlx.load(tmp_path / "fit")


def test_questions_that_differ_only_in_their_ids_are_not_given_one_fit(demo, tmp_path):
    rows = [{"text": text, "urgent": "yes", "spam": "no"} for text in TEXTS[:30]]
    questions = {"urgent": {"type": "noul"}, "spam": {"type": "noul"}}
    with pytest.raises(KevError, match="'urgent' and 'spam' are worded alike"):
        kev_mlx.fit(rows, tmp_path / "out", model=demo, questions=questions)
