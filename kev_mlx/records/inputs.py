"""The rows of a batch's input, as requests. They are read afresh each time, and never held all at once."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from kev_mlx.errors import KevError
from kev_mlx.protocol.render import render_question
from kev_mlx.protocol.request import Request
from kev_mlx.records.files import decode_object, json_lines, read_object
from kev_mlx.records.sheet import Cells, Sheet

SHEET_SUFFIXES = (".csv", ".tsv")


class Entry(NamedTuple):
    line: int
    request: Request | KevError
    echo: dict[str, Any]  # what the output repeats: a CSV row's cells, or a JSON request's id


class Input:
    def __init__(self, path: Path, questions: Path | None = None, column: str | None = None) -> None:
        if not path.is_file():
            raise KevError(f"{path} is not a file." if path.exists() else f"{path} does not exist.")
        is_sheet = path.suffix.lower() in SHEET_SUFFIXES
        if is_sheet and questions is None:
            raise KevError("A CSV file needs --questions FILE: the questions to ask about each row.")
        if column is not None and not is_sheet:
            raise KevError(f"--column is for a .csv or .tsv file, and {path} is read as JSONL.")
        self.path = path
        self.questions = _read_questions(questions) if questions else None
        self.sheet = Sheet.open(path, column) if is_sheet else None
        self.column = self.sheet.find(column) if self.sheet and column is not None else None
        self.echoed = self.sheet.columns if self.sheet else ["id"]

    def lines(self) -> Iterator[int]:
        """Where each entry starts, without the cost of parsing it."""
        return (row[0] for row in (self.sheet.rows() if self.sheet else json_lines(self.path)))

    def entries(self, after_line: int = 0) -> Iterator[Entry]:
        if self.sheet:
            return (self._from_cells(self.sheet, row) for row in self.sheet.rows() if row.line > after_line)
        return (self._from_json(line, text) for line, text in json_lines(self.path) if line > after_line)

    def _from_cells(self, sheet: Sheet, row: Cells) -> Entry:
        if row.error:
            return Entry(row.line, row.error, {})
        cells = dict(zip(self.echoed, row.values, strict=True))
        state: str | dict[str, str]
        if self.column is None:
            named = zip(cells.items(), sheet.header.values, strict=True)
            state = {name: text.strip() for (name, text), heading in named if heading.strip() or text.strip()}
        elif not (state := cells[self.column].strip()):
            return Entry(row.line, KevError(f"The column {self.column!r} is empty"), cells)
        return Entry(row.line, Request.model_construct(state=state, questions=self.questions), cells)

    def _from_json(self, line: int, text: str) -> Entry:
        echo = {}
        try:
            data = decode_object(text)
            meta = data.get("_meta")
            if type(name := data.get("id", meta.get("id") if isinstance(meta, dict) else None)) in (str, int):
                echo["id"] = name
            if self.questions and "questions" in data:
                raise KevError("The line has questions of its own, and --questions gives others")
            return Entry(line, Request.parse(data | {"questions": self.questions} if self.questions else data), echo)
        except KevError as error:
            return Entry(line, error, echo)


def _read_questions(path: Path) -> dict[str, Any]:
    """The file holds a request's `questions`, or a whole request."""
    data = read_object(path)
    inner = data.get("questions")
    wrapped = isinstance(inner, dict) and not isinstance(inner.get("type"), str)
    try:
        questions = Request.parse({"state": "", "questions": inner if wrapped else data}).questions
        for name, question in questions.items():
            render_question(name, question)
    except KevError as error:
        raise KevError(f"{path}: {error}") from None
    return questions
