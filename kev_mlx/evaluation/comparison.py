"""All that `compare` finds between two runs."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from statistics import fmean
from typing import NamedTuple

from pydantic_core import to_json

from kev_convert.files import ResultKind
from kev_mlx.errors import KevError
from kev_mlx.evaluation.agreement import Agreement, Disagreement, agreement, largest_disagreements
from kev_mlx.evaluation.bootstrap import FEWEST_GROUPS, Difference, differences, paired_differences
from kev_mlx.evaluation.metrics import RecordOrQuestion, accuracy_by_question, uniform_metrics
from kev_mlx.evaluation.pairing import is_reworded, paired
from kev_mlx.evaluation.questions import OptionResult, common_type, option_results
from kev_mlx.evaluation.scored import ScoredQuestion, indices_by
from kev_mlx.records.record import Record
from kev_mlx.records.seen import Digests, seen_digests

COMPARISON = ResultKind.json("a comparison", "reference", "candidate", "agreement")
NOT_OFFERED = OptionResult(0, 0, 0, None, None)


class AnsweredSide(NamedTuple):
    name: str
    scored: Sequence[ScoredQuestion]
    fingerprint: str | None = None
    demo: bool = False
    seen: Digests = frozenset()  # the rows that its model has learned from


@dataclass(frozen=True)
class OptionChange:
    reference: OptionResult
    candidate: OptionResult

    @property
    def gain(self) -> int:
        """How many more of the rows with this label the candidate gets right."""
        return self.candidate.right - self.reference.right


@dataclass(frozen=True)
class QuestionChange:
    type: str
    labelled: int
    right_before: int
    fixed: int  # wrong in the reference, and right in the candidate
    broken: int
    accuracy: Difference
    options: dict[str, OptionChange]


@dataclass(frozen=True)
class Comparison:
    reference: str
    candidate: str
    same_model: bool
    demo: bool  # one side is the toy model
    reworded: bool
    overall: Agreement
    by_question: dict[str, Agreement]
    largest_disagreements: list[Disagreement]
    states: Mapping[int, str] = field(repr=False)  # of those, by line, if the requests were given
    seen: int  # rows left out of both sides, because a model had learned from them
    # The rest are of the labelled questions, and empty if there are none.
    labelled: int = 0
    average: str = "macro"
    differences: dict[str, Difference] = field(default_factory=dict)
    uniform: dict[str, float] = field(default_factory=dict)  # the log scores of uniform guessing
    changes: dict[str, QuestionChange] = field(default_factory=dict)

    def to_json(self) -> bytes:
        figures = {name: value for name, value in asdict(self).items() if name != "states" and value != {}}
        return to_json(figures | figures.pop("overall"), indent=2) + b"\n"


def compare_sides(
    reference: AnsweredSide,
    candidate: AnsweredSide,
    threshold: float = 0.9,
    *,
    macro: bool = True,
    records: Sequence[Record] = (),
) -> Comparison:
    sides, seen = (reference.scored, candidate.scored), reference.seen | candidate.seen
    first, second = paired(*(unseen(side, seen) for side in sides))
    pairs = list(zip(first, second, strict=True))
    largest = largest_disagreements(pairs)
    lines = {found.line for found in largest}
    comparison = Comparison(
        reference=reference.name,
        candidate=candidate.name,
        same_model=reference.fingerprint is not None and reference.fingerprint == candidate.fingerprint,
        demo=reference.demo or candidate.demo,
        reworded=is_reworded(first, second),
        overall=agreement(pairs, threshold),
        by_question={name: agreement([pairs[index] for index in at], threshold) for name, at in _questions(first)},
        largest_disagreements=largest,
        seen=max(len({one.line for one in side if seen_digests(seen, one)}) for side in sides),
        states={record.line: record.state_text for record in records if record.line in lines},
    )
    if not (counted := [(a, b) for a, b in pairs if a.label is not None and a.headline]):
        return comparison
    before, after = zip(*counted, strict=True)
    accuracies = differences(before, accuracy_by_question(before), accuracy_by_question(after))
    return replace(
        comparison,
        labelled=len(counted),
        average="macro" if macro else "micro",
        differences=paired_differences(before, after, macro=macro),
        uniform=_uniform_over_tasks(before) if macro else uniform_metrics(before),
        changes={name: _change([counted[index] for index in at], accuracies[name]) for name, at in _questions(before)},
    )


def unseen(items: Sequence[RecordOrQuestion], seen: Digests) -> list[RecordOrQuestion]:
    """The records or scored questions that no model has learned from. Raises `KevError` if there are none."""
    if not (new := [item for item in items if not seen_digests(seen, item)]):
        raise KevError("One of the models was trained, calibrated or fitted on every row. Compare them on other rows.")
    return new


def _questions(scored: Sequence[ScoredQuestion]) -> list[tuple[str, list[int]]]:
    """Each question's indices, the most asked first."""
    return sorted(indices_by(scored, lambda one: one.question).items(), key=lambda item: -len(item[1]))


def _change(pairs: Sequence[tuple[ScoredQuestion, ScoredQuestion]], accuracy: Difference) -> QuestionChange:
    before, after = (option_results(side) for side in zip(*pairs, strict=True))
    return QuestionChange(
        type=common_type([a for a, _ in pairs]),
        labelled=len(pairs),
        right_before=sum(a.correct for a, _ in pairs),
        fixed=sum(b.correct > a.correct for a, b in pairs),
        broken=sum(b.correct < a.correct for a, b in pairs),
        accuracy=replace(accuracy, noise=accuracy.noise or len(pairs) <= FEWEST_GROUPS),
        options={
            key: OptionChange(before.get(key, NOT_OFFERED), after.get(key, NOT_OFFERED)) for key in before | after
        },
    )


def _uniform_over_tasks(scored: Sequence[ScoredQuestion]) -> dict[str, float]:
    tasks = indices_by(scored, lambda one: one.task).values()
    return {"nll": fmean(uniform_metrics([scored[index] for index in at])["nll"] for at in tasks)}
