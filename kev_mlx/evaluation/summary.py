"""All that `evaluate` finds in a run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from pathlib import Path
from typing import Any

from pydantic_core import to_json

from kev_mlx.evaluation.bootstrap import Estimate, estimate
from kev_mlx.evaluation.metrics import PooledMetrics, SourceGroups, headline_only, metrics, overall, uniform_metrics
from kev_mlx.evaluation.questions import QuestionResult, question_result
from kev_mlx.evaluation.saved import Run, read_run
from kev_mlx.evaluation.scored import ScoredQuestion, indices_by
from kev_mlx.evaluation.threshold import Recommendation, recommend
from kev_mlx.records.dataset import Dataset
from kev_mlx.records.record import Record

BREAKDOWNS = ("type", "source", "task")


@dataclass(frozen=True)
class Slice:
    """The metrics of some of the questions."""

    questions: int
    estimates: dict[str, Estimate]
    uniform: dict[str, float]  # the log scores of uniform guessing

    def flat(self) -> dict[str, Any]:
        values = {name: found.value for name, found in self.estimates.items()}
        intervals = {name: found.interval for name, found in self.estimates.items()}
        return {"questions": self.questions, **values, "intervals": intervals, "uniform": self.uniform}


@dataclass(frozen=True)
class Evaluation:
    run: Run
    by_question: dict[str, QuestionResult]
    overall: Slice
    slices: dict[str, dict[str, Slice]]  # by type, source and task
    set_aside: dict[str, dict[str, Any]]  # questions outside the other figures, by variant or source
    recommendation: Recommendation  # for all questions pooled, which promises nothing about any one of them
    dataset: Dataset | None  # None for a saved run, which holds no states
    sources: Sequence[Path] = ()  # the input files, whose permissions its outputs must not exceed

    @cached_property
    def records(self) -> dict[int, Record]:
        """The records by line number."""
        return {record.line: record for record in self.dataset or ()}

    @property
    def errors(self) -> list[ScoredQuestion]:
        """The wrong answers, surest first."""
        wrong = (one for one in self.run.rows if one.headline and not one.correct)
        return sorted(wrong, key=lambda one: -one.confidence)

    def to_json(self) -> bytes:
        """The saved run."""
        figures = {
            **self.run.model_dump(exclude={"rows", "error_budget"}),
            **self.overall.flat(),
            "by_question": self.by_question,
            **{f"by_{by}": {name: part.flat() for name, part in found.items()} for by, found in self.slices.items()},
            "set_aside": self.set_aside,
            "recommendation": self.recommendation,
            "rows": self.run.rows,
        }
        return to_json(figures, indent=2) + b"\n"


def run_of(saved: Evaluation | str | Path) -> Run:
    return saved.run if isinstance(saved, Evaluation) else read_run(Path(saved))


def summarize(run: Run, dataset: Dataset | None = None, sources: Sequence[Path] = ()) -> Evaluation:
    counted = headline_only(run.rows)
    by_question = {
        name: question_result([counted[index] for index in at], run.unlabelled.get(name, 0), run.error_budget)
        for name, at in sorted(indices_by(counted, lambda one: one.question).items(), key=lambda item: item[1][0])
    }
    rest = [one for one in run.rows if not one.headline]
    set_aside = {
        name: {"questions": len(at), **metrics([rest[index] for index in at])}
        for name, at in indices_by(rest, lambda one: one.source if one.variant == "clean" else one.variant).items()
    }
    whole, slices = measure(counted, run.groups)
    return Evaluation(
        run, by_question, whole, slices, set_aside, recommend(counted, run.error_budget), dataset, sources
    )


def measure(
    scored: Sequence[ScoredQuestion], groups: SourceGroups | None = None
) -> tuple[Slice, dict[str, dict[str, Slice]]]:
    """The metrics with their intervals: of the whole, and of each type, source and task."""
    parts = {by: {name: tuple(at) for name, at in indices_by(scored, attrgetter(by)).items()} for by in BREAKDOWNS}
    # Tasks are often the types, and one source is often the whole: measure each set of questions once.
    everything = tuple(range(len(scored)))
    distinct = list({at: None for found in parts.values() for at in found.values() if at != everything})
    whole, *others = estimate(scored, [overall(scored, groups), *(PooledMetrics(scored, at) for at in distinct)])
    pooled = {name: found for name, found in whole.items() if name != "exp_neg_macro_nll"}
    measured = {
        at: Slice(len(at), estimates, {"nll": uniform_metrics([scored[index] for index in at])["nll"]})
        for at, estimates in zip([everything, *distinct], [pooled, *others], strict=True)
    }
    slices = {by: {name: measured[at] for name, at in found.items()} for by, found in parts.items()}
    return Slice(len(scored), whole, uniform_metrics(scored, groups)), slices
