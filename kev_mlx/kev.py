"""A loaded model."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from kev_convert import Manifest
from kev_mlx.decision import Decision
from kev_mlx.engine import Engine, Outcome
from kev_mlx.errors import Problem, RequestError
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.protocol.orders import balanced_orders, shuffled_orders
from kev_mlx.protocol.render import RenderedQuestion, render_question
from kev_mlx.protocol.request import MAX_ORDERS, Choice, PermuteRequest, Request
from kev_mlx.protocol.response import PermuteResponse, Response
from kev_mlx.settings import Settings

RequestLike = Request | Mapping[str, Any]


@dataclass(eq=False)
class Kev:
    """Answers System One requests. Safe to call from any thread; calls that overlap share passes."""

    manifest: Manifest
    settings: Settings
    encoder: Encoder
    engine: Engine

    @property
    def temperature(self) -> float:
        return self.settings.temperature or self.manifest.temperature

    def decide(self, state: Any, questions: Mapping[str, Any], *, orders: int | None = None) -> Response:
        """Answer questions, given as plain dicts or as the TypeSafe SDK's objects, about a text or any JSON value."""
        return self.decide_many([{"state": state, "questions": questions}], orders=orders)[0]

    async def decide_async(self, state: Any, questions: Mapping[str, Any], *, orders: int | None = None) -> Response:
        """`decide` without blocking the event loop. Cancelling it drops the work that is left."""
        decision = await asyncio.to_thread(self.plan, {"state": state, "questions": questions}, orders=orders)
        outcome = await asyncio.wrap_future(self.engine.submit([decision.prompt])[0])
        return await asyncio.to_thread(decision.response, outcome)

    def decide_many(self, requests: Iterable[RequestLike], *, orders: int | None = None) -> list[Response]:
        """Answer requests, each with a `state` and `questions`, in order. All are checked before any runs."""
        decisions = []
        for index, request in enumerate(requests):
            try:
                decisions.append(self.plan(request, orders=orders))
            except RequestError as error:
                if index:
                    error.add_note(f"In the request at index {index}.")
                raise
        return list(map(Decision.response, decisions, self.run(decisions)))

    def permute(self, request: PermuteRequest | Mapping[str, Any]) -> PermuteResponse:
        """Answer one choice question in several option orders, as `/v1/systemone/permute` does."""
        decision = self.plan_permute(request)
        return decision.permute_response(self.run([decision])[0])

    def run(self, decisions: Sequence[Decision]) -> list[Outcome]:
        futures = self.engine.submit([decision.prompt for decision in decisions])
        try:
            return [future.result() for future in futures]
        finally:
            for future in futures:  # after Ctrl-C or an error, nobody wants the rest
                future.cancel()

    def plan(self, request: RequestLike, *, orders: int | None = None) -> Decision:
        """Validate and tokenize a request. Raises `RequestError`."""
        count = self.settings.orders if orders is None else orders
        if not 1 <= count <= MAX_ORDERS:
            raise RequestError(Problem(("orders",), f"Must be from 1 to {MAX_ORDERS}"))
        request = Request.parse(request)
        questions = {name: render_question(name, question) for name, question in request.questions.items()}
        chosen = {
            name: balanced_orders(len(question.keys), count if question.type == "choice" else 1)
            for name, question in questions.items()
        }
        return self._decision(request, questions, chosen)

    def plan_permute(self, request: PermuteRequest | Mapping[str, Any]) -> Decision:
        permute = PermuteRequest.parse(request)
        name, question = permute.question, permute.request.questions.get(permute.question)
        if not isinstance(question, Choice):
            raise RequestError(Problem(("question",), "Must be the id of a choice question in the request"))
        orders = shuffled_orders(len(question.criteria), permute.n_perm, permute.seed)
        return self._decision(permute.request, {name: render_question(name, question)}, {name: orders})

    def _decision(
        self, request: Request, questions: dict[str, RenderedQuestion], orders: dict[str, list[list[int]]]
    ) -> Decision:
        prompt = self.encoder.encode(request.state, questions, orders)
        return Decision(request.model, questions, orders, prompt, self.encoder, self.temperature)
