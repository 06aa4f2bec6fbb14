"""Sheets that a spreadsheet opens rightly, and in which users' text stays text."""

import codecs
import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

from kev_convert.files import ResultFile, ResultKind
from kev_mlx.errors import KevError
from kev_mlx.records.rows import cell_text

SHEET_FORMATS = ("csv", "tsv", "xlsx")
MOST_WORKBOOK_ROWS = 1_048_575  # under the header
PIECE_BYTES = 2048  # less than any workbook, so that a batch never takes an edited one for a torn one
NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d+)*|\.\d+)(?:[eE][+-]?\d+)?%?")
# Also after a semicolon or tab: where those are the list separator, a spreadsheet starts a cell there.
FORMULA_START = re.compile(r"""(?:^|(?<=[;\t]))(?=[^\S\t]*+"*+[=+\-@＝＋－＠])|^(?=[\t\r])""")


def encode_sheet(
    format: str,
    header: Sequence[str],
    rows: Iterable[Iterable[Any]],
    delimiter: str | None = None,
    *,
    bom: bool = True,
) -> Iterator[bytes]:
    """The file in pieces: a row each, or blocks of a workbook once all its rows are in. `delimiter` is the input's."""
    if format == "xlsx":
        content = _workbook(header, rows)
        yield from (content[start : start + PIECE_BYTES] for start in range(0, len(content), PIECE_BYTES))
        return
    delimiter = "\t" if format == "tsv" else "," if delimiter in (None, "\t") else str(delimiter)
    mark = codecs.BOM_UTF8 if bom else b""  # without it, Excel does not assume UTF-8
    yield mark + _csv_row(header, delimiter)
    yield from (_csv_row(values, delimiter) for values in rows)


def _csv_row(values: Iterable[Any], delimiter: str) -> bytes:
    point = "," if delimiter == ";" else "."  # Excel separates by semicolons where the comma is the decimal mark
    cells = (str(v).replace(".", point) if isinstance(v, float) else safe_cell(cell_text(v)) for v in values)
    csv.writer(text := io.StringIO(), delimiter=delimiter).writerow(cells)
    return text.getvalue().encode(errors="replace")


def safe_cell(text: str) -> str:
    """The text with an apostrophe wherever a spreadsheet would start a formula. A number is unchanged."""
    return text if NUMBER.fullmatch(text) else FORMULA_START.sub("'", text)


def _workbook(header: Sequence[str], rows: Iterable[Iterable[Any]]) -> bytes:
    from xlsxwriter import Workbook

    with Workbook(content := io.BytesIO(), {"constant_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, len(header) - 1, 18)
        sheet.set_row(0, None, book.add_format({"bold": True}))
        number = 0
        for column, name in enumerate(header):
            _write_cell(sheet, 0, column, name)
        for number, values in enumerate(rows, 1):
            require_workbook_fits(number)
            for column, value in enumerate(values):
                _write_cell(sheet, number, column, value)
        sheet.autofilter(0, 0, number, len(header) - 1)
    return content.getvalue()


def require_workbook_fits(rows: int) -> None:
    if rows > MOST_WORKBOOK_ROWS:
        raise KevError(f"A workbook holds at most {MOST_WORKBOOK_ROWS:,} rows. Write .csv or .jsonl.")


def _write_cell(sheet: Any, row: int, column: int, value: Any) -> None:
    """Write a number or a text. XlsxWriter's own `write` would take some texts for formulas and links."""
    if type(value) in (int, float):
        sheet.write_number(row, column, value)
    elif (text := cell_text(value).encode(errors="replace").decode()).startswith("<r>"):
        sheet.write_rich_string(row, column, "<", "r", text[2:32_000])  # whole, it would be copied in as XML
    elif text:
        sheet.write_string(row, column, text)


class SheetFile:
    """Where a sheet of results will go. It replaces only a sheet whose header has all of `marks`."""

    def __init__(self, path: Path, kind: str, marks: Collection[str], sources: Sequence[Path] = ()) -> None:
        self._format, self._marks = path.suffix.lower()[1:], marks
        if self._format not in SHEET_FORMATS:
            raise KevError(f"{path} must end in .csv, .tsv or .xlsx.")
        self._file = ResultFile(path, ResultKind(kind, self._has_marks), sources)

    def write(self, header: Sequence[str], rows: Iterable[Iterable[Any]], delimiter: str | None = None) -> None:
        self._file.write(b"".join(encode_sheet(self._format, header, rows, delimiter)))

    def _has_marks(self, file: BinaryIO) -> bool:
        from python_calamine import CalamineError, load_workbook

        if self._format != "xlsx":
            return {*self._marks} <= {*re.split("[,;\t|]", file.readline(2**20).decode("utf-8-sig").strip())}
        try:
            book = load_workbook(file)
            top = book.get_sheet_by_index(0, load_merged_cells=False).to_python(nrows=1)
        except CalamineError:
            return False
        return len(book.sheet_names) == 1 and any({*self._marks} <= {*row} for row in top)


def distinct_names(names: Iterable[str], ours: Collection[str]) -> list[str]:
    """The input's column names, prefixed with `input.` where one of our own columns has the name."""
    taken, renamed = {*ours}, []
    for name in names:
        while name in taken:
            name = f"input.{name}"
        taken.add(name)
        renamed.append(name)
    return renamed
