"""Scored questions from a client's replies, or from responses that were logged."""

from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

from kev_convert.console import progress
from kev_mlx.clients.client import Client, Reply, is_probability, probabilities_in
from kev_mlx.errors import KevError
from kev_mlx.evaluation.scored import ScoredQuestion, score_logits, score_probabilities
from kev_mlx.records.files import at_line, excerpt, refuse_lines
from kev_mlx.records.record import Record


def answer_records(
    client: Client, name: str, records: Sequence[Record], activity: str = "Answering"
) -> list[ScoredQuestion]:
    """Score every question. A record that cannot be answered is an error, before any runs if it can be seen."""
    prepared, refused = [], []
    for record in records:
        try:
            prepared.append(client.prepare(record.request))
        except KevError as error:
            refused.append((record.line, error))
    if refused:
        refuse_lines(name, refused)
    scored = []
    replies = client.answer(prepared)
    with closing(replies), progress(f"{activity} {len(records):,} requests", len(records)) as advance:
        for record, reply in zip(records, replies, strict=True):
            if isinstance(reply, KevError):
                raise KevError(at_line(name, record.line, reply))
            scored += score_reply(record, reply, client.temperature)
            advance(1)
    return scored


def identify(client: Client, records: Sequence[Record]) -> dict[str, Any]:
    """The model that answers these records. A request can name another of a server's models than its default."""
    names = {client.fingerprint_for(record.request): record.request.model for record in records}
    if names.keys() == {client.fingerprint}:
        return client.identity()
    name = f"{excerpt(' and '.join(sorted(names.values())), 200)} at {client.checkpoint['url']}"
    return {"model": name, "fingerprint": "+".join(sorted(names)), "demo": False}


def score_reply(record: Record, reply: Reply, temperature: float = 1.0) -> list[ScoredQuestion]:
    if reply.logits is None:
        scored = score_probabilities(record, probabilities_in(reply.response, record.questions), temperature)
    else:
        scored = score_logits(record, reply.logits, temperature)
    given = (reply.response["answers"][one.question].get("confidence") for one in scored)
    return [replace(one, api_confidence=c) if is_probability(c) else one for one, c in zip(scored, given, strict=True)]


def score_responses(name: str, records: Sequence[Record], responses: Sequence[Any]) -> list[ScoredQuestion]:
    scored, errors = [], []
    for record, response in zip(records, responses, strict=True):
        try:
            scored += score_reply(record, Reply(response))
        except KevError as error:
            errors.append((record.line, error))
    if errors:
        refuse_lines(name, errors)
    return scored
