"""The one reader: rows of any format become records, one at a time."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Unpack

from kev_convert.console import say
from kev_mlx.errors import KevError, refuse_unknown_keywords
from kev_mlx.protocol.render import render_questions
from kev_mlx.protocol.request import Request
from kev_mlx.protocol.values import as_json
from kev_mlx.records import Data, ReadOptions
from kev_mlx.records.files import InputFile, read_object
from kev_mlx.records.labels import Label, is_blank, option_index
from kev_mlx.records.record import Record, new_record, read_id, request_labels
from kev_mlx.records.rows import ObjectRows, cell_value
from kev_mlx.records.sheet import KnownColumns, Sheet, open_csv, open_workbook
from kev_mlx.text import listed, normalized

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
WORKBOOK_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")  # .xlsx and .ods, then .xls
REQUEST_KEYS = {"state", "model", "questions", "request", "response", "answers", "_meta"}
LabelUse = Literal["ignored", "optional", "required"]


class BadRow(NamedTuple):
    line: int
    error: KevError
    cells: dict[str, Any]


class EmptyRowError(KevError):
    """The state's columns are all blank."""


class Table:
    """Rows are whole requests, or else are flat and get their questions from the options."""

    def __init__(self, data: Data, **options: Unpack[ReadOptions]) -> None:
        refuse_unknown_keywords(options, ReadOptions.__optional_keys__)
        questions, columns, labels = options.get("questions"), options.get("columns"), options.get("labels") or {}
        if isinstance(columns, set | frozenset) or not isinstance(labels, Mapping):
            raise KevError("`columns` must be a list, in the order to read, and `labels` a dict of question to column.")
        columns = [columns] if isinstance(columns, str) else [] if columns is None else list(columns)
        id_column = options.get("id_column")
        self.source = InputFile(data, options.get("encoding")) if isinstance(data, str | Path) else None
        self.name = self.source.name if self.source else "the data"
        self.files = [self.source.path] if self.source else []
        self.template = None if questions is None else read_questions(questions)  # each row's request, less its state
        self.questions = render_questions(self.template.questions) if self.template else {}

        given = [*columns, *labels.values(), *([id_column] if id_column else [])]
        names = KnownColumns({*map(normalized, given)}, {"id", *map(normalized, self.questions)})
        self._rows = _open(self.source, options.get("sheet"), names) if self.source else ObjectRows.of(data)  # type: ignore[arg-type]
        self.sheet = self._rows if isinstance(self._rows, Sheet) else None
        self.delimiter = self.sheet.delimiter if self.sheet else None
        if not self.questions and (self.sheet or given):
            raise KevError(f"Rows with columns need --questions FILE: what to ask about each row of {self.name}.")
        if stray := labels.keys() - self.questions.keys():
            raise KevError(f"--label names the question {min(stray)!r}, but there is only: {listed(self.questions)}")

        self.columns = list(self._rows.keys()) if self.questions else []
        self.id_column = self._find(id_column or "id", required=bool(id_column))
        found = {name: self._find(labels.get(name, name), required=name in labels) for name in self.questions}
        self.label_columns = {name: column for name, column in found.items() if column}
        chosen = list(dict.fromkeys(self._find(column, required=True) or "" for column in columns))
        # A flat row is made of columns. An object that has a `state` is not: it is a request without its questions.
        self.flat = bool(self.sheet or chosen or (self.questions and not {"state", "request"} & {*self.columns}))
        self.state_columns = chosen or self._default_columns()
        self.chose_columns = bool(chosen)
        self.whole_rows = False  # a resumed batch of format 1 sets it: the state is an object even for one column

    def check(self) -> None:
        """Refuse rows whose state is in doubt, and say how the others will be read."""
        if not self.flat and (others := [name for name in self.state_columns if name not in REQUEST_KEYS]):
            raise KevError(
                f"The rows of {self.name} have a `state` and also: {listed(others)}. Name what the model is to read "
                "with --column, such as --column state."
            )
        if self.flat and self.columns and not self.state_columns:
            raise KevError(f"{self.name} has only ids and labels: {listed(self.columns)}. Name the text's --column.")
        if self.flat and self.columns:
            titled = f", under the header on line {self.sheet.header.line}" if self.sheet and self.sheet.titled else ""
            noun = "columns" if len(self.state_columns) > 1 else "column"
            say(f"Reading the {noun} {listed(self.state_columns)} of {self.name}{titled}.")

    def count(self) -> int:
        """Reads the whole input, so that text in another encoding is refused before any work."""
        return sum(1 for _ in self._rows.rows())

    def records(self, labels: LabelUse = "ignored") -> Iterator[Record | BadRow]:
        for index, (line, values) in enumerate(self._rows.rows()):
            if isinstance(values, KevError):
                yield BadRow(line, values, {})
                continue
            if self.flat:
                cells = {name: cell_value(values.get(name)) for name in self.columns}
            else:
                cells = {} if (name := read_id(values)) is None else {"id": name}
            try:
                yield self._record(values, cells, index, line, labels)
            except KevError as error:
                yield BadRow(line, error, cells)

    def good_records(self) -> Iterator[Record]:
        return (row for row in self.records() if isinstance(row, Record))

    def _record(self, data: Mapping[str, Any], cells: dict[str, Any], index: int, line: int, use: LabelUse) -> Record:
        if not self.flat and isinstance(data.get("request"), dict):  # a log of requests and their responses
            data = {**data, **data["request"]}
        request = self._request(data, cells)
        questions = self.questions or render_questions(request.questions)
        if use == "ignored":
            labels = {}
        elif self.template:
            labels = self._labels(data)
        else:
            labels = request_labels(data, questions, required=use == "required")
        name = cell_value(data.get(self.id_column)) if self.id_column else read_id(data)
        if self.template and isinstance(name, str):
            name = name.strip()
        if self.flat:  # a column named `response` or `answers` is no logged response
            data = {} if self.sheet else {"_meta": data.get("_meta")}
        return new_record(data, index, line, request, questions, labels, name, cells)

    def _request(self, data: Mapping[str, Any], cells: dict[str, Any]) -> Request:
        if self.template is None:
            if "state" not in data and "questions" not in data:
                raise KevError("Not a request with a state and questions. Rows with columns need --questions FILE")
            return Request.parse(data)
        if not self.sheet and isinstance(data.get("questions"), dict):
            raise KevError("The line has questions of its own, and --questions gives others")
        if self.flat:
            return self.template.model_copy(update={"state": self._state(cells)})
        return Request.parse({**data, "questions": self.template.questions})

    def _state(self, cells: dict[str, Any]) -> Any:
        state = {}
        for name in self.state_columns:
            try:
                state[name] = as_json(cell.strip() if isinstance(cell := cells[name], str) else cell)
            except ValueError as error:
                raise KevError(f"column {name}: {error}") from None
        if not any(state.values()):
            several = len(state) > 1
            raise EmptyRowError("The state's columns are empty" if several else f"The column {min(state)!r} is empty")
        if len(state) == 1 and not self.whole_rows:
            return state[self.state_columns[0]]
        # A column with no heading, such as a note beside the table, counts only where it is filled.
        return {name: cell for name, cell in state.items() if cell or not name.startswith("column ")}

    def _labels(self, data: Mapping[str, Any]) -> dict[str, Label]:
        labels = {}
        for name, column in self.label_columns.items():
            if not is_blank(value := cell_value(data.get(column))):
                index = option_index(f"column {column}", question := self.questions[name], value, in_column=True)
                labels[name] = Label(index, None, f"custom_{question.type}")
        return labels

    def _find(self, column: str, *, required: bool) -> str | None:
        """The table's own spelling of a column's name."""
        headings = [heading.strip() for heading in self.sheet.header.values] if self.sheet else self.columns
        matches = [name for name in headings if name == column]
        matches = matches or [name for name in headings if normalized(name) == normalized(column)]
        if len(matches) > 1:
            raise KevError(f"{self._header} has the column {column!r} twice. Rename one.")
        if not matches and column not in self.columns and required:
            raise KevError(f"{self._header} has no column {column!r}, only: {listed(self.columns)}")
        return matches[0] if matches else column if column in self.columns else None

    @property
    def _header(self) -> str:
        return f"{self.name}, line {self.sheet.header.line}: The header" if self.sheet else self.name

    def _default_columns(self) -> list[str]:
        """Every column but the id and those that give an answer away: labels, and the columns that `batch` wrote."""
        left_out, asked = {self.id_column, "_meta", *self.label_columns.values()}, {*map(normalized, self.questions)}
        if {"line", "error"} <= {*self.columns}:
            answered = {name.removesuffix(".answer") for name in self.columns if name.endswith(".answer")}
            left_out |= {name for name in self.columns if name.rpartition(".")[0] in answered}
            left_out |= {"line", "error"} if answered else set()
        return [
            name
            for name in self.columns
            if name not in left_out and not asked & {normalized(name), normalized(name).rpartition(".")[0]}
        ]


