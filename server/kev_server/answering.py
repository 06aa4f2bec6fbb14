"""One request's way: body, tokens, the engine's queue, response. All scheduling is the engine's."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import TypeVar

from pydantic import BaseModel
from starlette import requests, responses

from kev_mlx.errors import ModelError
from kev_mlx.protocol.request import PermuteRequest, Request
from kev_mlx.protocol.response import PermuteResponse, Response
from kev_mlx.result import PreparedRequest, Result
from kev_server.body import Body, Intake
from kev_server.models import ServedModel
from kev_server.observing import Trace
from kev_server.service import Service

Value = TypeVar("Value")
INLINE_TOKENS = 512  # questions this short get their response built sooner than another thread could wake


@dataclass(frozen=True)
class Endpoint:
    path: str
    summary: str
    request: type[Request | PermuteRequest]
    response: type[BaseModel]
    respond: Callable[[Result], BaseModel]


ENDPOINTS = (
    Endpoint("/v1/systemone", "Answer questions about a state", Request, Response, Result.response),
    Endpoint(
        "/v1/systemone/separate",
        "Answer each question as a request of its own",
        Request,
        Response,
        partial(Result.response, separate=True),
    ),
    Endpoint(
        "/v1/systemone/permute",
        "Answer one choice question in several option orders",
        PermuteRequest,
        PermuteResponse,
        Result.permute_response,
    ),
)


class Answerer:
    def __init__(self, service: Service, queue_tokens: int) -> None:
        self._service, self._queue_tokens = service, queue_tokens
        self._intake = Intake()
        # Large bodies are parsed and tokenized one at a time, which bounds memory, and small ones never wait for them.
        self._small = ThreadPoolExecutor(2, "small-bodies")
        self._large = ThreadPoolExecutor(1, "large-bodies")

    async def answer(self, endpoint: Endpoint, request: requests.Request) -> responses.Response:
        self._service.require_ready()
        trace: Trace = request.state.trace
        loop = asyncio.get_running_loop()
        async with self._intake.hold(request) as body:
            began, small = time.perf_counter(), body.small
            threads = self._small if small else self._large
            planning = loop.run_in_executor(threads, self._plan, endpoint, body)
            model, prepared = await _unless_caller_leaves(request, planning)
        del body
        trace.model, trace.stages["tokenize"] = model.name, time.perf_counter() - began

        try:
            [future] = model.kev.submit([prepared], self._queue_tokens)
            result = await _unless_caller_leaves(request, asyncio.wrap_future(future))
        except ModelError:
            self._service.require_ready()  # a dead worker is a 503, and its reason is for the log alone
            raise
        trace.tokens, trace.cached_tokens = prepared.prompt.tokens, result.outcome.cached_tokens
        trace.stages |= {"queue": result.outcome.queue_seconds, "model": result.outcome.model_seconds}

        def write() -> str:
            return endpoint.respond(result).model_dump_json()

        began = time.perf_counter()
        inline = small and prepared.prompt.tokens - len(prepared.prompt.state) <= INLINE_TOKENS
        content = write() if inline else await loop.run_in_executor(threads, write)
        trace.stages["respond"] = time.perf_counter() - began
        return responses.Response(content, media_type="application/json")

    def _plan(self, endpoint: Endpoint, body: Body) -> tuple[ServedModel, PreparedRequest]:
        request = endpoint.request.parse(body.json())
        if isinstance(request, PermuteRequest):
            model = self._service.select(request.request.model)
            return model, model.kev.prepare_permute(request)
        model = self._service.select(request.model)
        return model, model.kev.prepare(request)


async def _unless_caller_leaves(request: requests.Request, work: asyncio.Future[Value]) -> Value:
    """Await `work`, or cancel it when the connection closes. Once the body is read, that is the only message left."""

    async def cancel_on_leaving() -> None:
        await request.receive()
        work.cancel()

    watcher = asyncio.create_task(cancel_on_leaving())
    try:
        return await work
    except asyncio.CancelledError:
        if watcher.done():
            raise requests.ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
