"""Requests to compare on. They may have labels, or the responses that a server once gave, or neither."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from kev_mlx.clients.answering import Reply, rows_from_reply
from kev_mlx.errors import KevError
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.records.data import Record, parse_record
from kev_mlx.records.files import at_line, read_objects, refuse_lines


class Log(NamedTuple):
    records: list[Record]
    responses: list[Any]  # None where a line has none


def read_log(path: Path) -> Log:
    """A line is a request, perhaps with `response` or `answers` added, or `{"request": ..., "response": ...}`."""
    lines = read_objects(path, _parse)
    records = [record for record, _ in lines]
    unlabelled = [record for record in records if not record.labels]
    if 0 < len(unlabelled) < len(records):
        refuse_lines(
            path, [(record.line, KevError("No labels, though other lines have them")) for record in unlabelled]
        )
    return Log(records, [response for _, response in lines])


def read_responses(path: Path, records: Sequence[Record]) -> list[ScoredQuestion]:
    """The rows of a file with a response on each line, such as `batch` writes."""
    lines = read_objects(path, lambda data, index, line: (line, data))
    if len(lines) != len(records):
        raise KevError(f"{path} has {len(lines):,} responses for {len(records):,} requests.")
    for record, (line, data) in zip(records, lines, strict=True):
        if data.get("line", record.line) != record.line:
            raise KevError(at_line(path, line, f"The response is not to the request on line {record.line}"))
    return logged_rows(path, records, [_response_in(data) for _, data in lines])


def logged_rows(path: Path, records: Sequence[Record], responses: Sequence[Any]) -> list[ScoredQuestion]:
    rows, errors = [], []
    for record, response in zip(records, responses, strict=True):
        try:
            rows += rows_from_reply(record, Reply(response))
        except KevError as error:
            errors.append((record.line, error))
    if errors:
        refuse_lines(path, errors)
    return rows


def _parse(data: dict[str, Any], index: int, line: int) -> tuple[Record, Any]:
    request = data | data["request"] if isinstance(data.get("request"), dict) else data
    questions = request.get("questions")
    labelled = isinstance(questions, dict) and any(isinstance(q, dict) and "label" in q for q in questions.values())
    return parse_record(request, index, line, labelled=labelled), _response_in(data)


def _response_in(data: dict[str, Any]) -> Any:
    return data if "answers" in data else data.get("response")
