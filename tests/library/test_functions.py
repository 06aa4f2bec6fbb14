"""The commands as functions: what they accept, and what they say of a mistake."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path

import pytest

import kev_convert
import kev_mlx
from kev_mlx import KevError
from kev_server import create_app

EXAMPLES = Path(__file__).parents[2] / "examples"
EXPORT, QUESTIONS = EXAMPLES / "export.csv", EXAMPLES / "routing.json"
ROWS = [{"subject": "Zoë", "body": "My parcel is late."}, {"subject": "Bill", "body": "I was charged twice."}]


def test_a_misspelt_keyword_is_named_with_the_right_one(demo, evaluation, tmp_path):
    calls = [
        lambda **wrong: kev_mlx.evaluate(EXPORT, model=demo, **wrong),
        lambda **wrong: kev_mlx.compare(evaluation, evaluation, **wrong),
        lambda **wrong: kev_mlx.calibrate(EXPORT, model=demo, **wrong),
        lambda **wrong: kev_mlx.answer_file(EXPORT, model=demo, **wrong),
        lambda **wrong: kev_mlx.fit(EXPORT, tmp_path / "out", model=demo, **wrong),
        lambda **wrong: kev_mlx.train(EXPORT, tmp_path / "out", init_from="demo", **wrong),
    ]
    for call in calls:
        with pytest.raises(KevError, match=r"Unknown keyword 'column'. Did you mean 'columns'\?"):
            call(questions=QUESTIONS, column="body")
    with pytest.raises(KevError, match="Did you mean 'orders'"):
        kev_mlx.load("demo", order=2)


def test_a_model_that_would_not_be_used_is_refused(evaluation):
    with pytest.raises(KevError, match="Leave out: model"):
        kev_mlx.compare(evaluation, evaluation, model="demo")
    assert kev_mlx.compare(evaluation, evaluation, model=None, url=None).same_model  # None leaves an option out


def test_a_loaded_model_is_not_taken_for_a_name(demo, tmp_path):
    for call in (lambda: kev_mlx.load(demo), lambda: kev_mlx.train(EXPORT, tmp_path / "out", init_from=demo)):
        with pytest.raises(TypeError, match="not Kev"):
            call()
    with pytest.raises(KevError, match=r"as `kev_mlx\.load` returns it"):
        create_app("demo")


def test_a_path_names_a_model():
    folder = kev_convert.resolve("demo").folder
    assert kev_convert.resolve(folder).folder == folder


def test_fitting_a_closed_model_says_so(tmp_path):
    (closed := kev_mlx.load("demo")).close()
    with pytest.raises(kev_mlx.ModelError, match="closed"):
        kev_mlx.fit(EXPORT, tmp_path / "out", questions=QUESTIONS, model=closed)


def test_an_evaluation_stands_for_its_saved_run(demo, evaluation, tmp_path):
    (saved := tmp_path / "run.json").write_bytes(evaluation.to_json())
    assert kev_mlx.calibrate(evaluation).figures() == kev_mlx.calibrate(saved).figures()
    with pytest.raises(KevError, match=r"run\.json is a saved run"):
        kev_mlx.calibrate([EXPORT, saved])
    for name, run in (("a.csv", evaluation), ("b.csv", saved)):
        kev_mlx.answer_file(ROWS, tmp_path / name, questions=QUESTIONS, model=demo, thresholds=run)
    assert (tmp_path / "a.csv").read_bytes() == (tmp_path / "b.csv").read_bytes()
    assert b",automatic," in (tmp_path / "a.csv").read_bytes()


def test_answers_print_where_standard_output_takes_only_text(demo):
    with redirect_stdout(io.StringIO()) as printed:
        kev_mlx.answer_file(ROWS, questions=QUESTIONS, model=demo)
    assert [json.loads(line)["row"] for line in printed.getvalue().splitlines()] == ROWS
