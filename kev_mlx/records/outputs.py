"""A batch's output as JSONL or CSV: one record for each input row, which starts with that row's line number."""

import csv
import io
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Protocol

from kev_mlx.clients.answering import Reply
from kev_mlx.errors import KevError
from kev_mlx.records.inputs import Entry, Input
from kev_mlx.records.sheet import safe_cell

MOST_CSV_QUESTIONS = 1000
FIELDS = {
    "noul": ("answer", "probability", "noul"),
    "choice": ("answer", "probability", "confidence"),
    "score": ("answer", "probability", "confidence", "score"),
}


class Format(Protocol):
    header: bytes

    def encode(self, entry: Entry, reply: Reply | KevError) -> bytes: ...

    def whole_records(self, lines: Iterable[bytes]) -> Iterator[tuple[int, int, bool]]:
        """The size, input line and failure of each record, but for a torn last one. Raises `ValueError` on others."""


def format_for(out: Path, source: Input) -> Format:
    if out.suffix.lower() == ".csv":
        return Csv(source)
    if out.suffix.lower() in (".jsonl", ".ndjson"):
        return JsonLines(source)
    raise KevError(f"--out must end in .jsonl or .csv, not {out.name!r}.")


class JsonLines:
    header = b""

    def __init__(self, source: Input) -> None:
        self._of_cells = source.sheet is not None

    def encode(self, entry: Entry, reply: Reply | KevError) -> bytes:
        record: dict[str, Any] = {"line": entry.line} | ({"row": entry.echo} if self._of_cells else entry.echo)
        if isinstance(reply, KevError):
            record["error"] = str(reply)
        else:
            record |= {key: reply.response[key] for key in ("answers", "usage", "truncated") if key in reply.response}
        return json.dumps(record).encode() + b"\n"

    def whole_records(self, lines: Iterable[bytes]) -> Iterator[tuple[int, int, bool]]:
        for line in lines:
            if line.endswith(b"\n"):
                if not isinstance(record := json.loads(line), dict):
                    raise ValueError("not an object")
                yield len(line), record.get("line", 0), "error" in record


class Csv:
    def __init__(self, source: Input) -> None:
        self._echoed, self._fields = source.echoed, _answer_fields(source)
        ours = [*(f"{name}.{field}" for name, field in self._fields), "error"]
        taken, theirs = {"line", *ours}, []
        for name in self._echoed:
            while name in taken:
                name = f"input.{name}"
            taken.add(name)
            theirs.append(name)
        self.header = _csv_record(["line", *theirs, *ours])

    def encode(self, entry: Entry, reply: Reply | KevError) -> bytes:
        answers = {}
        if isinstance(reply, Reply) and not isinstance(entry.request, KevError):
            given = reply.response["answers"]
            answers = {name: _flat(question.type, given[name]) for name, question in entry.request.questions.items()}
        return _csv_record(
            [
                entry.line,
                *(entry.echo.get(name) for name in self._echoed),
                *(answers.get(name, {}).get(field) for name, field in self._fields),
                reply if isinstance(reply, KevError) else None,
            ]
        )

    def whole_records(self, lines: Iterable[bytes]) -> Iterator[tuple[int, int, bool]]:
        parts, quotes = [], 0
        for line in lines:
            parts.append(line)
            quotes += line.count(b'"')
            if line.endswith(b"\n") and quotes % 2 == 0:  # else the line break is inside a cell
                record, parts = b"".join(parts), []
                yield len(record), int(record.partition(b",")[0]), not record.endswith(b",\r\n")


def _answer_fields(source: Input) -> list[tuple[str, str]]:
    """Those of every question in the input, in the order of first use."""
    asked = (entry.request.questions for entry in source.entries() if not isinstance(entry.request, KevError))
    fields: dict[str, dict[str, None]] = {}
    for questions in [source.questions] if source.questions else asked:
        for name, question in questions.items():
            fields.setdefault(name, {}).update(dict.fromkeys(FIELDS[question.type]))
        if len(fields) > MOST_CSV_QUESTIONS:
            raise KevError(f"Over {MOST_CSV_QUESTIONS:,} different questions are too many for a CSV. Write .jsonl.")
    return [(name, field) for name, own in fields.items() for field in own]


def _flat(kind: str, answer: dict[str, Any]) -> dict[str, Any]:
    if kind == "noul":
        probabilities = {"false": round(1 - answer["noul"], 12), "true": answer["noul"]}
    else:
        probabilities = answer["probabilities"]
    # A choice was made before rounding, so it settles a tie.
    top = max(probabilities, key=lambda key: (probabilities[key], key == answer.get("choice")))
    return answer | {"answer": top, "probability": probabilities[top]}


def _csv_record(values: Iterable[Any]) -> bytes:
    csv.writer(text := io.StringIO()).writerow("" if value is None else safe_cell(str(value)) for value in values)
    return text.getvalue().encode(errors="replace")
