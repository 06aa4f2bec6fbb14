"""How often the order of a choice question's options changes its answer."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from statistics import fmean

from kev_mlx.clients.client import Client
from kev_mlx.evaluation.answering import answer_records
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.threshold import share_interval
from kev_mlx.protocol.request import Choice
from kev_mlx.records.record import Record, parse_record


@dataclass(frozen=True)
class OrderCheck:
    questions: int
    changed: int
    changed_rate: float
    interval: tuple[float, float]
    mean_shift: float  # of each question's most moved probability
    worst_shift: float


def check_order(
    answerer: Client, path: Path, records: Sequence[Record], rows: Sequence[ScoredQuestion], most_records: int
) -> OrderCheck | None:
    """Ask the choice questions of a sample of records again, with their options shuffled. None if there are none."""
    random, first = Random(0), {(row.line, row.question): row for row in rows}
    eligible = [record for record in records if _choices(record)]
    if not (sample := random.sample(eligible, min(most_records, len(eligible)))):
        return None
    changed, shifts = 0, []
    for row in answer_records(answerer, path, [_shuffled(record, random) for record in sample], "Shuffling"):
        before = first[row.line, row.question]
        changed += row.keys[row.answer] != before.keys[before.answer]
        after = dict(zip(row.keys, row.probabilities, strict=True))
        shifts.append(max(abs(after[key] - p) for key, p in zip(before.keys, before.probabilities, strict=True)))
    count = len(shifts)
    return OrderCheck(count, changed, changed / count, share_interval(changed, count), fmean(shifts), max(shifts))


def _choices(record: Record) -> dict[str, Choice]:
    return {name: q for name, q in record.request.questions.items() if isinstance(q, Choice) and len(q.criteria) > 1}


def _shuffled(record: Record, random: Random) -> Record:
    questions = {}
    for name, question in _choices(record).items():
        keys = list(question.criteria)
        while keys == list(question.criteria):
            random.shuffle(keys)
        questions[name] = question.model_copy(update={"criteria": {key: question.criteria[key] for key in keys}})
    data = record.request.model_dump(exclude_unset=True, exclude={"questions"}) | {"questions": questions}
    return parse_record(data, 0, record.line, labelled=False)
