"""A request made ready for the engine, and the responses that the engine's outcome makes."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice
from typing import Self

import numpy as np

from kev_kernels.tree import Floats
from kev_mlx.arrays import Doubles, softmax
from kev_mlx.engine.job import Outcome
from kev_mlx.models.local_calibration import LocalCalibration
from kev_mlx.protocol.encoder import NO_POOLING, Encoder, Pooling, Prompt
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.protocol.request import Request, Score
from kev_mlx.protocol.response import (
    Answer,
    PermuteResponse,
    PermuteRun,
    Response,
    Stage,
    StateUsage,
    Usage,
    answer,
    choice_answer,
)


@dataclass(frozen=True)
class PreparedRequest:
    request: Request
    questions: dict[str, RenderedQuestion]
    orders: dict[str, list[list[int]]]  # each question's option orders; the prompt has a branch for each
    prompt: Prompt
    encoder: Encoder

    def with_hidden_rows(self, pooling: Pooling = NO_POOLING) -> Self:
        """The same request, asking for each question's hidden rows and for the state's means."""
        return replace(self, prompt=replace(self.prompt, wants_hidden=True, pooling=pooling))


@dataclass(frozen=True)
class Result:
    """Computes nothing until it is asked, so that the MLX thread can hand it over at once."""

    prepared: PreparedRequest
    outcome: Outcome
    temperature: float
    calibration: LocalCalibration | None = None
    stages: Mapping[str, Stage] = field(default_factory=dict)  # from a fitted model: what answered each question

    @cached_property
    def logits(self) -> dict[str, Doubles]:
        """[orders, options] for each question, at temperature 1, with the options back in the request's order."""
        if self.calibration is None:
            return self.head_logits
        return {name: z * self.calibration.factors(self.option_rows[name]) for name, z in self.head_logits.items()}

    @cached_property
    def option_rows(self) -> dict[str, Floats]:
        """[orders, H] for each question: the mean of its options' read-out rows. The prompt must want hidden rows."""
        rows = (hidden[0] for hidden in self.outcome.hidden)
        return {name: np.stack(list(islice(rows, len(orders)))) for name, orders in self.prepared.orders.items()}

    @cached_property
    def head_logits(self) -> dict[str, Doubles]:
        """`logits` before a local calibration scales them."""
        branches, logits = iter(self.outcome.logits), {}
        for name, orders in self.prepared.orders.items():
            logits[name] = np.empty((len(orders), len(orders[0])))
            for row, order, branch in zip(logits[name], orders, islice(branches, len(orders)), strict=True):
                row[order] = branch
        return logits

    @cached_property
    def probabilities(self) -> dict[str, list[float]]:
        """Each question's probabilities, unrounded and averaged over its orders."""
        return {name: (p.sum(0) / len(p)).tolist() for name, p in self._by_order().items()}

    @property
    def truncated(self) -> bool:
        return self.prepared.prompt.state_tokens_sent > len(self.prepared.prompt.state)

    def answers(self) -> dict[str, Answer]:
        answers = {}
        for name, probabilities in self.probabilities.items():
            question = self.prepared.request.questions[name]
            levels = question.criteria if isinstance(question, Score) else ()
            answers[name] = answer(self.prepared.questions[name], probabilities, levels)
            if self.stages:
                answers[name].x_stage = self.stages[name]
        return answers

    def response(self, *, separate: bool = False) -> Response:
        """Questions never see each other, so asking them separately changes only the count of input tokens."""
        answers, prompt, state = self.answers(), self.prepared.prompt, self._state_usage()
        usage = Usage(
            input_tokens=prompt.tokens + separate * (len(answers) - 1) * len(prompt.state),
            output_tokens=self.prepared.encoder.count_tokens(json.dumps(answers, default=_upstream_fields)),
            **dict(state or {}),
        )
        return Response(
            model=self.prepared.request.model,
            answers=answers,
            usage=usage,
            latency_ms=self._latency_ms,
            truncated=self.truncated if state else None,
        )

    def permute_response(self) -> PermuteResponse:
        [(name, by_order)] = self._by_order().items()
        keys, runs, state = self.prepared.questions[name].keys, [], self._state_usage()
        for order, probabilities in zip(self.prepared.orders[name], by_order, strict=True):
            names = [keys[index] for index in order]
            run = choice_answer(names, probabilities[order].tolist())
            runs.append(
                PermuteRun(order=names, probabilities=run.probabilities, choice=run.choice, latency_ms=self._latency_ms)
            )
        return PermuteResponse(
            runs=runs,
            argmax_stable=len({run.choice for run in runs}) == 1,
            spread={key: float(np.ptp([run.probabilities[key] for run in runs])) for key in keys},
            truncated=self.truncated if state else None,
            usage=state,
            x_stage=self.stages.get(name),
        )

    def _by_order(self) -> dict[str, Doubles]:
        """Each question's probabilities, [orders, options]."""
        return {name: softmax(logits / self.temperature) for name, logits in self.logits.items()}

    @property
    def _latency_ms(self) -> float:
        return round(self.outcome.model_seconds * 1000, 1)

    def _state_usage(self) -> StateUsage | None:
        if not self.prepared.encoder.truncate_states:
            return None
        prompt = self.prepared.prompt
        return StateUsage(state_tokens=prompt.state_tokens_sent, state_tokens_used=len(prompt.state))


def _upstream_fields(answer: Answer) -> dict[str, object]:
    return {name: value for name, value in vars(answer).items() if name != "x_stage"}
