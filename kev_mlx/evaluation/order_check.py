"""How often the order of a choice question's options changes its answer."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.threshold import share_interval
from kev_mlx.protocol.orders import shuffled_orders
from kev_mlx.protocol.render import render_questions
from kev_mlx.protocol.request import Choice
from kev_mlx.records.record import Record

ORDERS = 6  # with the given one; all that three options have


@dataclass(frozen=True)
class OrderCheck:
    questions: int
    changed: int  # questions with another answer in some other order
    changed_rate: float
    interval: tuple[float, float]
    mean_shift: float  # of the most moved probability, over the orders tried
    worst_shift: float


def check_order(
    answer: Callable[[Sequence[Record]], list[ScoredQuestion]],
    records: Sequence[Record],
    scored: Sequence[ScoredQuestion],
    max_records: int,
) -> OrderCheck | None:
    """Ask the choice questions of a sample of records again, in other orders. None if there are none."""
    eligible = [record for record in records if _choices(record)]
    if (size := min(max_records, len(eligible))) <= 0:
        return None
    sample = Random(0).sample(eligible, size)
    original = {(one.line, one.question): one for one in scored}
    changed, shifts = set(), []
    for one in answer([other for seed, record in enumerate(sample) for other in _reordered(record, seed)]):
        before, after = original[one.line, one.question], dict(zip(one.keys, one.probabilities, strict=True))
        if after[before.answer_key] < one.confidence:  # a tie is no change
            changed.add((one.line, one.question))
        shifts.append(max(abs(after[key] - p) for key, p in zip(before.keys, before.probabilities, strict=True)))
    count, changes = sum(len(_choices(record)) for record in sample), len(changed)
    return OrderCheck(count, changes, changes / count, share_interval(changes, count), fmean(shifts), max(shifts))


def _choices(record: Record) -> dict[str, Choice]:
    return {name: q for name, q in record.request.questions.items() if isinstance(q, Choice) and len(q.criteria) > 1}


def _reordered(record: Record, seed: int) -> Iterator[Record]:
    """A record for each further order, with those choice questions that have so many."""
    turns: dict[int, dict[str, Choice]] = {}
    for name, question in _choices(record).items():
        options = list(question.criteria.items())
        for turn, order in enumerate(shuffled_orders(len(options), ORDERS, seed, distinct=True)[1:]):
            criteria = dict(options[index] for index in order)
            turns.setdefault(turn, {})[name] = question.model_copy(update={"criteria": criteria})
    for questions in turns.values():
        request = record.request.model_copy(update={"questions": questions})
        yield replace(record, request=request, questions=render_questions(questions), labels={})
