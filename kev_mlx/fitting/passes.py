"""Runs a model over the rows, once, and keeps what a fit reads."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from kev_mlx.arrays import Doubles
from kev_mlx.clients.client import probabilities_in
from kev_mlx.engine import on_mlx_thread
from kev_mlx.fitted.readouts import pooled_depths
from kev_mlx.fitting.chains import ModelOutputs
from kev_mlx.fitting.rows import RepeatedQuestion
from kev_mlx.fitting.shortcuts import LOG_FLOOR
from kev_mlx.kev import Kev
from kev_mlx.protocol.encoder import Pooling
from kev_mlx.records.loops import map_records, with_results
from kev_mlx.records.record import Record

TIMED_ROWS = 64  # at most; and a tenth of all, so that timing adds little to a fit
FEWEST_TIMED_ROWS = 4


class DistinctState(NamedTuple):
    record: Record  # the first that has it
    questions: list[int]  # the numbers of those that are asked about it


class ModelPass:
    """A model, and the states ready for it. Raises `KevError` for any that it could not read, before one runs."""

    def __init__(
        self, kev: Kev, data: str, states: Sequence[DistinctState], questions: Sequence[RepeatedQuestion]
    ) -> None:
        kev.engine.require_open()
        geometry = kev.engine.runner.backbone.geometry
        self.kev, self.layers = kev, len(geometry.layer_types)
        self.depths = pooled_depths(self.layers)
        self.work = self.layers * geometry.hidden_size * geometry.mlp_size  # for comparing two models' costs
        self._data, self._states, self._questions, self._hidden = data, states, questions, geometry.hidden_size
        self._records = [_asking(state, questions) for state in states]
        self.requests = map_records(data, self._records, lambda record: kev.prepare(record.request, orders=1))

    def outputs(self, *, logged: bool = False) -> list[ModelOutputs]:
        """Each question's outputs, in the order of the states. If `logged`, the logits come from logged responses."""
        logits = [self._logged_logits(question) if logged else [] for question in self._questions]
        decide_rows: list[list[np.ndarray]] = [[] for _ in self._questions]
        state_means = np.empty((len(self.requests), len(self.depths), self._hidden), np.float32)
        pooling = Pooling(self.depths, state_only=logged)
        results = self.kev.results(request.with_hidden_rows(pooling) for request in self.requests)
        title = f"Reading {len(self.requests):,} rows with {self.kev.manifest.source}"
        for row, (_, result) in enumerate(with_results(self._data, self._records, results, title)):
            state_means[row] = result.outcome.state_means
            for number, (_, decide) in zip(self._states[row].questions, result.outcome.hidden, strict=not logged):
                decide_rows[number].append(decide.copy())
                logits[number].append(result.logits[str(number)][0] / self.kev.temperature)
        if logged:  # no question ran
            decide_rows = [[np.zeros(self._hidden, np.float32)] * len(own) for own in logits]
        return [ModelOutputs(state_means, *map(np.array, pair)) for pair in zip(decide_rows, logits, strict=True)]

    def seconds_a_row(self, depth: int | None = None) -> float:
        """Time a sample with empty caches: the state alone through `depth` layers, or else whole requests."""
        count = min(TIMED_ROWS, max(FEWEST_TIMED_ROWS, len(self.requests) // 10))
        pooling = Pooling(self.depths[: self.depths.index(depth) + 1], True) if depth else Pooling(self.depths)
        spaced = self.requests[:: len(self.requests) // count][:count]
        sample = [request.with_hidden_rows(pooling) for request in spaced]
        on_mlx_thread(self.kev.engine.forget)
        began = time.perf_counter()
        self.kev.run(sample)
        return (time.perf_counter() - began) / len(sample)

    def _logged_logits(self, question: RepeatedQuestion) -> list[Doubles]:
        def logits(record: Record) -> Doubles:
            name = question.by_state[record.state_text].name
            probabilities = probabilities_in(record.response, {name: question.rendered})[name]
            return np.asarray(np.log(np.maximum(probabilities, np.exp(LOG_FLOOR))))

        return map_records(self._data, (each.record for each in question.by_state.values()), logits)


def distinct_states(questions: Sequence[RepeatedQuestion]) -> dict[str, DistinctState]:
    """The distinct states, by their text. Also sorts each question's own states into this order."""
    states: dict[str, DistinctState] = {}
    for number, question in enumerate(questions):
        for text, occurrence in question.by_state.items():
            states.setdefault(text, DistinctState(occurrence.record, [])).questions.append(number)
    for question in questions:
        question.by_state = {text: question.by_state[text] for text in states if text in question.by_state}
    return states


def _asking(state: DistinctState, questions: Sequence[RepeatedQuestion]) -> Record:
    """The state's record with the questions to fit, each under its number."""
    asked = {str(number): questions[number].question for number in state.questions}
    return replace(state.record, request=state.record.request.model_copy(update={"questions": asked}))
