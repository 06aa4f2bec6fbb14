"""A run is what one model answered on one set of rows. `eval --json` saves it, with its figures."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import AliasPath, BaseModel, Field, ValidationError

from kev_convert.files import ResultKind
from kev_mlx.errors import KevError
from kev_mlx.evaluation.order_check import OrderCheck
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.protocol.render import RenderedQuestion

Saved = TypeVar("Saved", bound=BaseModel)
SAVED_RUN = ResultKind.json("a saved run", "model", "acc", "rows")
DEFAULT_ERROR_BUDGET = 0.05


class RunSetup(BaseModel):
    """Who answered, and what was asked."""

    model: str
    data: str
    fingerprint: str | None = None
    checkpoint: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    demo: bool = False
    columns: list[str] = []  # that made up each state
    wordings: dict[str, RenderedQuestion] = {}  # of the questions that all rows ask alike


class Run(RunSetup):
    records: int
    unlabelled: dict[str, int] = {}  # rows without a label, by question
    skipped: int = 0  # rows with no text, or with a label that is no option
    seen: int = 0  # rows that the model had learned from
    seen_digests: str = ""  # theirs, so that a comparison leaves them out of the other side too
    groups: dict[str, list[str]] = {}  # of sources
    error_budget: float = Field(
        DEFAULT_ERROR_BUDGET, gt=0, lt=1, validation_alias=AliasPath("recommendation", "error_budget")
    )
    order_check: OrderCheck | None = None
    rows: list[ScoredQuestion] = Field(repr=False)


class SavedThreshold(BaseModel):
    threshold: float | None = Field(validation_alias=AliasPath("recommendation", "threshold"))


class SavedThresholds(RunSetup):
    """A saved run's thresholds. They hold only for its model, its columns and its wordings."""

    by_question: dict[str, SavedThreshold] = {}

    def require_same(self, fingerprint: str, columns: Sequence[str]) -> None:
        if fingerprint != self.fingerprint:
            raise _not_measured(f"another model, or with other settings, than this one: {self.model}")
        if list(columns) != self.columns:
            raise _not_measured(f"other columns: {', '.join(self.columns) or 'whole requests'}")

    def of(self, name: str, question: RenderedQuestion) -> float | None:
        """An answer is automatic if its largest probability is at least this. With None, none is."""
        if name not in self.by_question:
            raise _not_measured(f"other questions, and none is for {name!r}")
        if self.wordings.get(name) != question:
            raise _not_measured(f"another wording of {name!r}")
        return self.by_question[name].threshold


def is_run(data: object) -> bool:
    """A `.json` file of one object, unlike an array of rows or JSONL requests under that name."""
    if not isinstance(data, str | Path) or Path(data).suffix.lower() != ".json" or not Path(data).is_file():
        return False
    with Path(data).open("rb") as file:
        start = file.readline().strip()
    if not start.startswith(b"{"):
        return False
    with suppress(ValueError, RecursionError):
        return {"acc", "rows"} <= set(json.loads(start))
    return start == b"{"


def read_run(path: Path) -> Run:
    run = _read(path, Run)
    if not run.rows or not all(map(_is_whole, run.rows)):
        raise _not_a_run(path)
    return run


def read_thresholds(path: Path) -> SavedThresholds:
    if (thresholds := _read(path, SavedThresholds)).fingerprint is None:
        raise KevError(f"{path} does not say which model and questions it is of. Run `kev-mlx eval` on the data again.")
    return thresholds


def _read(path: Path, kind: type[Saved]) -> Saved:
    try:
        return kind.model_validate_json(path.read_bytes())
    except OSError as error:
        raise KevError(f"Cannot read {path}: {error.strerror}.") from None
    except ValidationError:
        raise _not_a_run(path) from None


def _is_whole(one: ScoredQuestion) -> bool:
    in_range = one.label in range(len(one.keys)) and all(0 <= p <= 1 for p in one.probabilities)
    return in_range and len(one.probabilities) == len(one.keys)


def _not_a_run(path: Path) -> KevError:
    return KevError(f"{path} is not a saved run. `kev-mlx eval DATA --json FILE` writes one.")


def _not_measured(what: str) -> KevError:
    return KevError(f"The thresholds were measured on {what}. Run `kev-mlx eval` as you run this, and use that run.")
