"""Rows, labelled or not, in and out of files. This module is quick to import, for the command line's sake."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

Data = str | Path | Iterable[Any]  # a file, "-" for standard input, dicts, or a DataFrame


class ReadOptions(TypedDict, total=False):
    """How rows become requests. Rows that are whole requests need none of these."""

    questions: str | Path | Mapping[str, Any] | None  # to ask of every row
    columns: Sequence[str] | None  # the state; by default, all but the id and the labels
    labels: Mapping[str, str] | None  # question id to column; by default, the column named like the question
    id_column: str | None  # by default, the column named `id`
    sheet: str | None  # of a workbook that has several
    encoding: str | None
    skip_unknown_labels: bool
