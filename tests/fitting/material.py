import csv
from pathlib import Path

import numpy as np

EXAMPLES = Path(__file__).parents[2] / "examples"
QUESTIONS = {  # the demo model knows the first well, the second a little, and the third not at all
    "team": {
        "type": "choice",
        "instructions": "Which team should handle this ticket?",
        "criteria": {"billing": None, "shipping": None, "returns": None, "technical": None},
    },
    "urgent": {"type": "noul", "instructions": "Priority?"},
    "money": {"type": "score", "instructions": "Is it about money?", "criteria": ["not at all", "a refund", "a bill"]},
}
OTHER = {"type": "choice", "instructions": "How does the customer feel?", "criteria": {"calm": None, "angry": None}}

with (EXAMPLES / "export.csv").open(encoding="utf-8-sig") as file:
    ROWS = [
        {"text": row["body"], "team": row["team"], "urgent": row["urgent"]}
        | {"money": row["team"] and {"billing": 2, "returns": 1}.get(row["team"], 0)}
        for row in csv.DictReader(file)
    ]
TEXTS = [row["text"] for row in ROWS]


def results(kev, texts, questions=QUESTIONS, **options):
    return kev.run([kev.prepare({"state": text, "questions": questions}, **options) for text in texts])


def assert_same(found, wanted, atol=1e-4):
    for one, other in zip(found, wanted, strict=True):
        assert one.stages == other.stages
        for name, probabilities in other.probabilities.items():
            np.testing.assert_allclose(one.probabilities[name], probabilities, atol=atol)
