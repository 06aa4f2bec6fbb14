"""All the records of an input, checked before any is used."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Unpack

from kev_convert.console import say
from kev_mlx.errors import KevError
from kev_mlx.records import Data, ReadOptions
from kev_mlx.records.files import refuse_lines
from kev_mlx.records.labels import UnknownLabelError
from kev_mlx.records.record import Record
from kev_mlx.records.table import BadRow, EmptyRowError, LabelUse, Table
from kev_mlx.text import listed, plural


@dataclass(frozen=True)
class Dataset(Sequence[Record]):
    name: str  # for messages
    files: list[Path]  # that were read: one, or none for rows in memory
    records: list[Record] = field(repr=False)
    columns: list[str]  # those of the state; none where rows are whole requests
    delimiter: str | None  # of a CSV file
    skipped: int  # rows with a label that is no option
    empty: int  # rows with no text
    unlabelled: dict[str, int]  # how many rows lack each question's label

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, index: Any) -> Any:
        return self.records[index]

    def __iter__(self) -> Iterator[Record]:
        return iter(self.records)


def read_records(data: Data, **options: Unpack[ReadOptions]) -> Dataset:
    """Every row with all its questions, and whatever labels it has. One error names all the bad lines."""
    return data if isinstance(data, Dataset) else _read(data, "optional", options)


def read_labelled(data: Data, **options: Unpack[ReadOptions]) -> Dataset:
    """`read_records`, without the questions that have no label and the rows that are then left with none."""
    dataset = data if isinstance(data, Dataset) else _read(data, "required", options)
    if not (records := [_labelled_part(record) for record in dataset if record.labels]):
        raise KevError(f"No row of {dataset.name} has a label.")
    if dataset.unlabelled and any(len(record.labels) < len(record.questions) for record in dataset):
        counts = listed(f"{name} on {plural(count, 'row')}" for name, count in dataset.unlabelled.items())
        say(f"Not labelled, and so left out: {counts} of {len(dataset):,}.")
    return replace(dataset, records=records)


def _read(data: Data, use: LabelUse, options: ReadOptions) -> Dataset:
    table = Table(data, **options)
    table.check()
    if use == "required" and table.columns and table.questions and not table.label_columns:
        raise KevError(
            f"{table.name} has no column named like a question ({listed(table.questions)}), only: "
            f"{listed(table.columns)}. Name the labels' column with --label QUESTION=COLUMN."
        )
    rows = list(table.records(use))
    records = [row for row in rows if isinstance(row, Record)]
    bad = [row for row in rows if isinstance(row, BadRow)]
    unknown = [row for row in bad if isinstance(row.error, UnknownLabelError)]
    if broken := [row[:2] for row in bad if not isinstance(row.error, UnknownLabelError | EmptyRowError)]:
        as_lines = not (records or table.sheet) and "Not valid JSON" in str(broken[0][1])
        refuse_lines(table.name, broken, "Each line must hold one whole JSON object." if as_lines else "")
    if unknown and not options.get("skip_unknown_labels"):
        advice = (
            f"Mend the labels or the options, or leave out {plural(len(unknown), 'row')} with --skip-unknown-labels."
        )
        refuse_lines(table.name, _distinct_errors(unknown), advice)
    if unknown:
        say(f"Left out {plural(len(unknown), 'row')} with a label that is no option.")
    if empty := len(bad) - len(unknown):
        say(f"Left out {plural(empty, 'row')} with no text.")
    if not records:
        raise KevError(f"{table.name} has no rows to use.")
    unlabelled = Counter(name for record in records for name in record.questions if name not in record.labels)
    columns = table.state_columns if table.flat else []
    return Dataset(table.name, table.files, records, columns, table.delimiter, len(unknown), empty, dict(unlabelled))


def _distinct_errors(rows: list[BadRow]) -> list[tuple[int, KevError]]:
    """Each different error at its first line, with its count."""
    counts, first = Counter(str(row.error) for row in rows), {str(row.error): row.line for row in reversed(rows)}
    return [
        (first[cause], KevError(cause.replace(" is not valid", f", on {plural(count, 'row')}, is not valid", 1)))
        for cause, count in counts.most_common()
    ]


def _labelled_part(record: Record) -> Record:
    if len(record.labels) == len(record.questions):
        return record
    request = record.request.model_copy(update={"questions": {q: record.request.questions[q] for q in record.labels}})
    return replace(record, request=request, questions={name: record.questions[name] for name in record.labels})
