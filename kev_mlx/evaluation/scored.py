"""One answered question: the unit of every metric."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from kev_mlx.arrays import Doubles, Integers, softmax
from kev_mlx.records.record import Record, is_headline

FLOOR = 1e-9  # for rounded probabilities, which can be 0
FOLDS = 5


@dataclass(frozen=True, slots=True, kw_only=True)
class ScoredQuestion:
    id: str  # of the record
    question: str  # its id in the request
    type: str
    keys: list[str]
    label: int | None  # an index into `keys`
    probabilities: list[float]  # in the order of `keys`; they sum to 1
    logits: list[list[float]] | None = None  # [orders, options] at temperature 1; a server gives none
    temperature: float = 1.0  # the one that `probabilities` are at
    api_confidence: float | None = None  # the response's `confidence` field
    task: str = "custom"
    source: str = "custom"
    group: str = ""  # questions of one group are not independent
    variant: str = "clean"
    line: int = 0
    digest: str = ""  # of the request
    state_digest: str = ""  # of its state alone, by which two wordings are paired

    @property
    def answer(self) -> int:
        return self.probabilities.index(self.confidence)

    @property
    def answer_key(self) -> str:
        return self.keys[self.answer]

    @property
    def label_key(self) -> str | None:
        return None if self.label is None else self.keys[self.label]

    @property
    def correct(self) -> bool:
        return self.answer == self.label

    @property
    def confidence(self) -> float:
        return max(self.probabilities)

    @property
    def headline(self) -> bool:
        """Whether it counts in the main figures, or is reported apart."""
        return is_headline(self.source, self.variant)

    @property
    def raw_logits(self) -> Doubles:
        """[orders, options] at temperature 1. For a server, they are recovered from its probabilities."""
        if self.logits is not None:
            return np.array(self.logits)
        return np.log(np.maximum([self.probabilities], FLOOR)) * self.temperature

    def at(self, temperature: float) -> Self:
        """The same answer at another temperature."""
        logits = self.raw_logits
        probabilities = softmax(logits / temperature).mean(0).tolist()
        return replace(self, probabilities=probabilities, logits=logits.tolist(), temperature=temperature)


def score_probabilities(
    record: Record, probabilities: Mapping[str, Sequence[float]], temperature: float = 1.0
) -> list[ScoredQuestion]:
    """Score each of the record's questions from its probabilities in option order."""
    scored, request_digest, state_digest = [], record.digest, record.state_digest
    for name, question in record.questions.items():
        label, total = record.labels.get(name), math.fsum(probabilities[name])
        scored.append(
            ScoredQuestion(
                id=record.id,
                question=name,
                type=question.type,
                keys=question.keys,
                label=label.index if label else None,
                probabilities=[p / total for p in probabilities[name]],
                temperature=temperature,
                task=label.task if label else f"custom_{question.type}",
                source=record.source,
                group=record.group,
                variant=record.variant,
                line=record.line,
                digest=request_digest,
                state_digest=state_digest,
            )
        )
    return scored


def score_logits(record: Record, logits: Mapping[str, ArrayLike], temperature: float = 1.0) -> list[ScoredQuestion]:
    """Score each of the record's questions from its logits at temperature 1, [options] or [orders, options]."""
    raw = {name: np.atleast_2d(np.asarray(values, np.float64)) for name, values in logits.items()}
    probabilities = {name: softmax(values / temperature).mean(0).tolist() for name, values in raw.items()}
    scored = score_probabilities(record, probabilities, temperature)
    return [replace(one, logits=raw[one.question].tolist()) for one in scored]


def indices_by(scored: Iterable[ScoredQuestion], key: Callable[[ScoredQuestion], str]) -> dict[str, list[int]]:
    found = defaultdict(list)
    for index, one in enumerate(scored):
        found[key(one)].append(index)
    return dict(sorted(found.items()))


def clusters_by_source(scored: Sequence[ScoredQuestion]) -> list[list[list[int]]]:
    """For each source, the indices of each group's questions. Where records have ids, their order does not matter."""
    sources: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in sorted(range(len(scored)), key=lambda index: (scored[index].id, scored[index].question)):
        sources[scored[index].source][scored[index].group].append(index)
    return [list(sources[source].values()) for source in sorted(sources)]


def group_numbers(scored: Sequence[ScoredQuestion]) -> Integers:
    """Each question's group, numbered from 0."""
    return np.unique([repr((one.source, one.group)) for one in scored], return_inverse=True)[1]


def folds(scored: Sequence[ScoredQuestion]) -> Integers:
    """Each question's fold. Whole groups are shuffled within each source and dealt in turn."""
    random, fold_of = np.random.default_rng(0), np.empty(len(scored), np.intp)
    shuffled = (groups[index] for groups in clusters_by_source(scored) for index in random.permutation(len(groups)))
    for turn, members in enumerate(shuffled):
        fold_of[members] = turn % FOLDS
    return fold_of
