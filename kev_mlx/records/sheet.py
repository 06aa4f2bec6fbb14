"""CSV files and workbooks as people save them: finding the delimiter and the header."""

import csv
import math
import re
from collections import Counter, deque
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice, zip_longest
from statistics import mode
from typing import Any, NamedTuple

from kev_mlx.errors import KevError
from kev_mlx.records.files import InputFile
from kev_mlx.records.rows import Row, cell_value
from kev_mlx.text import listed, normalized

DELIMITERS = ",;\t|"
SAMPLE_LINES = 200
MOST_TITLE_ROWS = 10
MOST_CELL_CHARACTERS = 2**24
COLUMN_NAME = re.compile(r"[^\W\d]\w{0,30}(?:[ ./-]\w{1,20}){0,2}")
USUAL_TEXT_COLUMNS = {"text", "body", "message", "comment", "description", "subject", "ticket", "review", "content"}


class SheetRow(NamedTuple):
    line: int  # where the row starts
    values: list[str]  # without the empty ones at the end
    error: KevError | None = None


@dataclass(frozen=True)
class KnownColumns:
    """Column names that mark the header, normalized."""

    given: Collection[str]  # by the user, so they are there
    likely: Collection[str]  # `id` and the questions' ids

    def count(self, row: SheetRow) -> int:
        return len({*self.given, *self.likely}.intersection(map(normalized, row.values)))


@dataclass(frozen=True)
class Sheet:
    cells: Callable[[], Iterator[SheetRow]]
    header: SheetRow
    titled: bool  # there is text above the header
    delimiter: str | None  # None in a workbook

    def keys(self) -> list[str]:
        """A column without a name gets one, and a repeated name gets a number."""
        names: dict[str, None] = {}
        for number, heading in enumerate(self.header.values, 1):
            name = heading.strip() or f"column {number}"
            while name in names:
                name = f"{name} ({number})"
            names[name] = None
        return list(names)

    def rows(self) -> Iterator[Row]:
        names, heading = self.keys(), _trimmed(self.header.values.copy())
        for line, values, error in self.cells():
            if line <= self.header.line:
                continue
            if len(values) > len(names):
                advice = f"Quote text that holds {self.delimiter!r}, and name every column"
                error = KevError(f"{len(values)} cells, but the header has {len(names)}. {advice}")
            elif values == heading:
                error = KevError("The row repeats the header")
            yield Row(line, error or dict(zip_longest(names, values, fillvalue="")))


def open_csv(source: InputFile, names: KnownColumns) -> Sheet:
    csv.field_size_limit(MOST_CELL_CHARACTERS)
    lines = list(islice(source.lines(), SAMPLE_LINES))
    marks = "\t" if source.suffix == ".tsv" else DELIMITERS
    samples = {mark: [row for row in _split(lines, mark) if not row.error] for mark in marks}
    delimiter = max(samples, key=lambda mark: _delimiter_score(samples[mark], names))
    header = _find_header(source.name, rows := samples[delimiter], names)
    return Sheet(lambda: _split(source.lines(), delimiter), header, header is not rows[0], delimiter)


def open_workbook(source: InputFile, tab: str | None, names: KnownColumns) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with source.path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            tabs = [about for about in book.sheets_metadata if about.typ == SheetTypeEnum.WorkSheet]
            if tab is None:
                chosen = [about.name for about in tabs if about.visible == SheetVisibleEnum.Visible]
            else:
                chosen = [about.name for about in tabs if normalized(about.name) == normalized(tab)]
            sheets = (book.get_sheet_by_name(name, load_merged_cells=False) for name in chosen)
            filled = [sheet for sheet in sheets if sheet.height]
    except CalamineError as error:
        raise KevError(f"{source.name} cannot be read as a workbook: {error}.") from None
    if len(filled) > 1:  # notes and summaries do not have the columns
        filled = [sheet for sheet in filled if any(map(names.count, _cells(sheet, MOST_TITLE_ROWS)))] or filled
    if len(filled) > 1 or not chosen:
        raise KevError(f"{source.name} has these sheets: {listed(each.name for each in tabs)}. Name one with --sheet.")
    if not filled:
        raise KevError(f"{source.name} is empty.")
    rows = _cells(filled[0])
    header = _find_header(source.name, rows[:SAMPLE_LINES], names)
    # No delimiter can be misread here, so a note beside the table is one more column.
    unnamed = max(len(row.values) for row in rows if row.line >= header.line) - len(header.values)
    return Sheet(rows.__iter__, SheetRow(header.line, header.values + [""] * unnamed), header is not rows[0], None)


