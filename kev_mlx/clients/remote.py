"""Any System One server as an `Answerer`."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from kev_mlx.clients.answering import Reply, probabilities_in
from kev_mlx.errors import KevError
from kev_mlx.protocol.render import render, render_question
from kev_mlx.protocol.request import Request
from kev_mlx.records.files import excerpt

DEFAULT_MODEL = "jev-latest"  # the SDKs' default, which every server must accept
ROUTE = "/v1/systemone"
TIMEOUT = httpx2.Timeout(600, connect=10)  # a long state takes minutes
ATTEMPTS = 4
ATTEMPTS_WHEN_BUSY = 20
FIRST_WAIT, LONGEST_WAIT = 0.5, 300
BUSY = (429, 503, 529)
REFUSED = (400, 413, 422)  # the request's own fault
READ_AHEAD = 4  # requests for each connection, so that one slow reply does not idle the others
TRIVIAL = Request.parse({"state": "Hello.", "questions": {"greeting": {"type": "noul", "instructions": "A greeting?"}}})


class Server:
    def __init__(self, url: str, *, key: str | None = None, model: str | None = None, concurrency: int = 8) -> None:
        root, key = _root(url), (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise KevError("The API key holds a character that cannot be sent in a header.")
        self._model, self._concurrency = model, concurrency
        # Tasks, because a thread that waits for a slow reply could not be stopped by Ctrl-C.
        self._runner = asyncio.Runner()
        self._client = httpx2.AsyncClient(
            base_url=root,
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=TIMEOUT,
            limits=httpx2.Limits(max_connections=concurrency, max_keepalive_connections=concurrency),
        )
        self.name = str(root.copy_with(username=None, password=None)).rstrip("/")
        try:
            card = self._runner.run(self._card())
        except BaseException:
            self.close()
            raise
        temperature: Any = card.get("temperature")
        self.temperature = float(temperature) if type(temperature) in (int, float) and temperature > 0 else 1.0
        self.checkpoint: dict[str, Any] = {"url": self.name, "name": model or DEFAULT_MODEL}
        self.checkpoint |= {field: card.get(field) for field in ("description", "release_date")}
        self.settings = {field: card.get(field) for field in ("dtype", "bits", "temperature", "orders")}

    def close(self) -> None:
        self._runner.run(self._client.aclose())
        self._runner.close()

    def check(self, request: Request) -> None:
        self._body(request)

    def answer(self, requests: Iterable[Request | KevError]) -> Generator[Reply | KevError]:
        slots, pending = asyncio.Semaphore(self._concurrency), deque[asyncio.Task[Reply | KevError]]()

        async def ask(request: Request | KevError) -> Reply | KevError:
            async with slots:
                return request if isinstance(request, KevError) else await self._ask(request)

        async def oldest() -> Reply | KevError:
            return await pending.popleft()

        async def drop_the_rest() -> None:
            await asyncio.gather(*pending, return_exceptions=True)

        try:
            for request in requests:
                pending.append(self._runner.get_loop().create_task(ask(request)))
                if len(pending) >= READ_AHEAD * self._concurrency:
                    yield self._runner.run(oldest())
            while pending:
                yield self._runner.run(oldest())
        finally:
            for task in pending:
                task.cancel()
            self._runner.run(drop_the_rest())

    async def _card(self) -> dict[str, Any]:
        """What the server says of its model, if anything. An unreachable server is found here."""
        response = await self._send("GET", "/v1/models", None)
        with suppress(ValueError, LookupError, TypeError, AttributeError):
            cards = response.json()["models"]
            return dict(next((c for c in cards if c.get("name") == (self._model or DEFAULT_MODEL)), cards[0]))
        return {}

    def _body(self, request: Request) -> bytes:
        """Only the protocol's fields: labels and notes stay on this machine."""
        render(request.state, ("state",))
        body = {"model": DEFAULT_MODEL} | request.model_dump(exclude_unset=True)
        try:
            return json.dumps(body | {"model": self._model or body["model"]}, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise KevError("The text holds a lone surrogate") from None

    async def _ask(self, request: Request) -> Reply | KevError:
        try:
            questions = {name: render_question(name, question) for name, question in request.questions.items()}
            body = self._body(request)
        except KevError as error:
            return error
        response = await self._send("POST", ROUTE, body)
        status = response.status_code
        # A 500 is this request's fault only if the server still answers another.
        if status in REFUSED or (status == 500 and (await self._send("POST", ROUTE, self._body(TRIVIAL))).is_success):
            return KevError(f"The server answered {status}: {excerpt(response.text, 300)}")
        if not response.is_success:
            advice = " Give its key in TYPESAFE_API_KEY or with --api-key." * (status in (401, 403))
            raise KevError(f"{self.name} answered {status}: {excerpt(response.text, 300)}{advice}")
        try:
            probabilities_in(decoded := response.json(), questions)
        except ValueError:
            raise KevError(f"{self.name} does not answer in JSON. Is it a System One server?") from None
        except KevError as error:
            return error
        return Reply(decoded)

    async def _send(self, method: str, path: str, body: bytes | None) -> httpx2.Response:
        """The first response that is not worth another try, or the last."""
        attempt = 0
        while True:
            wait, attempt = min(30.0, FIRST_WAIT * 2**attempt), attempt + 1
            try:
                response = await self._client.request(method, path, content=body)
            except httpx2.RequestError as error:
                if attempt >= ATTEMPTS:
                    raise KevError(f"No answer from {self.name}: {str(error) or type(error).__name__}") from None
                await asyncio.sleep(wait)
                continue
            status, asked = response.status_code, _asked_wait(response.headers)
            passing = status in (408, *BUSY) or (status >= 500 and status != 501)
            limit = ATTEMPTS_WHEN_BUSY if status in BUSY and asked is not None else ATTEMPTS
            wait = wait if asked is None else asked
            if not passing or attempt >= limit or wait > LONGEST_WAIT:
                return response
            await asyncio.sleep(wait)


def _root(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        root = httpx2.URL(url.strip().rstrip("/").removesuffix(ROUTE).removesuffix("/v1"))
        if root.scheme in ("http", "https") and root.host and not root.query:
            return root
    raise KevError("--url must be a server's address, such as http://127.0.0.1:8009.")


def _asked_wait(headers: httpx2.Headers) -> float | None:
    """In seconds. Retry-After may be a number or a date."""
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
