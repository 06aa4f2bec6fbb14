"""Rows that a model was trained, calibrated or fitted on never count towards its figures or its thresholds."""

import json
from pathlib import Path

import pytest

import kev_mlx
from kev_mlx.errors import KevError
from kev_mlx.records.dataset import read_records
from kev_mlx.records.seen import digests_of, seen_digests
from tests.evaluation.material import labelled, results, write_lines
from tests.fitting import material

MONEY = {"money": material.QUESTIONS["money"]}
ROWS = [{"text": row["text"], "money": row["money"]} for row in material.ROWS if row["team"]]
OLD, NEW = ROWS[:60], ROWS[60:80]
ASK = ["--questions", "questions.json"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    kev_mlx.fit(OLD, folder / "fitted", model="demo", questions=MONEY)
    kev_mlx.calibrate(OLD, folder / "calibrated", model="demo", questions=MONEY)
    kev_mlx.train(OLD, folder / "trained", init_from="demo", questions=MONEY, epochs=1, batch=64)
    return folder


@pytest.fixture
def files(run):
    write_lines(Path("old.jsonl"), OLD[::-1])
    write_lines(Path("grown.jsonl"), OLD + NEW)
    Path("questions.json").write_text(json.dumps({"money": MONEY["money"] | {"instructions": "Reworded?"}}))


@pytest.mark.parametrize("name", ["fitted", "calibrated", "trained"])
def test_eval_and_compare_leave_them_out_or_refuse(run, files, models, name):
    model = ["--model", models / name]
    assert "Every row of old.jsonl is also in" in run("eval", "old.jsonl", *ASK, *model, status=1).err
    assert "on every row" in run("compare", "old.jsonl", *ASK, "--model", "demo", *model, status=1).err
    assert "fitted on them: 60 rows" in run("eval", "grown.jsonl", *ASK, *model, "--json", "after.json").out
    assert [row["line"] for row in results("after.json")["rows"]] == list(range(61, 81))

    run("eval", "grown.jsonl", *ASK, "--model", "demo", "--json", "before.json")
    for sides in (
        ["before.json", "after.json"],
        ["grown.jsonl", *ASK, "--model", "demo", *model],
        ["grown.jsonl", *ASK, "after.json", "--model", "demo"],
    ):
        assert "fitted on them: 60 rows" in run("compare", *sides, "--json", "out.json").out
        assert results()["labelled"] == len(NEW)
    assert not any(OLD[0]["text"].encode() in path.read_bytes() for path in (models / name).iterdir())


def test_training_rows_are_remembered_through_a_calibration_and_a_conversion(run, files, models):
    calibration = kev_mlx.calibrate(OLD + NEW, "again", model=models / "trained", questions=MONEY)
    assert calibration.questions == len(NEW) + 9  # and those that training held out
    run("convert", "again", "--out", "converted")
    assert "Every row" in run("eval", "grown.jsonl", *ASK, "--model", "converted", status=1).err


def test_a_fit_and_a_second_training_do_not_measure_on_the_first_ones_rows(models, tmp_path):
    options = {"questions": MONEY}
    assert kev_mlx.fit(OLD + NEW, tmp_path / "fit", model=models / "trained", **options).questions[0].rows == 29
    options |= {"init_from": models / "trained", "epochs": 1, "batch": 64}
    assert kev_mlx.train(OLD, tmp_path / "more", holdout=0.5, **options).changes[0].questions == 9
    with pytest.raises(KevError, match="Every row"):
        kev_mlx.evaluate(OLD, model=tmp_path / "more", questions=MONEY)


def test_a_new_question_about_a_state_that_many_rows_share_is_new():
    rows = [{"state": "A manual.", "questions": {"q": {"type": "noul", "instructions": f"{n}?"}}} for n in range(20)]
    *learned, new = read_records([labelled(), *rows])
    seen = digests_of(learned)
    assert all(seen_digests(seen, record) for record in learned) and not seen_digests(seen, new)
