"""One temperature or a local calibration, whichever does better on questions that it was not fitted to."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np

from kev_kernels.tree import Floats
from kev_mlx.calibration.answers import Answers
from kev_mlx.calibration.local import LocalFit, fit_local
from kev_mlx.calibration.temperature import GRID, fit_temperatures
from kev_mlx.evaluation.bootstrap import paired_differences
from kev_mlx.evaluation.metrics import metrics
from kev_mlx.evaluation.scored import ScoredQuestion, folds

FEWEST_ERRORS = 5  # with fewer to hold it back, the fit runs towards certainty
TOO_FEW_ERRORS = (
    f"With under {FEWEST_ERRORS} wrong answers, the fit would make the model too sure. "
    "Label more records, or harder ones."
)
# A local calibration is unsure of whatever is unlike its labels, so it must earn its place by a clear margin.
FEWEST_LOCAL_QUESTIONS = 100
LEAST_LOCAL_GAIN = 0.02  # in log loss, at the worse end of the 95% interval

MetricValues = dict[str, float | None]


@dataclass(frozen=True)
class Calibration:
    temperature: float  # the best single one; `after` and `out_of_fold` are its figures
    shipped_temperature: float
    at_grid_end: bool  # the best temperature may lie beyond it
    safe: bool  # False if it makes the model surer on the strength of too few errors
    questions: int
    raw: MetricValues  # at temperature 1
    before: MetricValues
    after: MetricValues
    out_of_fold: MetricValues | None  # None if all questions are of one group
    fold_temperatures: list[float]
    local_out_of_fold: MetricValues | None = None  # None if it was not tried
    local: LocalFit | None = field(default=None, repr=False, compare=False)  # if it was chosen
    held_out: list[ScoredQuestion] = field(default_factory=list, repr=False)  # its out-of-fold answers, if so
    about: dict[str, Any] = field(default_factory=dict)  # the model and the data

    @property
    def method(self) -> Literal["temperature", "local"]:
        return "local" if self.local else "temperature"

    @property
    def stored(self) -> tuple[float, dict[str, Floats]]:
        """What a model carries: its temperature, and the tensors to add to its head."""
        if self.local:
            return self.local.temperature, self.local.calibration.head_tensors()
        return self.temperature if self.safe else self.shipped_temperature, {}

    def apply(self, answers: Answers) -> list[ScoredQuestion]:
        """The questions as a model that carries this calibration answers them."""
        if self.local:
            return list(map(self.local.apply, answers.uncalibrated, answers.option_rows))
        return [question.at(self.stored[0]) for question in answers.uncalibrated]

    def notes(self, files: Sequence[str]) -> dict[str, Any]:
        """The `temperature_fit` entry that a calibrated model stores."""
        notes = {
            "data": " and ".join(Path(file).name for file in files),
            "method": self.method,
            "questions": self.questions,
        }
        held_out = self.local_out_of_fold if self.local else self.out_of_fold
        return notes | {"fitted": self.temperature, "before": self.before, "out_of_fold": held_out}

    def figures(self) -> dict[str, Any]:
        plain = {name: value for name, value in vars(self).items() if name not in ("local", "held_out", "about")}
        return {"method": self.method} | plain


def choose_calibration(answers: Answers, one_temperature: bool = False) -> Calibration:
    questions = _duplicates_grouped(answers.uncalibrated)
    fold_of, shipped = folds(questions), questions[0].temperature
    temperature, others = fit_temperatures(questions, fold_of)
    single = [question.at(others[fold]) for question, fold in zip(questions, fold_of, strict=True) if others]
    enough_errors = sum(not question.correct for question in questions) >= FEWEST_ERRORS
    fit = Calibration(
        temperature=temperature,
        shipped_temperature=shipped,
        at_grid_end=temperature in (GRID[0], GRID[-1]),
        safe=enough_errors or temperature >= shipped,
        questions=len(questions),
        raw=metrics([question.at(1.0) for question in questions]),
        before=metrics(answers.served),
        after=metrics([question.at(temperature) for question in questions]),
        out_of_fold=metrics(single) if single else None,
        fold_temperatures=others,
    )
    rows = answers.option_rows
    if one_temperature or not (rows and single and enough_errors) or len(questions) < FEWEST_LOCAL_QUESTIONS:
        return fit
    rests = (np.flatnonzero(fold_of != fold) for fold in range(len(others)))
    fits = [fit_local([questions[i] for i in rest], [rows[i] for i in rest]) for rest in rests]
    local = [fits[fold].apply(*pair) for fold, *pair in zip(fold_of, questions, rows, strict=True)]
    fit = replace(fit, local_out_of_fold=metrics(local))
    # Where the model knows nothing, the local calibration wins only by guessing. The labels are then in doubt.
    for rival in (single, [question.at(math.inf) for question in questions]):
        change = paired_differences(rival, local, macro=False)["nll"]
        if change.noise or change.interval[1] > -LEAST_LOCAL_GAIN:
            return fit
    return replace(fit, local=fit_local(questions, rows), held_out=local)


def _duplicates_grouped(questions: Sequence[ScoredQuestion]) -> list[ScoredQuestion]:
    """Put the copies of a request in one group. Otherwise one could be held out while another is fitted to."""
    first: dict[str, ScoredQuestion] = {}
    originals = [first.setdefault(question.digest, question) if question.digest else question for question in questions]
    return [replace(q, group=o.group) if q.source == o.source else q for q, o in zip(questions, originals, strict=True)]
