"""A model's answers to labelled records, with the hidden rows that a local calibration is fitted to."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from kev_kernels.tree import Floats
from kev_mlx.clients.client import Client
from kev_mlx.clients.local import LocalModel
from kev_mlx.evaluation.answering import answer_records
from kev_mlx.evaluation.scored import ScoredQuestion, score_logits
from kev_mlx.records.loops import map_records, with_results
from kev_mlx.records.record import Record, own_id


class Answers(NamedTuple):
    served: list[ScoredQuestion]
    uncalibrated: list[ScoredQuestion]  # the same without the model's own local calibration, if it has one
    option_rows: list[Floats]  # [orders, H] for each question; a server gives none


def collect_answers(client: Client, name: str, records: Sequence[Record], activity: str = "Answering") -> Answers:
    if not isinstance(client, LocalModel):
        served = answer_records(client, name, records, activity)
        return Answers(served, served, [])
    prepared = map_records(name, records, lambda record: client.prepare(record.request).with_hidden_rows())
    answers, title = Answers([], [], []), f"{activity} {len(records):,} requests"
    for record, result in with_results(name, records, client.kev.results(prepared), title):
        answers.served.extend(score_logits(record, result.logits, client.temperature))
        answers.uncalibrated.extend(score_logits(record, result.head_logits, client.temperature))
        answers.option_rows.extend(result.option_rows.values())
    return answers


def join_answers(parts: Sequence[Answers]) -> Answers:
    """Join the answers to several files. Rows at the same position in different files are kept in separate groups."""
    joined = Answers([], [], [])
    for number, part in enumerate(parts):
        joined.served.extend(part.served)
        joined.option_rows.extend(part.option_rows)
        for one in part.uncalibrated:
            joined.uncalibrated.append(one if own_id(one.group) else replace(one, group=f"{one.group}/{number}"))
    return joined
