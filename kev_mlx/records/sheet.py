"""CSV as spreadsheets save it, and cells that they will not run."""

import csv
import re
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from statistics import mode
from typing import NamedTuple, Self

from kev_mlx.errors import KevError
from kev_mlx.records.files import at_line, excerpt, loosely, require_utf8, text_lines

DELIMITERS = ",;\t|"
SAMPLE_LINES = 200
MOST_CELL_CHARACTERS = 2**24
NUMBER = re.compile(r"[+-]?(?:\d+(?:[.,]\d+)*|\.\d+)(?:[eE][+-]?\d+)?%?")
# Also after a semicolon or tab: where those are the list separator, a spreadsheet starts a cell there.
FORMULA_START = re.compile(r"""(?:^|(?<=[;\t]))(?=[^\S\t]*+"*+[=+\-@＝＋－＠])|^(?=[\t\r])""")


class Cells(NamedTuple):
    line: int  # where the row starts
    values: list[str]  # without the empty ones at the end
    error: KevError | None = None


@dataclass(frozen=True)
class Sheet:
    path: Path
    delimiter: str
    header: Cells
    titled: bool  # there is text above the header

    @classmethod
    def open(cls, path: Path, column: str | None) -> Self:
        """Find the delimiter and the header: the first row that holds `column` or else is as wide as the table."""
        csv.field_size_limit(MOST_CELL_CHARACTERS)
        lines = list(islice(text_lines(path), SAMPLE_LINES))
        samples = {mark: [row for row in _rows(lines, mark) if not row.error] for mark in DELIMITERS}
        delimiter = max(samples, key=lambda mark: _plausibility(samples[mark], column))
        if not (rows := samples[delimiter]):
            raise KevError(f"{path} has no header row.")
        width = mode(len(row.values) for row in rows[1:] or rows)
        wide = next(row for row in rows if len(row.values) >= width)
        # Below the first full row, a cell that equals the column's name is data.
        named = [row for row in _naming(rows, column) if row.line <= wide.line or width == 1]
        header = max(named, key=lambda row: min(len(row.values), width), default=wide)
        sheet = cls(path, delimiter, header, header is not rows[0])
        if column is None and not _plainly_the_header(header, rows, lines):
            raise KevError(
                f"{path}: cannot tell whether line {header.line} is the header. Remove any lines above the header, "
                "name every column and quote text that holds the delimiter, or name the state's --column."
            )
        [(name, count)] = Counter(sheet.columns).most_common(1)
        if count > 1:
            raise KevError(at_line(path, header.line, f"The header has the column {name!r} twice. Rename one."))
        return sheet

    @property
    def columns(self) -> list[str]:
        return [name.strip() or f"column {number}" for number, name in enumerate(self.header.values, 1)]

    def find(self, column: str) -> str:
        """The header's spelling of a column's name."""
        matches = [column] if column in self.columns else [c for c in self.columns if loosely(c) == loosely(column)]
        if len(matches) != 1:
            cause = f"The header has no column {column!r}, only: {excerpt(', '.join(self.columns), 300)}"
            raise KevError(at_line(self.path, self.header.line, cause))
        return matches[0]

    def rows(self) -> Iterator[Cells]:
        width = len(self.header.values)
        for row in _rows(text_lines(self.path), self.delimiter):
            if row.line <= self.header.line:
                continue
            if len(row.values) > width:
                cause = f"{len(row.values)} cells, but the header has {width}. Quote text that holds {self.delimiter!r}"
                yield Cells(row.line, [], KevError(cause))
            elif row.values == self.header.values:
                yield Cells(row.line, [], KevError("The row repeats the header"))
            else:
                yield row._replace(values=row.values + [""] * (width - len(row.values)))


def safe_cell(text: str) -> str:
    """With an apostrophe wherever a spreadsheet would start a formula. A number stays a number."""
    return text if NUMBER.fullmatch(text) else FORMULA_START.sub("'", text)


def _rows(lines: Iterable[str], delimiter: str) -> Iterator[Cells]:
    """The rows that are not blank. One with a broken quote costs its first line only, not all up to the next quote."""
    unread, again, taken = enumerate(lines, 1), deque[tuple[int, str]](), list[tuple[int, str]]()

    def feed() -> Iterator[str]:
        while line := again.popleft() if again else next(unread, None):
            taken.append(line)
            yield line[1]

    while True:
        try:
            for values in csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True):
                while values and not values[-1].strip():
                    values.pop()
                if values:
                    yield _checked(taken[0][0], values)
                taken.clear()
            return
        except csv.Error as error:
            cause = f'A quote is not closed, or one inside a quoted cell is not written as "" ({error})'
            yield Cells(taken[0][0], [], KevError(cause))
            again.extendleft(reversed(taken[1:]))
            taken.clear()


def _checked(line: int, values: list[str]) -> Cells:
    try:
        require_utf8("".join(values))
    except KevError as error:
        return Cells(line, [], error)
    return Cells(line, values)


def _naming(rows: list[Cells], column: str | None) -> list[Cells]:
    return [row for row in rows if column is not None and loosely(column) in map(loosely, row.values)]


def _plausibility(rows: list[Cells], column: str | None) -> tuple[int, ...]:
    """How well a delimiter reads the file: it sets the column apart, and gives many rows one width, a large one."""
    named = max((len(row.values) for row in _naming(rows, column)), default=0)
    widths = Counter(len(row.values) for row in rows if len(row.values) > 1)
    width, count = max(widths.items(), key=lambda item: (item[1], item[0]), default=(0, 0))
    # Text with a comma here and there is one column, and it is read with the usual delimiter.
    return (named, count, width) if 2 * count > len(rows) else (named, 0, 0)


def _plainly_the_header(header: Cells, rows: list[Cells], lines: list[str]) -> bool:
    """A title has one cell. Under it, a first row of data must not be taken for the header."""
    above = [row for row in rows if row.line < header.line]
    if not above:
        return (
            len(header.values) > 1 or len(rows) == 1 or all(line.strip() for line in lines[header.line : rows[1].line])
        )
    prose = re.search(r"[,;] ", lines[header.line - 1])
    return not prose and all(sum(map(bool, row.values)) == 1 for row in above)
