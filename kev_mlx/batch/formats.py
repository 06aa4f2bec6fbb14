"""A batch's output: one record for each input row, which starts with that row's line number."""

import json
from typing import Any

from kev_mlx.clients.client import top_options
from kev_mlx.errors import KevError
from kev_mlx.records.record import Record, own_id
from kev_mlx.records.table import BadRow, Table
from kev_mlx.records.writing import distinct_names

MOST_SHEET_QUESTIONS = 1000
FIELDS = {
    "noul": ("answer", "probability", "noul"),
    "choice": ("answer", "probability", "confidence"),
    "score": ("answer", "probability", "confidence", "score"),
}
DECISION_FIELDS = ("decision", "runner_up", "runner_up_probability")
RowResult = dict[str, Any] | KevError  # a response, or why there is none
Thresholds = dict[str, float | None]  # by question, and empty when none are asked for. None: always review


class JsonLayout:
    def __init__(self, table: Table, thresholds: Thresholds) -> None:
        self._flat, self._thresholds = table.flat, thresholds

    def encode(self, row: Record | BadRow, outcome: RowResult) -> bytes:
        record: dict[str, Any] = {"line": row.line} | ({"row": row.cells} if self._flat else row.cells)
        if isinstance(row, Record):
            own = {"id": row.id} if self._flat and own_id(row.id) else {}
            record |= own | {"digest": row.digest}
        record |= {"error": str(outcome)} if isinstance(outcome, KevError) else outcome
        if self._thresholds and "answers" in record and isinstance(row, Record):
            flat = _flat_answers(row, record["answers"], self._thresholds)
            record["answers"] = {
                name: record["answers"][name] | {field: answer[field] for field in DECISION_FIELDS}
                for name, answer in flat.items()
            }
        return json.dumps(record, default=str).encode() + b"\n"


class SheetLayout:
    def __init__(self, table: Table, thresholds: Thresholds, *, staged: bool = False) -> None:
        extra = (DECISION_FIELDS if thresholds else ()) + (("stage",) if staged else ())
        self._echoed, self._thresholds = table.columns if table.flat else ["id"], thresholds
        self.fields = [(name, field) for name, own in _fields(table).items() for field in (*own, *extra)]
        ours = [*(f"{name}.{field}" for name, field in self.fields), "error"]
        self.header = ["line", *distinct_names(self._echoed, ["line", *ours]), *ours]

    def cells(self, row: Record | BadRow, outcome: RowResult) -> list[Any]:
        answers = {}
        if isinstance(row, Record) and not isinstance(outcome, KevError):
            answers = _flat_answers(row, outcome["answers"], self._thresholds)
        return [
            row.line,
            *(None if (cell := row.cells.get(name)) is None else _as_text(cell) for name in self._echoed),
            *(answers.get(name, {}).get(field) for name, field in self.fields),
            str(outcome) if isinstance(outcome, KevError) else None,
        ]


def kept_fields(response: dict[str, Any]) -> dict[str, Any]:
    return {key: response[key] for key in ("answers", "usage", "truncated") if key in response}


def _flat_answers(record: Record, answers: dict[str, Any], thresholds: Thresholds) -> dict[str, dict[str, Any]]:
    flat = {}
    for name in record.questions:
        answer = answers[name] | {"stage": answers[name].get("x_stage")}
        is_from_old_csv = {"answer", "probability"} <= answer.keys()  # format 1 kept these two, and no runner-up
        if not is_from_old_csv:
            ranked = [*top_options(answer), (None, None)]
            answer["answer"], answer["probability"] = ranked[0]
            answer["runner_up"], answer["runner_up_probability"] = ranked[1]
        if thresholds:
            is_sure = (threshold := thresholds[name]) is not None and answer["probability"] >= threshold
            answer["decision"] = "automatic" if is_sure else "review"
        flat[name] = answer
    return flat


def _as_text(cell: Any) -> Any:
    """A workbook would round a long numeric id."""
    return str(cell) if isinstance(cell, int) else cell


def _fields(table: Table) -> dict[str, dict[str, None]]:
    """The output fields of each question in the input, in the order of first use."""
    asked = (record.questions for record in table.good_records())
    fields: dict[str, dict[str, None]] = {}
    for questions in [table.questions] if table.questions else asked:
        for name, question in questions.items():
            fields.setdefault(name, {}).update(dict.fromkeys(FIELDS[question.type]))
        if len(fields) > MOST_SHEET_QUESTIONS:
            raise KevError(f"Over {MOST_SHEET_QUESTIONS:,} different questions are too many for a sheet. Write .jsonl.")
    return fields
