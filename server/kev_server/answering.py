"""One request's way: body, model, tokens, the engine's queue, response. All scheduling is the engine's."""

import asyncio
import time
from collections.abc import Coroutine
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from kev_mlx.errors import ModelChangedError, ModelError
from kev_mlx.kev import Kev
from kev_mlx.result import PreparedRequest
from kev_server.body import SMALL_BODY_BYTES, BodyReader, parse_json
from kev_server.formats.endpoint import Endpoint, Renderer
from kev_server.health import Health
from kev_server.models import ServedModel
from kev_server.observing import TRACE, Trace

# A body this small is tokenized, and questions this short get their response, sooner than another thread could wake.
INLINE_BYTES = 2048
INLINE_TOKENS = 512


class Tokenized(NamedTuple):
    kev: Kev
    prepared: PreparedRequest
    render: Renderer


class Answerer:
    def __init__(self, health: Health, queue_tokens: int | None) -> None:
        self._health, self._pool, self._queue_tokens = health, health.pool, queue_tokens
        self._bodies = BodyReader()
        # Large bodies are parsed and tokenized one at a time, which bounds memory, and small ones never wait for them.
        self._small = ThreadPoolExecutor(2, "small-bodies")
        self._large = ThreadPoolExecutor(1, "large-bodies")

    async def answer(self, endpoint: Endpoint, request: Request) -> Response:
        self._health.require_ok()
        async with self._bodies.read(request) as body:
            try:
                with suppress(ModelChangedError):  # its files were overwritten, so ask the model that replaces it
                    return await _cancel_on_disconnect(request, self._answer(endpoint, body, request.scope[TRACE]))
                return await _cancel_on_disconnect(request, self._answer(endpoint, body, request.scope[TRACE]))
            except ModelError:
                self._health.require_ok()  # a dead worker is a 503, and its reason is for the log alone
                raise

    async def _answer(self, endpoint: Endpoint, body: bytes, trace: Trace) -> Response:
        threads = self._small if len(body) <= SMALL_BODY_BYTES else self._large
        with trace.stage("tokenize"):
            select = partial(self._select, endpoint, body)
            model, tokenized = (
                select() if len(body) <= INLINE_BYTES else await asyncio.wrap_future(threads.submit(select))
            )
        trace.model, began = model.name, time.perf_counter()

        async with self._pool.use(model) as kev:
            if tokenized is None or tokenized.kev is not kev:  # it was unloaded, or has been replaced
                trace.stages["load"] = time.perf_counter() - began
                with trace.stage("tokenize"):
                    tokenized = await asyncio.wrap_future(threads.submit(_tokenize, endpoint, body, kev))
            _, prepared, render = tokenized
            [future] = kev.submit([prepared], self._queue_tokens)
            result = await asyncio.wrap_future(future)
            trace.stages |= {"queue": result.outcome.queue_seconds, "model": result.outcome.model_seconds}

            def write() -> bytes:
                return to_json(render(result, model.name))

            inline = threads is self._small and prepared.prompt.tokens - len(prepared.prompt.state) <= INLINE_TOKENS
            with trace.stage("respond"):
                content = write() if inline else await asyncio.wrap_future(threads.submit(write))
            trace.fingerprint, trace.tokens = kev.fingerprint, prepared.prompt.tokens
            trace.cached_tokens, trace.answered_by = result.outcome.cached_tokens, result.stages.values()
        return Response(content, media_type="application/json")

    def _select(self, endpoint: Endpoint, body: bytes) -> tuple[ServedModel, Tokenized | None]:
        """Find the model, and tokenize if it is loaded. If not, drop the parsed body, which can be 30 times larger."""
        call = endpoint.parse(parse_json(body))
        model = self._pool.select(call.model)
        if loaded := model.loaded:
            with suppress(ModelChangedError):  # raised again under the pool's watch, which replaces the model
                return model, Tokenized(loaded.kev, call.prepare(loaded.kev), call.render)
        return model, None


def _tokenize(endpoint: Endpoint, body: bytes, kev: Kev) -> Tokenized:
    call = endpoint.parse(parse_json(body))
    return Tokenized(kev, call.prepare(kev), call.render)


async def _cancel_on_disconnect(request: Request, work: Coroutine[Any, Any, Response]) -> Response:
    """Await `work`, or cancel it when the connection closes. Call it once the body has been read."""
    task, left = asyncio.create_task(work), False

    async def cancel_on_leaving() -> None:
        nonlocal left
        # An outer app's middleware may answer every `receive` with the body again.
        if left := (await request.receive())["type"] == "http.disconnect":
            task.cancel()

    watcher = asyncio.create_task(cancel_on_leaving())
    try:
        return await task
    except asyncio.CancelledError:
        if left:
            raise ClientDisconnect from None
        raise
    finally:
        watcher.cancel()
