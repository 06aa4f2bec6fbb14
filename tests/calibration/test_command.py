import json
from pathlib import Path

import pytest
from pytest import approx

from tests.evaluation.material import BASE, TINY, labelled, read_lines, write_lines
from tests.support import golden


def results(name="out.json"):
    return json.loads(Path(name).read_text(encoding="utf-8"))


@pytest.fixture
def data(run):
    teams = ["billing", "shipping", "returns"]
    records = [labelled(f"ticket {i}", teams[i % 3], i % 2 == 0, i % 2, source="ab"[i < 5]) for i in range(20)]
    return write_lines(Path("data.jsonl"), records)


def test_a_calibrated_copy_answers_at_the_fitted_temperature(run, data):
    run("calibrate", data, "--out", "fitted", "--json", "fit.json", *TINY)
    run("calibrate", data, "--model", "fitted", *BASE, "--json", "out.json")
    fit = results("fit.json")
    assert results()["settings"]["temperature"] == approx(fit["temperature"])
    assert results()["before"]["nll"] == approx(fit["after"]["nll"])
    assert fit["after"]["nll"] < fit["before"]["nll"]
    assert "already exists" in run("calibrate", data, "--out", "fitted", *TINY, status=1).err


def test_a_fit_to_answers_that_are_all_right_is_not_saved(run):
    [response] = golden.load("qwen2-lora").decide_many([labelled()])
    team, urgent, mood = response.answers.values()
    write_lines(Path("data.jsonl"), [labelled("Late.", team.choice, urgent.noul > 0.5, round(mood.score))])
    assert "was not saved" in run("calibrate", "data.jsonl", "--out", "fitted", *TINY, status=1).err
    assert not Path("fitted").exists()


def test_a_servers_temperature_is_undone_before_the_fit(run, server):
    write_lines(
        Path("data.jsonl"), [{"state": "", "questions": {"q": {"type": "noul", "label": i > 1}}} for i in range(10)]
    )
    server.probabilities = lambda *question: [1 / 17, 16 / 17]  # the square of the true odds
    server.card = {"name": "jev-latest", "temperature": 0.5}
    run("calibrate", "data.jsonl", "--url", server.url, "--json", "out.json")
    assert (results()["shipped_temperature"], results()["temperature"]) == (0.5, 1.0)


def test_a_saved_run_gives_the_same_temperature_without_the_model(run, data):
    run("eval", data, "--json", "run.json", "--order-check", 0, "--orders", 2, *TINY)
    run("calibrate", data, "--json", "live.json", "--orders", 2, *TINY)
    assert "measured with --orders 2" in run("calibrate", "run.json", "--json", "out.json").out
    assert results()["fold_temperatures"] == results("live.json")["fold_temperatures"]
    assert results()["after"] == approx(results("live.json")["after"], abs=1e-4)
    assert "holds no model" in run("calibrate", "run.json", "--out", "fitted", status=1).err
    assert "saved by `eval --json`" in run("calibrate", "--rows", "rows.json", status=1).err


def test_two_files_are_calibrated_on_as_one(run, data):
    records = read_lines(data)
    halves = write_lines(Path("a.jsonl"), records[:8]), write_lines(Path("b.jsonl"), records[8:])
    run("calibrate", data, "--json", "whole.json", *TINY)
    assert "on a.jsonl and b.jsonl" in run("calibrate", *halves, "--json", "out.json", *TINY).out
    assert results()["after"] == approx(results("whole.json")["after"], abs=1e-4)
    write_lines(halves[1], [labelled(), labelled("word " * 70_000)])
    assert "b.jsonl, line 2" in run("calibrate", *halves, *TINY, status=1).err
