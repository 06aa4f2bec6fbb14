"""All of an evaluation's wrong answers as a sheet, surest first."""

from functools import partial
from pathlib import Path
from typing import Any

from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.evaluation.summary import Evaluation
from kev_mlx.protocol.response import DECIMALS
from kev_mlx.records.record import own_id
from kev_mlx.records.writing import SheetFile, distinct_names
from kev_mlx.reports.findings import option_name

COLUMNS = ("line", "id", "question", "label", "answer", "probability", "label_probability")


class ErrorSheet:
    """Make it before the work, so that a wrong path is refused at once."""

    def __init__(self, path: str | Path) -> None:
        self._open = partial(SheetFile, Path(path), "a sheet of wrong answers", COLUMNS)
        self._open()

    def write(self, evaluation: Evaluation) -> None:
        run, dataset = evaluation.run, evaluation.dataset
        read = [] if dataset is None else dataset.columns or ["state"]  # a saved run holds no states

        def row(one: ScoredQuestion) -> list[Any]:
            assert one.label is not None
            wording = run.wordings.get(one.question)
            options = [option_name(one.type, one.keys[index], wording) for index in (one.label, one.answer)]
            probabilities = [round(one.probabilities[index], DECIMALS) for index in (one.answer, one.label)]
            record = evaluation.records.get(one.line)
            texts = [record.cells.get(name) if run.columns else record.state_text for name in read] if record else []
            return [one.line, own_id(one.id), one.question, *options, *probabilities, *texts]

        header = [*COLUMNS, *distinct_names(read, COLUMNS)]
        self._open(evaluation.sources).write(
            header, map(row, evaluation.errors), dataset.delimiter if dataset else None
        )
