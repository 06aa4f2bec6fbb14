"""Batches written by release fed1701, on a golden checkpoint. Each test cuts one short to make it half-finished."""

import json
import shutil
from pathlib import Path

import pytest
from pytest import approx

from kev_mlx.errors import KevError
from kev_mlx.records.answers import read_answers
from kev_mlx.records.dataset import read_records
from tests.evaluation.material import read_lines, write_lines
from tests.records.test_batch import read_csv
from tests.support import golden

MODEL = ["--model", golden.checkpoint_folder("qwen35-full"), "--dtype", "float32"]
ASK = ["--questions", "questions.json"]
JOBS = {
    "body.out.csv": ["tickets.csv", *ASK, "--column", "body"],
    "rows.out.jsonl": ["tickets.csv", *ASK],
    "requests.out.jsonl": ["requests.jsonl"],
    "states.out.csv": ["states.jsonl", *ASK],
}


@pytest.fixture(autouse=True)
def fixtures(run, tmp_path):
    shutil.copytree(Path(__file__).with_name("format-1"), tmp_path, dirs_exist_ok=True)


def confidences(name):
    if name.endswith(".csv"):
        return {row["line"]: float(row["team.confidence"] or -1) for row in read_csv(name)}
    return {record["line"]: record["answers"]["team"]["confidence"] for record in read_lines(Path(name))}


@pytest.mark.parametrize("name", JOBS)
def test_a_half_finished_batch_resumes_to_the_same_answers(run, name):
    expected, whole = confidences(name), Path(name).read_bytes()
    Path(name).write_bytes(whole[:-20])
    command, status = (
        ["batch", *JOBS[name], "--out", name, "--json", "counts.json", *MODEL],
        3 * name.startswith("body"),
    )
    for unanswered in (1, 0):
        run(*command, status=status)
        counts = json.loads(Path("counts.json").read_text())
        assert counts["resumed"] == counts["answered"] - unanswered > 0
        assert confidences(name) == approx(expected, abs=2e-4)


def test_another_setting_or_a_removed_row_is_still_refused(run):
    command = ["batch", "requests.jsonl", "--out", out := Path("requests.out.jsonl"), *MODEL]
    assert "differs in: orders" in run(*command, "--orders", 2, status=1).err
    write_lines(out, read_lines(out)[1:])
    assert "has been changed" in run(*command, status=1).err


def test_a_batch_that_was_shown_its_labels_is_not_continued(run):
    before = Path("leaked.out.csv").read_bytes()
    assert (
        "shown the column 'team'" in run("batch", "labelled.csv", *ASK, "--out", "leaked.out.csv", *MODEL, status=1).err
    )
    assert Path("leaked.out.csv").read_bytes() == before


def test_it_resumes_with_the_options_that_the_refusal_names(run):
    command = ["batch", "labelled.csv", *ASK, "--out", "leaked.out.csv", *MODEL]
    expected = confidences("leaked.out.csv")
    Path("leaked.out.csv").write_bytes(Path("leaked.out.csv").read_bytes()[:-20])
    same = run(*command, status=1).err.partition("add: ")[2].split()
    assert "differs in: column" in run(*command, *same[:-2], status=1).err
    for unanswered in (1, 0):
        run(*command, *same, "--json", "counts.json")
        counts = json.loads(Path("counts.json").read_text())
        assert counts["resumed"] == counts["answered"] - unanswered > 0
        assert confidences("leaked.out.csv") == approx(expected, abs=2e-4)


def test_its_answers_pair_only_with_the_very_file_that_was_answered():
    out, requests = Path("requests.out.jsonl"), Path("requests.jsonl")
    assert [record.response["id"] for record in read_answers(out, read_records(requests))] == [1001, 1002, 1003, 1004]
    write_lines(requests, read_lines(requests)[::-1])
    with pytest.raises(KevError, match="Nothing shows which request"):
        read_answers(out, read_records(requests))
