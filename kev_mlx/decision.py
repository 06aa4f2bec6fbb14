"""A request made ready for the engine, and the responses that its outcome makes."""

import json
from dataclasses import dataclass
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from kev_mlx.engine import Outcome
from kev_mlx.protocol.encoder import Encoder, Prompt
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.protocol.response import (
    PermuteResponse,
    PermuteRun,
    Response,
    StateUsage,
    Usage,
    answer,
    choice_answer,
)

Doubles = NDArray[np.float64]


@dataclass(frozen=True)
class Decision:
    model: str  # as the request named it
    questions: dict[str, RenderedQuestion]
    orders: dict[str, list[list[int]]]  # each question's option orders; the prompt has a branch for each
    prompt: Prompt
    encoder: Encoder
    temperature: float

    def logits(self, outcome: Outcome) -> dict[str, Doubles]:
        """[orders, options] for each question, at temperature 1, with the options back in the request's order."""
        branches, logits = iter(outcome.logits), {}
        for name, orders in self.orders.items():
            logits[name] = np.empty((len(orders), len(orders[0])))
            for row, order, branch in zip(logits[name], orders, islice(branches, len(orders)), strict=True):
                row[order] = branch
        return logits

    def probabilities(self, outcome: Outcome) -> dict[str, list[float]]:
        """Unrounded, and averaged over each question's orders."""
        return {name: softmax(z / self.temperature).mean(0).tolist() for name, z in self.logits(outcome).items()}

    def response(self, outcome: Outcome, *, separate: bool = False) -> Response:
        """Questions never see each other, so asking them separately changes only the count of input tokens."""
        answers = {name: answer(self.questions[name], p) for name, p in self.probabilities(outcome).items()}
        written = json.dumps({name: answer.model_dump() for name, answer in answers.items()})
        state = self._state_usage()
        usage = Usage(
            input_tokens=self.prompt.tokens + separate * (len(answers) - 1) * len(self.prompt.state),
            output_tokens=len(self.encoder.tokenize(written)),
            **dict(state or {}),
        )
        return Response(
            model=self.model, answers=answers, usage=usage, latency_ms=_latency(outcome), truncated=_truncated(state)
        )

    def permute_response(self, outcome: Outcome) -> PermuteResponse:
        [(name, logits)] = self.logits(outcome).items()
        keys, runs = self.questions[name].keys, []
        for order, probabilities in zip(self.orders[name], softmax(logits / self.temperature), strict=True):
            names = [keys[index] for index in order]
            run = choice_answer(names, probabilities[order].tolist())
            runs.append(
                PermuteRun(
                    order=names, probabilities=run.probabilities, choice=run.choice, latency_ms=_latency(outcome)
                )
            )
        state = self._state_usage()
        return PermuteResponse(
            runs=runs,
            argmax_stable=len({run.choice for run in runs}) == 1,
            spread={key: float(np.ptp([run.probabilities[key] for run in runs])) for key in keys},
            truncated=_truncated(state),
            usage=state,
        )

    def _state_usage(self) -> StateUsage | None:
        if not self.encoder.truncate_states:
            return None
        return StateUsage(state_tokens=self.prompt.state_tokens_sent, state_tokens_used=len(self.prompt.state))


def softmax(logits: Doubles) -> Doubles:
    weights: Doubles = np.exp(logits - logits.max(-1, keepdims=True))
    weights /= weights.sum(-1, keepdims=True)
    return weights


def _latency(outcome: Outcome) -> float:
    return round(outcome.model_seconds * 1000, 1)


def _truncated(state: StateUsage | None) -> bool | None:
    return None if state is None else state.state_tokens > state.state_tokens_used
