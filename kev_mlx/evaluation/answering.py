"""Scored questions from a client's replies, or from responses that were logged."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kev_mlx.clients.client import Client, Reply, is_probability, probabilities_in
from kev_mlx.evaluation.scored import ScoredQuestion, score_logits, score_probabilities
from kev_mlx.records.loops import map_records, with_results
from kev_mlx.records.record import Record
from kev_mlx.text import excerpt


def answer_records(
    client: Client, name: str, records: Sequence[Record], activity: str = "Answering"
) -> list[ScoredQuestion]:
    """Answer and score every question. All records are checked before any runs, and any failure is an error."""
    prepared = map_records(name, records, lambda record: client.prepare(record.request))
    replies = with_results(name, records, client.answer(prepared), f"{activity} {len(records):,} requests")
    return [one for record, reply in replies for one in score_reply(record, reply, client.temperature)]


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
