"""What the commands need from a model or a server, and rows from its replies."""

from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeGuard

from kev_convert.console import progress
from kev_mlx.errors import KevError
from kev_mlx.evaluation.scored import ScoredQuestion, score_logits, score_probabilities
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.protocol.request import Request
from kev_mlx.records.data import Record
from kev_mlx.records.files import at_line, refuse_lines
from kev_mlx.result import Doubles


class Reply(NamedTuple):
    response: dict[str, Any]  # as on the wire
    logits: Callable[[], dict[str, Doubles]] | None = None  # [orders, options] at temperature 1; a server gives none


class Answerer(Protocol):
    name: str
    temperature: float
    checkpoint: dict[str, Any]  # tells it from other checkpoints, wherever it is stored
    settings: dict[str, Any]  # all else that moves its answers

    def check(self, request: Request) -> None:
        """Raise `KevError` if the request can be seen to fail without running it."""

    def answer(self, requests: Iterable[Request | KevError]) -> Generator[Reply | KevError]:
        """For each item, in order, its reply or why it has none; an error given is passed on in its place.

        Reads a bounded way ahead. Raises `KevError` for a fault that is no one request's.
        """


def answer_records(
    answerer: Answerer, path: Path, records: Sequence[Record], activity: str = "Answering"
) -> list[ScoredQuestion]:
    """A row for every question. A record that cannot be answered is an error, before any runs if it can be seen."""
    refused = []
    for record in records:
        try:
            answerer.check(record.request)
        except KevError as error:
            refused.append((record.line, error))
    if refused:
        refuse_lines(path, refused)
    rows = []
    replies = answerer.answer(record.request for record in records)
    with closing(replies), progress(f"{activity} {len(records):,} records", len(records)) as advance:
        for record, reply in zip(records, replies, strict=True):
            if isinstance(reply, KevError):
                raise KevError(at_line(path, record.line, reply))
            rows += rows_from_reply(record, reply, answerer.temperature)
            advance(1)
    return rows


def rows_from_reply(record: Record, reply: Reply, temperature: float = 1.0) -> list[ScoredQuestion]:
    if reply.logits is None:
        rows = score_probabilities(record, probabilities_in(reply.response, record.questions), temperature)
    else:
        rows = score_logits(record, reply.logits(), temperature)
    given = (reply.response["answers"][row.question].get("confidence") for row in rows)
    return [replace(row, api_confidence=c) if _is_probability(c) else row for row, c in zip(rows, given, strict=True)]


def probabilities_in(response: Any, questions: Mapping[str, RenderedQuestion]) -> dict[str, list[float]]:
    """From any server's response, in the request's option order. Raises `KevError` if it answers something else."""
    answers, found = response.get("answers") if isinstance(response, dict) else None, {}
    for name, question in questions.items():
        if not isinstance(answers, dict) or not isinstance(answer := answers.get(name), dict):
            raise KevError(f"The response has no answer to {name!r}")
        given = answer.get("probabilities")
        if question.type == "noul" and _is_probability(yes := answer.get("noul")):
            found[name] = [round(1 - yes, 12), yes]  # so that 1 - 0.07 ties with a 0.93
        elif isinstance(given, dict) and given.keys() == {*question.keys} and all(map(_is_probability, given.values())):
            # With many options, every one can round to 0.
            found[name] = [given[key] for key in question.keys] if any(given.values()) else [1.0] * len(given)
        else:
            raise KevError(f"The answer to {name!r} does not give a probability for each of its options")
    return found


def _is_probability(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 <= value <= 1
