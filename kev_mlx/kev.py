"""A loaded model."""

import asyncio
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from kev_convert import Manifest
from kev_convert.digests import json_sha256
from kev_mlx.engine import Engine
from kev_mlx.engine.futures import then, wait_for_all
from kev_mlx.errors import KevError, ModelError, Problem, RequestError
from kev_mlx.models.local_calibration import LocalCalibration
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.protocol.orders import balanced_orders, shuffled_orders
from kev_mlx.protocol.render import RenderedQuestion, render_questions
from kev_mlx.protocol.request import MAX_ORDERS, Choice, PermuteRequest, Request
from kev_mlx.protocol.response import PermuteResponse, Response, Stage
from kev_mlx.result import PreparedRequest, Result
from kev_mlx.settings import Settings

if TYPE_CHECKING:
    from kev_server.transport import InProcessTransport

T = TypeVar("T")
RequestLike = Request | Mapping[str, Any]
# A stream queues a group of requests at once, so that they fill many passes, and the next group before that one ends.
GROUP_REQUESTS = 512
GROUP_TOKENS = 32_768


@dataclass(eq=False)
class Kev:
    """Answers System One requests. Safe to call from any thread; calls that overlap share passes."""

    manifest: Manifest
    settings: Settings
    encoder: Encoder
    engine: Engine
    weights_fingerprint: str = ""
    calibration: LocalCalibration | None = None
    parent_fingerprint: str = ""  # identifies it as a fit's parent; the same at any precision

    @property
    def stages(self) -> tuple[Stage, ...]:
        """The stages that may answer a question. Empty unless this is a fitted model."""
        return ()

    @property
    def engines(self) -> list[Engine]:
        return [self.engine]

    @property
    def temperature(self) -> float:
        return self.settings.temperature or self.manifest.temperature

    @property
    def dtype(self) -> str:
        return self.settings.dtype or self.manifest.dtype

    @cached_property
    def fingerprint(self) -> str:
        """Identifies the weights and every setting that moves an answer, wherever the model is stored."""
        reading = self.settings.model_dump(include={"orders", "date_facts", "truncate_states"})
        return json_sha256([self.weights_fingerprint, self.dtype, self.temperature, reading])

    def decide(self, state: Any, questions: Mapping[str, Any], *, orders: int | None = None) -> Response:
        """Answer questions, given as dicts or as objects, about a text, a JSON value or a Python object."""
        return self.run([self.prepare({"state": state, "questions": questions}, orders=orders)])[0].response()

    async def decide_async(self, state: Any, questions: Mapping[str, Any], *, orders: int | None = None) -> Response:
        """`decide` without blocking the event loop. Cancelling it drops the work that is left."""
        prepared = await asyncio.to_thread(self.prepare, {"state": state, "questions": questions}, orders=orders)
        result = await asyncio.wrap_future(self.submit([prepared])[0])
        return await asyncio.to_thread(result.response)

    def decide_many(self, requests: Iterable[RequestLike], *, orders: int | None = None) -> list[Response]:
        """Answer requests, each with a `state` and `questions`, in order. All are checked before any runs."""
        prepared = []
        for index, request in enumerate(requests):
            try:
                prepared.append(self.prepare(request, orders=orders))
            except RequestError as error:
                raise _at_index(error, index) from None
        return [result.response() for result in self.run(prepared)]

    def stream(self, requests: Iterable[RequestLike], *, orders: int | None = None) -> Generator[Response]:
        """`decide_many` in constant memory. A bad request raises in its turn, after the answers before it."""
        with closing(self.results(requests, orders=orders)) as results:
            for index, result in enumerate(results):
                if isinstance(result, KevError):
                    raise _at_index(result, index)
                yield result.response()

    def permute(self, request: PermuteRequest | Mapping[str, Any]) -> PermuteResponse:
        """Answer one choice question in several option orders, as `/v1/systemone/permute` does."""
        return self.run([self.prepare_permute(request)])[0].permute_response()

    def transport(self) -> "InProcessTransport":
        """A transport that runs the SDKs in this process: `TypeSafeClient(api_key="…", transport=kev.transport())`."""
        from kev_server.transport import InProcessTransport

        return InProcessTransport(self)

    def close(self) -> None:
        """Free the weights and the caches. Requests that are still waiting fail."""
        for engine in self.engines:
            engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def prepare(self, request: RequestLike, *, orders: int | None = None) -> PreparedRequest:
        """Validate and tokenize a request. Raises `RequestError`."""
        count = self.settings.orders if orders is None else orders
        if count not in range(1, MAX_ORDERS + 1):
            raise RequestError(Problem(("orders",), f"Must be a whole number from 1 to {MAX_ORDERS}"))
        request = Request.parse(request)
        questions = render_questions(request.questions)
        chosen = {
            name: balanced_orders(len(question.keys), count if question.type == "choice" else 1)
            for name, question in questions.items()
        }
        return self._prepared(request, questions, chosen)

    def prepare_permute(self, request: PermuteRequest | Mapping[str, Any]) -> PreparedRequest:
        permute = PermuteRequest.parse(request)
        name, question = permute.question, permute.request.questions.get(permute.question)
        if not isinstance(question, Choice):
            raise RequestError(Problem(("question",), "Must be the id of a choice question in the request"))
        orders = shuffled_orders(len(question.criteria), permute.n_perm, permute.seed, distinct=permute.distinct)
        return self._prepared(permute.request, render_questions({name: question}), {name: orders})

    def submit(self, requests: Sequence[PreparedRequest], queue_limit: int | None = None) -> list[Future[Result]]:
        """Queue requests together, so that they can share a pass. Every way of asking goes through here."""
        outcomes = self.engine.submit([prepared.prompt for prepared in requests], queue_limit)
        return [
            then(outcome, partial(Result, prepared, temperature=self.temperature, calibration=self.calibration))
            for prepared, outcome in zip(requests, outcomes, strict=True)
        ]

    def run(self, requests: Sequence[PreparedRequest]) -> list[Result]:
        return wait_for_all(self.submit(requests))

    def results(
        self, requests: Iterable[RequestLike | PreparedRequest | KevError], *, orders: int | None = None
    ) -> Generator[Result | KevError]:
        """For each request in order, its result or its error. An error among the requests is passed through.

        Reads at most two groups ahead. Raises if the model fails or is closed. If reading the requests raises, those
        that were read are answered first.
        """
        waiting: deque[Future[Result] | KevError] = deque()
        read_errors: list[Exception] = []
        try:
            for group in self._groups(_until_error(requests, read_errors), orders):
                futures = iter(self.submit([item for item in group if isinstance(item, PreparedRequest)]))
                waiting += [item if isinstance(item, KevError) else next(futures) for item in group]
                while len(waiting) > len(group):
                    yield self._next_result(waiting)
            while waiting:
                yield self._next_result(waiting)
            if read_errors:
                raise read_errors[0]
        finally:
            for item in waiting:
                if isinstance(item, Future):
                    item.cancel()

    def _groups(
        self, requests: Iterable[RequestLike | PreparedRequest | KevError], orders: int | None
    ) -> Iterator[list[PreparedRequest | KevError]]:
        """The prepared requests, in groups that start small and double, so that the first answer comes soon."""
        group: list[PreparedRequest | KevError] = []
        size, tokens = 1, 0
        for request in requests:
            try:
                item = (
                    request if isinstance(request, PreparedRequest | KevError) else self.prepare(request, orders=orders)
                )
            except RequestError as error:
                item = error
            group.append(item)
            tokens += item.prompt.tokens if isinstance(item, PreparedRequest) else 0
            if len(group) == size or tokens >= GROUP_TOKENS:
                yield group
                group, size, tokens = [], min(2 * size, GROUP_REQUESTS), 0
        if group:
            yield group

    def _next_result(self, waiting: deque[Future[Result] | KevError]) -> Result | KevError:
        """The future leaves `waiting` only once it is done, so that Ctrl-C finds it there and cancels it."""
        first = waiting[0]
        error = first if isinstance(first, KevError) else first.exception()
        waiting.popleft()
        if isinstance(first, KevError):
            return first
        if isinstance(error, ModelError) and not any(engine.failure or engine.closed for engine in self.engines):
            return error
        return first.result()

    def _prepared(
        self, request: Request, questions: dict[str, RenderedQuestion], orders: dict[str, list[list[int]]]
    ) -> PreparedRequest:
        prompt = self.encoder.encode(request.state, questions, orders)
        if self.calibration:
            prompt = replace(prompt, wants_hidden=True)
        self.engine.prefetch(prompt)
        return PreparedRequest(request, questions, orders, prompt, self.encoder)


def _until_error(items: Iterable[T], errors: list[Exception]) -> Iterator[T]:
    """The items. If reading one raises, add that to `errors` and stop."""
    try:
        for item in items:  # noqa: UP028  (`yield from` would close the caller's generator along with this one)
            yield item
    except Exception as error:
        errors.append(error)


def _at_index(error: KevError, index: int) -> KevError:
    error.add_note(f"In the request at index {index}.")
    return error
