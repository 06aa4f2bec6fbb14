"""What every request leaves behind: headers, one log line and metrics. None of it holds the request's text."""

import re
import secrets
import time
import traceback
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kev_server.formats import error_response
from kev_server.log import log
from kev_server.metrics import Metrics

REQUEST_IDS = ("x-typesafe-request-id", "x-request-id")  # OpenAI's SDKs read the second
MODEL, FINGERPRINT, CACHED_TOKENS, TIMING = "x-kev-model", "x-kev-fingerprint", "x-kev-cached-tokens", "server-timing"
TRACE = "kev_server.trace"  # its key in the ASGI scope
POLLED = ("/healthz", "/v1/models")  # by a balancer and by the playground; only their failures are logged
PLAIN_ID = re.compile(r"[!-~]{1,128}")


@dataclass
class Trace:
    id: str
    began: float = field(default_factory=time.perf_counter)
    status: int = 0
    model: str | None = None
    fingerprint: str = ""  # this and the tokens are set once it is answered
    tokens: int = 0
    cached_tokens: int = 0
    answered_by: Collection[str] = ()  # of a fitted model: the stage that answered each question
    stages: dict[str, float] = field(default_factory=dict)  # seconds; `app` is the whole

    @contextmanager
    def stage(self, name: str) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.stages[name] = self.stages.get(name, 0) + time.perf_counter() - began

    def headers(self) -> dict[str, str]:
        timing = ", ".join(f"{stage};dur={seconds * 1000:.1f}" for stage, seconds in self.stages.items())
        headers = dict.fromkeys(REQUEST_IDS, self.id) | {TIMING: timing}
        if self.model:
            headers[MODEL] = quote(self.model, safe="/@")
        if self.tokens:
            headers |= {FINGERPRINT: self.fingerprint, CACHED_TOKENS: str(self.cached_tokens)}
        return headers

    def __str__(self) -> str:
        fields = [f"id={self.id}"]
        if self.model:
            fields.append(f"model={quote(self.model, safe='/@')}")
        if self.tokens:
            fields.append(f"tokens={self.tokens} cached={self.cached_tokens}")
        return " ".join([*fields, *(f"{stage}_ms={seconds * 1000:.1f}" for stage, seconds in self.stages.items())])


@dataclass
class Observer:
    app: ASGIApp
    metrics: Metrics
    paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        given, path = Headers(scope=scope).get(REQUEST_IDS[0], ""), get_route_path(scope)
        trace = scope[TRACE] = Trace(given if PLAIN_ID.fullmatch(given) else secrets.token_hex(16))

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                trace.status = message["status"]
                trace.stages = {"app": time.perf_counter() - trace.began} | trace.stages
                added = [(name.encode(), value.encode()) for name, value in trace.headers().items()]
                message["headers"] = [*message["headers"], *added]
            await send(message)

        try:
            await self.app(scope, receive, send_with_headers)
        except Exception as error:
            frames = "".join(traceback.format_tb(error.__traceback__))  # not its message, which may quote the request
            log.error("id=%s failed with %s:\n%s", trace.id, type(error).__name__, frames.rstrip())
            await error_response(error, scope)(scope, receive, send_with_headers)

        route = path if path in self.paths else "other"
        self.metrics.count_request(route, trace.status)
        if trace.model and trace.tokens:
            self.metrics.count_answer(trace.model, trace.tokens, trace.stages, trace.answered_by)
        if trace.status != 200 or route not in POLLED:
            log.info("%s %s %d %s", scope["method"], route, trace.status, trace)
        return None
