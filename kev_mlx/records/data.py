"""Labelled requests: JSONL with a `label` on every question."""

import hashlib
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kev_mlx.errors import KevError
from kev_mlx.protocol.render import RenderedQuestion, render, render_question
from kev_mlx.protocol.request import Request
from kev_mlx.records.files import excerpt, loosely, printable, read_objects

NOUL_WORDS = {"no": "false", "n": "false", "0": "false", "yes": "true", "y": "true", "1": "true"}


@dataclass(frozen=True)
class Label:
    index: int  # of the right option; a noul's false is 0
    target: list[float] | None  # a soft label in option order that sums to 1, for the training loss only
    task: str  # the question's `src`


@dataclass(frozen=True)
class Record:
    line: int  # counted from 1
    request: Request
    questions: dict[str, RenderedQuestion]
    labels: dict[str, Label]  # one for each question, or none in a file without labels
    id: str
    group: str  # records of one group are resampled together and share a fold
    source: str
    variant: str

    @property
    def headline(self) -> bool:
        return is_headline(self.source, self.variant)

    @property
    def state_text(self) -> str:
        return render(self.request.state, ("state",))

    @property
    def digest(self) -> str:
        """Of what the model reads, however the file spells it."""
        return digest([self.state_text, sorted(self.questions.items())])


def read_labelled(path: Path) -> list[Record]:
    """Every record of the file. Raises `KevError`, with their numbers, if any lines are bad."""
    return read_objects(path, parse_record)


def parse_record(data: dict[str, Any], index: int, line: int, *, labelled: bool = True) -> Record:
    request = Request.parse(data)
    render(request.state, ("state",))  # refuses one nested too deeply while its line is known
    questions = {name: render_question(name, question) for name, question in request.questions.items()}
    labels = {name: _label(name, questions[name], data["questions"][name]) for name in questions if labelled}
    meta = data.get("_meta") or {}
    if not isinstance(meta, dict):
        raise KevError("_meta must be an object")
    # Ids count records and not lines, so that a blank line changes no fold and no resample.
    defaults = {"id": f"custom/{index}", "group_id": f"custom/{index}", "source": "custom", "variant": "clean"}
    names = [_name(f"_meta.{field}", meta.get(field), default) for field, default in defaults.items()]
    return Record(line, request, questions, labels, *names)


def is_headline(source: str, variant: str) -> bool:
    return variant == "clean" and source != "unknowable"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def _label(name: str, question: RenderedQuestion, data: dict[str, Any]) -> Label:
    where = f"questions.{name}"
    if data.get("label") is None:
        raise KevError(f"{where} has no label")
    return Label(
        _option_index(f"{where}.label", question, data["label"]),
        None if data.get("target") is None else _target(f"{where}.target", question, data["target"]),
        _name(f"{where}.src", data.get("src"), f"custom_{question.type}"),
    )


def _option_index(where: str, question: RenderedQuestion, value: Any) -> int:
    """Other spellings of an option count only where they can mean nothing else."""
    whole = int(value) if isinstance(value, float) and value.is_integer() else value
    text = whole if isinstance(whole, str) else json.dumps(whole)
    word = loosely(text)
    if question.type == "choice":
        if text in question.keys:
            return question.keys.index(text)
        matches = {index for index, key in enumerate(question.keys) if loosely(key) == word}
        expected = "one of the options: " + excerpt(", ".join(question.keys), 200)
    elif question.type == "noul":
        matches = {index for index, key in enumerate(question.keys) if key == NOUL_WORDS.get(word, word)}
        expected = "true or false"
    else:
        matches = {index for index, key in enumerate(question.keys) if key == word}
        if isinstance(value, str):
            matches |= {index for index, level in enumerate(question.options) if loosely(level) == word}
        expected = f"a level's index, a whole number from 0 to {len(question.keys) - 1}"
    if len(matches) != 1:
        fault = "could mean two options" if matches else "is not valid"
        raise KevError(f"{where}: {excerpt(json.dumps(value, ensure_ascii=False), 80)} {fault}. It must be {expected}")
    return matches.pop()


def _target(where: str, question: RenderedQuestion, given: Any) -> list[float]:
    if not isinstance(given, dict) or not all(type(w) in (int, float) and 0 <= w < 1e300 for w in given.values()):
        raise KevError(f"{where} must map options to weights of 0 or more")
    weights = [0.0] * len(question.keys)
    for key, weight in given.items():
        weights[question.keys.index(key) if key in question.keys else _option_index(where, question, key)] += weight
    if not (total := math.fsum(weights)):
        raise KevError(f"{where} must have a positive sum")
    return [weight / total for weight in weights]


def _name(where: str, value: Any, default: str) -> str:
    if isinstance(value, dict | list):
        raise KevError(f"{where} must be a text or a number")
    return default if value is None else printable(str(value))
