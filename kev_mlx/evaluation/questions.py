"""Results for one question, and for each of its options."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kev_mlx.evaluation.metrics import log_loss, uniform_metrics
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.threshold import Recommendation, accuracy_interval, recommend


@dataclass(frozen=True)
class OptionResult:
    labelled: int  # rows that have this label
    answered: int  # rows that the model gave this answer
    right: int  # rows with both
    precision: float | None  # None if it is never the answer
    recall: float | None  # None if it is never the label


@dataclass(frozen=True)
class QuestionResult:
    type: str
    labelled: int
    unlabelled: int
    right: int
    accuracy: float
    interval: tuple[float, float]
    nll: float
    uniform_nll: float
    options: dict[str, OptionResult]
    confusion: dict[str, dict[str, int]]  # label, then answer; counts of 0 are left out
    recommendation: Recommendation

    @property
    def threshold(self) -> float | None:
        return self.recommendation.threshold


def question_result(scored: Sequence[ScoredQuestion], unlabelled: int, error_budget: float) -> QuestionResult:
    right, confusion = sum(one.correct for one in scored), dict[str, dict[str, int]]()
    for (label, answer), count in Counter((str(one.label_key), one.answer_key) for one in scored).items():
        confusion.setdefault(label, {})[answer] = count
    return QuestionResult(
        type=common_type(scored),
        labelled=len(scored),
        unlabelled=unlabelled,
        right=right,
        accuracy=right / len(scored),
        interval=accuracy_interval(scored),
        nll=fmean(map(log_loss, scored)),
        uniform_nll=uniform_metrics(scored)["nll"],
        options=option_results(scored),
        confusion=confusion,
        recommendation=recommend(scored, error_budget),
    )


def common_type(scored: Sequence[ScoredQuestion]) -> str:
    """The questions' type, or "mixed": rows that are whole requests can ask different things under one id."""
    return scored[0].type if all(one.type == scored[0].type for one in scored) else "mixed"


def option_results(scored: Sequence[ScoredQuestion]) -> dict[str, OptionResult]:
    """Options are matched by name, in the order of first use, since rows may list different ones."""
    labelled, answered = Counter(one.label_key for one in scored), Counter(one.answer_key for one in scored)
    right = Counter(one.label_key for one in scored if one.correct)
    return {
        key: OptionResult(
            labelled=labelled[key],
            answered=answered[key],
            right=right[key],
            precision=right[key] / answered[key] if answered[key] else None,
            recall=right[key] / labelled[key] if labelled[key] else None,
        )
        for key in dict.fromkeys(key for one in scored for key in one.keys)
    }
