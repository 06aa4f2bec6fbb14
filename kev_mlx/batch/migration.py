"""Batches of format 1, whose only record of the answers was the output itself."""

import csv
import json
import shlex
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, BinaryIO

from kev_mlx.batch.formats import SheetLayout, kept_fields
from kev_mlx.batch.journal import Journal
from kev_mlx.errors import KevError
from kev_mlx.records.labels import is_blank
from kev_mlx.records.record import Record
from kev_mlx.records.table import Table
from kev_mlx.records.writing import safe_cell
from kev_mlx.text import printable


def read_whole_rows(table: Table, out: Path) -> None:
    """Read rows as format 1 did without --column: every column of a sheet, and only the `state` of an object."""
    if table.chose_columns:
        table.whole_rows = bool(table.sheet) and table.state_columns == table.columns
        return
    if table.sheet and (column := _filled_label_column(table)):
        same = shlex.join(word for name in table.columns for word in ("--column", name))
        raise KevError(
            f"The answers in {out} are not to be trusted: the model was shown the column {column!r}, which holds the "
            f"label. Name another --out to start again or, to resume all the same, add: {printable(same)}"
        )
    table.whole_rows, table.state_columns = True, table.columns if table.sheet else []


def _filled_label_column(table: Table) -> str | None:
    labels = table.label_columns.values()
    return next((name for row in table.records() for name in labels if not is_blank(row.cells.get(name))), None)


def differences(earlier: dict[str, Any], job: dict[str, Any]) -> list[str]:
    columns = None if job["whole_rows"] else job["columns"]
    same = {"input": job["input"], "questions": job["questions"], "model": job["checkpoint"]} | job["settings"]
    same["column"] = columns[0] if columns and len(columns) == 1 else columns
    return [name for name, value in same.items() if earlier.get(name) != value]


def import_output(file: BinaryIO, table: Table, journal: Journal, key: Callable[[Record], str]) -> bool:
    """Copy the answers into the journal. False if the records are not those of the input's first rows."""
    journal.forget_answers()
    journal.forget_pieces()
    rows, is_csv = table.records(), file.name.lower().endswith(".csv")
    layout = SheetLayout(table, {}) if is_csv else None
    try:
        for number, (piece, whole) in enumerate(_pieces(file, is_csv)):
            journal.add_piece(piece)
            if not whole:
                break
            if layout and number == 0:
                if _cells(piece) != [*map(safe_cell, layout.header)]:
                    return False
                continue
            row, record = next(rows, None), _csv_record(piece, layout) if layout else json.loads(piece)
            if row is None or row.line != record["line"]:
                return False
            if isinstance(row, Record) and not record.get("error"):
                journal.add(key(row), kept_fields(record))
    except (ValueError, LookupError, TypeError):
        return False
    journal.mark_earlier()
    return True


def _pieces(file: BinaryIO, is_csv: bool) -> Iterator[tuple[bytes, bool]]:
    """Each record's bytes, and whether it is complete. A line break inside a CSV's quotes does not end one."""
    parts, quotes = [], 0
    for line in file:
        parts.append(line)
        quotes += is_csv and line.count(b'"')
        if line.endswith(b"\n") and quotes % 2 == 0:
            yield b"".join(parts), True
            parts = []
    if parts:
        yield b"".join(parts), False


def _cells(piece: bytes) -> list[str]:
    return next(csv.reader([piece.decode()]))


def _csv_record(piece: bytes, layout: SheetLayout) -> dict[str, Any]:
    line, *cells, error = _cells(piece)
    if len(cells) + 2 != len(layout.header):
        raise ValueError("another width")
    answers: dict[str, dict[str, Any]] = {}
    for (name, field), cell in zip(layout.fields, cells[-len(layout.fields) :], strict=True):
        if cell:
            answers.setdefault(name, {})[field] = cell if field == "answer" else float(cell)
    return {"line": int(line), "answers": answers, "error": error}
