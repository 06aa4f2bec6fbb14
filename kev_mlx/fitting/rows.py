"""Finds the questions that many records ask, and the distinct states that each is asked about."""

import random
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

from kev_convert.console import say
from kev_mlx.errors import KevError
from kev_mlx.fitted.folder import question_key
from kev_mlx.fitting.correction import FEWEST_ROWS
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.protocol.request import Question
from kev_mlx.records.dataset import Dataset
from kev_mlx.records.files import at_line
from kev_mlx.records.record import Record

MOST_ROWS = 4_000  # of one question; the time to solve grows with their cube


class Occurrence(NamedTuple):
    record: Record
    name: str  # the question's id there, where its options may have another order

    @property
    def label(self) -> str | None:
        label = self.record.labels.get(self.name)
        return None if label is None else self.record.questions[self.name].keys[label.index]


@dataclass
class RepeatedQuestion:
    """A question that many records ask, in the form that its first record has."""

    name: str
    question: Question
    rendered: RenderedQuestion
    by_state: dict[str, Occurrence] = field(default_factory=dict)


def repeated_questions(dataset: Dataset, *, labelled_only: bool) -> list[RepeatedQuestion]:
    """A repeated state counts once: held out beside its own copy, it would flatter every figure."""
    if labelled_only and not any(record.labels for record in dataset):
        raise KevError(
            f"No row of {dataset.name} has a label. Name the labels' column with --label QUESTION=COLUMN, "
            "or add --fast, which needs none."
        )
    found: dict[Hashable, RepeatedQuestion] = {}
    for record in (record for record in dataset if record.headline):
        state = record.state_text
        for name, rendered in record.questions.items():
            new = RepeatedQuestion(name, record.request.questions[name], rendered)
            by_state = found.setdefault(question_key(rendered), new).by_state
            if (twin := by_state.get(state)) and twin.record is record:
                _require_same_label(dataset.name, twin, Occurrence(record, name))
            if name in record.labels and (state not in by_state or by_state[state].label is None):
                by_state[state] = Occurrence(record, name)
            elif not labelled_only:
                by_state.setdefault(state, Occurrence(record, name))
    rows = "different labelled rows" if labelled_only else "different rows"
    questions = [question for question in found.values() if len(question.by_state) >= FEWEST_ROWS]
    if not questions:
        most = max((len(question.by_state) for question in found.values()), default=0)
        raise KevError(
            f"A fit needs the same question, with the same options, on at least {FEWEST_ROWS} {rows}, and "
            f"{dataset.name} has at most {most}. For questions that vary, use `kev-mlx calibrate` or `kev-mlx train`."
        )
    if rare := len(found) - len(questions):
        say(f"Left out {rare:,} of {len(found):,} questions, which fewer than {FEWEST_ROWS} {rows} ask.")
    for question in questions:
        _limit_rows(question)
    return questions


def _require_same_label(data: str, first: Occurrence, second: Occurrence) -> None:
    """A model never sees a question's id, so one of the two would be answered with the other's fit."""
    if first.label is not None and second.label not in (None, first.label):
        cause = f"{first.name!r} and {second.name!r} are worded alike but labelled differently. Give each its own"
        raise KevError(at_line(data, first.record.line, f"{cause} instructions."))


def _limit_rows(question: RepeatedQuestion) -> None:
    """Keep at most `MOST_ROWS` states, labelled ones first. Questions about the same states keep the same ones."""
    if len(states := list(question.by_state)) > MOST_ROWS:
        say(
            f"Using a random {MOST_ROWS:,} of the {len(states):,} rows that ask {question.name!r}, labelled ones first."
        )
        random.Random(0).shuffle(states)
        states.sort(key=lambda state: question.by_state[state].label is None)
        question.by_state = {state: question.by_state[state] for state in states[:MOST_ROWS]}