def _cells(sheet: Any, most: int | None = None) -> list[SheetRow]:
    """The rows of a workbook's sheet that are not blank, from its first filled column on."""
    texts = (_trimmed([cell_value(value) for value in row]) for row in sheet.to_python(nrows=most))
    return [SheetRow(line, values) for line, values in enumerate(texts, sheet.start[0] + 1) if values]


def _split(lines: Iterable[str], delimiter: str) -> Iterator[SheetRow]:
    """The rows that are not blank. One with a broken quote costs its first line only, not all up to the next quote."""
    unread, again, taken = enumerate(lines, 1), deque[tuple[int, str]](), list[tuple[int, str]]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(unread, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for values in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                if _trimmed(values):
                    yield SheetRow(taken[0][0], values)
                taken.clear()
            return
        except csv.Error as error:
            cause = f'A quote is not closed, or one inside a quoted cell is not written as "" ({error})'
            yield SheetRow(taken[0][0], [], KevError(cause))
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _trimmed(values: list[str]) -> list[str]:
    while values and not values[-1].strip():
        values.pop()
    return values


def _delimiter_score(rows: list[SheetRow], names: KnownColumns) -> tuple[int, ...]:
    """A score for a delimiter. The right one finds the known names, and gives most rows the same, large width."""
    named = max(((names.count(row), len(row.values)) for row in rows[:MOST_TITLE_ROWS]), default=(0, 0))
    widths = Counter(len(row.values) for row in rows if len(row.values) > 1)
    width, count = max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))
    # Text with a comma here and there is one column, and it is read with the usual delimiter.
    return (*(named if named[0] else (0, 0)), *((count, width) if 2 * count > len(rows) else (0, 0)))


def _find_header(name: str, rows: list[SheetRow], names: KnownColumns) -> SheetRow:
    """The row near the top with the most known names, or else the first that is as wide as the table."""
    if not rows:
        raise KevError(f"{name} has no header row.")
    width = mode(len(row.values) for row in rows[1:] or rows)
    wide = next(row for row in rows if len(row.values) >= width)
    if one_column := all(len(row.values) == 1 for row in rows):
        names = KnownColumns(names.given, ())  # a text may well equal a question's id
    # Below the first full row, one cell that equals a column's name is data.
    last_line = wide.line if width > 1 else math.inf
    named = [row for row in rows[:MOST_TITLE_ROWS] if names.count(row) >= (1 if row.line <= last_line else 2)]
    header = max(named, key=lambda row: (names.count(row), min(len(row.values), width)), default=wide)
    if not (named or names.given or (_is_column_header(rows) if one_column else _is_table_header(header, rows))):
        raise KevError(
            f"{name}: cannot tell whether line {header.line} is the header. Name the text's --column, or remove any "
            "lines above the header, name every column and quote text that holds the delimiter."
        )
    return header


def _is_table_header(header: SheetRow, rows: list[SheetRow]) -> bool:
    """A title has one cell, and a header has names."""
    if not (above := [row for row in rows if row.line < header.line]):
        # A row of data starts with a number, or has a cell, such as a label, that comes again in its column.
        below = (row.values for row in rows[1:] if row.values != header.values)
        repeats = any(name and name == cell for row in below for name, cell in zip(header.values, row, strict=False))
        return not (repeats or header.values[0].strip().isdigit())
    if any(sum(map(bool, row.values)) > 1 for row in above) or normalized(above[-1].values[0]) in USUAL_TEXT_COLUMNS:
        return False  # the second is a one-column file whose texts were split at their commas
    return all(COLUMN_NAME.fullmatch(value.strip()) for value in header.values if value.strip())


def _is_column_header(rows: list[SheetRow]) -> bool:
    """Whether the first cell of a one-column sheet is a header: it looks like a name, and the next ones do not."""
    first, *rest = (row.values[0].strip() for row in rows[:MOST_TITLE_ROWS])
    if not COLUMN_NAME.fullmatch(first) or USUAL_TEXT_COLUMNS.intersection(map(normalized, rest)):
        return False
    like_names = [bool(COLUMN_NAME.fullmatch(text)) for text in rest]
    if normalized(first) in USUAL_TEXT_COLUMNS or not rest:
        # Even "Review" is a title if a name follows it, unless most of the texts are as short as names.
        return not any(like_names[:1]) or 2 * sum(like_names[1:]) >= len(rest) - 1
    return rows[1].line == rows[0].line + 1 and not any(like_names[:4])
