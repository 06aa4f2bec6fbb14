import json
import subprocess
import sys
from importlib import import_module
from itertools import permutations
from pathlib import Path

import pytest

import kev_mlx
from kev_convert.store.releases import DEMO_FOLDER
from kev_mlx.records.dataset import read_labelled

ROOT = Path(__file__).parents[2]
EXAMPLE = json.loads((ROOT / "examples" / "ticket.json").read_text())
QUESTIONS = EXAMPLE["questions"]


@pytest.fixture(scope="module")
def demo():
    return kev_mlx.load("demo")


def test_it_is_small_and_says_that_it_is_not_kev(demo):
    assert sum(path.stat().st_size for path in DEMO_FOLDER.iterdir()) < 4 * 10**6
    assert demo.manifest.is_demo


def test_it_answers_the_readmes_example(demo):
    answers = demo.decide(**EXAMPLE).answers
    assert answers["team"].probabilities["billing"] > 0.8
    assert answers["urgent"].noul > 0.8
    assert answers["mood"].score < 1.3


@pytest.mark.parametrize(
    ("state", "team", "urgent"),
    [
        ("You billed my card two times this month. No rush.", "billing", False),
        ("My bicycle still hasn't arrived and I need it today!", "shipping", True),
        ("The boots are too small, I want to exchange them. It can wait.", "returns", False),
        ("Your website keeps crashing, please fix it immediately.", "technical", True),
    ],
)
def test_it_copes_with_similar_tickets_in_any_option_order(demo, state, team, urgent):
    orders = permutations(QUESTIONS["team"]["criteria"])
    asked = {"-".join(order): QUESTIONS["team"] | {"criteria": dict.fromkeys(order)} for order in orders}
    assert {answer.choice for answer in demo.decide(state, asked).answers.values()} == {team}
    assert (demo.decide(state, {"urgent": QUESTIONS["urgent"]}).answers["urgent"].noul > 0.5) == urgent


def test_it_tells_thanks_from_fury(demo):
    calm, furious = (
        demo.decide(f"My parcel is late. {ending}", QUESTIONS).answers["mood"].probabilities
        for ending in ("Thanks a lot!", "This is outrageous!")
    )
    assert calm["0"] > 0.5 and furious["2"] > 0.5


def test_the_generator_writes_labelled_data(tmp_path):
    command = [sys.executable, ROOT / "scripts" / "make_tickets.py", "200"]
    (tmp_path / "tickets.jsonl").write_bytes(subprocess.run(command, check=True, capture_output=True).stdout)
    records = read_labelled(tmp_path / "tickets.jsonl")
    assert len(records) == 200
    assert {question.type for record in records for question in record.questions.values()} == {
        "choice",
        "noul",
        "score",
    }


def test_loading_it_says_that_it_is_not_kev(capsys):
    kev_mlx.load("demo")
    assert "not Kev" in capsys.readouterr().err


def test_its_recipe_still_makes_a_model(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    script = import_module("make_demo")
    stages = list(script.STAGES.items())[:2]
    monkeypatch.setattr(script, "STAGES", {name: (make, 3, recipe) for name, (make, _, recipe) in stages})
    monkeypatch.setattr(script, "HELD_OUT", 2)
    script.main(tmp_path / "new")
    assert {path.name for path in (tmp_path / "new").iterdir()} == {path.name for path in DEMO_FOLDER.iterdir()}
    assert set(kev_mlx.load(tmp_path / "new").decide(**EXAMPLE).answers) == set(QUESTIONS)
