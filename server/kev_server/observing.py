"""What every request leaves behind: headers, one log line and metrics. None of it holds the request's text."""

import logging
import re
import secrets
import time
import traceback
from collections.abc import Collection
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kev_server.errors import error_response
from kev_server.metrics import Metrics

REQUEST_ID, MODEL, CACHED_TOKENS, TIMING = (
    "x-typesafe-request-id",
    "x-kev-model",
    "x-kev-cached-tokens",
    "server-timing",
)
PLAIN_ID = re.compile(r"[!-~]{1,128}")

log = logging.getLogger("kev_server")


@dataclass
class Trace:
    id: str
    began: float = field(default_factory=time.perf_counter)
    status: int = 0
    model: str | None = None
    tokens: int = 0  # set once it is answered
    cached_tokens: int = 0
    stages: dict[str, float] = field(default_factory=dict)  # seconds; `app` is the whole

    def headers(self) -> dict[str, str]:
        timing = ", ".join(f"{stage};dur={seconds * 1000:.1f}" for stage, seconds in self.stages.items())
        headers = {REQUEST_ID: self.id, TIMING: timing}
        if self.model:
            headers[MODEL] = quote(self.model, safe="/@")
        if self.tokens:
            headers[CACHED_TOKENS] = str(self.cached_tokens)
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
        given = Headers(scope=scope).get(REQUEST_ID, "")
        trace = scope["state"]["trace"] = Trace(given if PLAIN_ID.fullmatch(given) else secrets.token_hex(16))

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
            await error_response(error)(scope, receive, send_with_headers)

        route = scope["path"] if scope["path"] in self.paths else "other"
        self.metrics.count_request(route, trace.status)
        if trace.model and trace.tokens:
            self.metrics.count_answer(trace.model, trace.tokens, trace.stages)
        if (route, trace.status) != ("/healthz", 200):  # a balancer asks every second
            log.info("%s %s %d %s", scope["method"], route, trace.status, trace)
