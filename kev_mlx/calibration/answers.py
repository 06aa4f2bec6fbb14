"""A model's answers to labelled records, with the hidden rows that a local calibration is fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kev_mlx.clients.client import Client, Reply
from kev_mlx.clients.local import LocalModel
from kev_mlx.evaluation.answering import answer_records
from kev_mlx.evaluation.scored import ScoredQuestion, own_id
from kev_mlx.kev import Kev
from kev_mlx.models.local_calibration import Floats
from kev_mlx.protocol.request import Request
from kev_mlx.records.record import Record
from kev_mlx.result import Doubles, PreparedRequest, Result


class Answers(NamedTuple):
    served: list[ScoredQuestion]
    uncalibrated: list[ScoredQuestion]  # the same without the model's own local calibration, if it has one
    option_rows: list[Floats]  # [orders, H] for each question; a server gives none


def collect_answers(client: Client, name: str, records: Sequence[Record], activity: str = "Answering") -> Answers:
    if not isinstance(client, LocalModel):
        served = answer_records(client, name, records, activity)
        return Answers(served, served, [])
    served = answer_records(recorder := _Recorder(client.kev), name, records, activity)
    pairs = zip(served, recorder.logits, strict=True)
    return Answers(served, [replace(q, logits=z.tolist()).at(q.temperature) for q, z in pairs], recorder.option_rows)


def join_answers(parts: Sequence[Answers]) -> Answers:
    """Those of several files. Rows that only share a position in their files are not of one group."""
    joined = Answers([], [], [])
    for number, part in enumerate(parts):
        joined.served.extend(part.served)
        joined.option_rows.extend(part.option_rows)
        for one in part.uncalibrated:
            joined.uncalibrated.append(one if own_id(one.group) else replace(one, group=f"{one.group}/{number}"))
    return joined


class _Recorder(LocalModel):
    def __init__(self, kev: Kev) -> None:
        super().__init__(kev)
        self.logits: list[Doubles] = []
        self.option_rows: list[Floats] = []

    def prepare(self, request: Request) -> PreparedRequest:
        prepared = super().prepare(request)
        return replace(prepared, prompt=replace(prepared.prompt, wants_hidden=True))

    def reply(self, result: Result) -> Reply:
        self.logits += result.head_logits.values()
        self.option_rows += result.option_rows.values()
        return super().reply(result)