def read_questions(given: str | Path | Mapping[str, Any]) -> Request:
    """A request's `questions`, or a whole request, as a request with no state."""
    data = given if isinstance(given, Mapping) else read_object(given)
    inner = data.get("questions")
    wrapped = isinstance(inner, Mapping) and not isinstance(inner.get("type"), str)
    try:
        request = Request.parse({"state": "", "questions": inner if wrapped else data})
        render_questions(request.questions)
    except KevError as error:
        if isinstance(given, Mapping):
            raise
        raise KevError(f"{given}: {error}") from None
    return request


def _open(source: InputFile, tab: str | None, names: KnownColumns) -> Sheet | ObjectRows:
    """The name's suffix gives the format. Without a known one, the first characters do."""
    with source.path.open("rb") as file:
        if file.read(4) in WORKBOOK_STARTS or source.suffix == ".xlsx":
            return open_workbook(source, tab, names)
    if tab is not None:
        raise KevError(f"--sheet is for a workbook, and {source.name} is not one.")
    start = next((text.lstrip()[0] for text in source.lines() if text.strip()), None)
    if start is None:
        raise KevError(f"{source.name} is empty.")
    if source.suffix in (".csv", ".tsv") or (source.suffix not in JSON_SUFFIXES and start not in "[{"):
        return open_csv(source, names)
    return ObjectRows.of(source.json()) if start == "[" else ObjectRows.from_lines(source)
