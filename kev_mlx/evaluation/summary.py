"""All that `eval` finds in a run. With its rows, this is the saved run that `compare` reads."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from kev_mlx.errors import KevError
from kev_mlx.evaluation.bootstrap import Estimate, estimate
from kev_mlx.evaluation.metrics import Groups, Scores, headline_only, metrics, overall
from kev_mlx.evaluation.order_check import OrderCheck
from kev_mlx.evaluation.scored import ScoredQuestion, indices_by
from kev_mlx.evaluation.threshold import Recommendation, recommend
from kev_mlx.records.files import read_object

HEADLINE = {
    "acc": "share of answers that are right",
    "nll": "mean negative log-probability of the label",
    "brier": "squared error of the probabilities",
    "ece": "gap between confidence and accuracy",
    "confident_error_rate": "share wrong at 0.9 or more",
    "coverage_at_5pct_error": "share automated at 5% error, in sample",
    "score_mae": "score questions' error, in levels",
    "exp_neg_macro_nll": "exp(−NLL), sources weighing equally",
}


@dataclass(frozen=True)
class Slice:
    questions: int
    estimates: dict[str, Estimate]

    def to_json(self) -> dict[str, Any]:
        values = {name: found.value for name, found in self.estimates.items()}
        intervals = {name: found.interval for name, found in self.estimates.items()}
        return {"questions": self.questions, **values, "intervals": intervals}


@dataclass(frozen=True)
class Summary:
    rows: Sequence[ScoredQuestion]
    whole: Slice
    slices: dict[str, dict[str, Slice]]  # by type, source and task
    set_aside: dict[str, dict[str, Any]]  # the rows outside the headline figures, by variant or source
    recommendation: Recommendation
    order_check: OrderCheck | None

    def to_json(self) -> dict[str, Any]:
        return {
            **self.whole.to_json(),
            **{f"by_{by}": {name: s.to_json() for name, s in found.items()} for by, found in self.slices.items()},
            "set_aside": self.set_aside,
            "recommendation": self.recommendation,
            "order_check": self.order_check,
            "rows": self.rows,
        }


def summarize(
    rows: Sequence[ScoredQuestion],
    groups: Groups | None = None,
    budget: float = 0.05,
    order_check: OrderCheck | None = None,
) -> Summary:
    headline = headline_only(rows)
    fields = {"type": lambda row: row.type, "source": lambda row: row.source, "task": lambda row: row.task}
    parts = {by: {name: tuple(at) for name, at in indices_by(headline, key).items()} for by, key in fields.items()}
    # Tasks are often the types, and one source is often the whole: measure each set of rows once.
    everything = tuple(range(len(headline)))
    distinct = list({at: None for found in parts.values() for at in found.values() if at != everything})
    found = estimate(headline, [overall(headline, groups), *(Scores(headline, at) for at in distinct)])
    whole, *others = (Slice(len(at), estimates) for at, estimates in zip([everything, *distinct], found, strict=True))
    pooled = {name: value for name, value in whole.estimates.items() if name != "exp_neg_macro_nll"}
    measured = dict(zip(distinct, others, strict=True)) | {everything: Slice(len(headline), pooled)}

    rest = [row for row in rows if not row.headline]
    aside = indices_by(rest, lambda row: row.source if row.variant == "clean" else row.variant)
    return Summary(
        rows,
        whole,
        {by: {name: measured[at] for name, at in found.items()} for by, found in parts.items()},
        {name: {"questions": len(at), **metrics([rest[index] for index in at])} for name, at in aside.items()},
        recommend(headline, budget),
        order_check,
    )


def read_run(path: Path) -> list[ScoredQuestion]:
    """The rows that `eval --json` saved."""
    try:
        rows = TypeAdapter(list[ScoredQuestion]).validate_python(read_object(path).get("rows"))
    except ValidationError:
        rows = []
    if not rows or not all(r.label in range(len(r.keys)) and len(r.keys) == len(r.probabilities) for r in rows):
        raise KevError(f"{path} is not a saved run. `kev-mlx eval DATA --json FILE` writes one.")
    return rows
