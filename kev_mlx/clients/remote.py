"""Any System One server as a `Client`."""

import asyncio
import json
import time
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any

import httpx2

from kev_mlx.clients import DEFAULT_CONCURRENCY, KEY_VARIABLE
from kev_mlx.clients.client import Client, Reply, probabilities_in
from kev_mlx.errors import KevError
from kev_mlx.protocol.render import render, render_questions
from kev_mlx.protocol.request import Request
from kev_mlx.records.files import excerpt
from kev_mlx.records.record import digest

DEFAULT_MODEL = "jev-latest"  # the SDKs' default, which every server must accept
ROUTE = "/v1/systemone"
TIMEOUT = httpx2.Timeout(600, connect=10)  # a long state takes minutes
ATTEMPTS = 4
ATTEMPTS_WHEN_BUSY = 20
FIRST_WAIT, LONGEST_WAIT = 0.5, 300
BUSY = (429, 503, 529)
REFUSED = (400, 413, 422)  # the request's own fault
READ_AHEAD = 4  # requests for each connection, so that one slow reply does not idle the others
IDENTIFYING = ("run", "description", "release_date", "dtype", "bits", "temperature", "orders", "truncate_states")
TRIVIAL = Request.parse({"state": "Hello.", "questions": {"greeting": {"type": "noul", "instructions": "A greeting?"}}})


class Server(Client):
    def __init__(
        self, url: str, *, key: str | None = None, model: str | None = None, concurrency: int | None = None
    ) -> None:
        root, key = _root(url), (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise KevError("The API key holds a character that cannot be sent in a header.")
        self._model, self._concurrency = model, concurrency or DEFAULT_CONCURRENCY
        # Tasks, because a thread that waits for a slow reply could not be stopped by Ctrl-C.
        self._runner = asyncio.Runner()
        self._client = httpx2.AsyncClient(
            base_url=root,
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=TIMEOUT,
            limits=httpx2.Limits(max_connections=self._concurrency, max_keepalive_connections=self._concurrency),
        )
        self._url = str(root.copy_with(username=None, password=None)).rstrip("/")
        self._seen: dict[str, str] = {}  # the fingerprint that has answered to each name
        try:
            self._cards = self._runner.run(self._read_cards())
        except BaseException:
            self.close()
            raise
        asked = model or DEFAULT_MODEL
        card = self._cards.get(asked) or next(iter(self._cards.values()), {})  # the first is the default
        served = card.get("run") or card.get("name")
        self.name = f"{excerpt(str(served), 200)} at {self._url}" if served else self._url
        temperature: Any = card.get("temperature")
        self.temperature = float(temperature) if type(temperature) in (int, float) and temperature > 0 else 1.0
        self.checkpoint = {"url": self._url, "name": asked} | _fields(card, "description", "release_date")
        self.settings = _fields(card, "dtype", "bits", "temperature", "orders")
        self.fingerprint = self._fingerprint(asked, card)
        self.stages, self.demo = card.get("stages") or (), card.get("demo") is True
        if "fingerprint" in card and asked in self._cards:
            self._seen[asked] = self.fingerprint

    def close(self) -> None:
        self._runner.run(self._client.aclose())
        self._runner.close()

    def fingerprint_for(self, request: Request) -> str:
        if self._model or (name := self._model_for(request)) == DEFAULT_MODEL:
            return self.fingerprint
        return self._fingerprint(name, self._cards.get(name, {}))

    def prepare(self, request: Request) -> Request:
        self._body(request)
        return request

    def answer(self, requests: Iterable[Request]) -> Generator[Reply | KevError]:
        slots, pending = asyncio.Semaphore(self._concurrency), deque[asyncio.Task[Reply | KevError]]()

        async def ask(request: Request) -> Reply | KevError:
            async with slots:
                return await self._ask(request)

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

    async def _read_cards(self) -> dict[str, dict[str, Any]]:
        """What the server says of its models, if anything. An unreachable server is found here."""
        response = await self._send("GET", "/v1/models", None)
        with suppress(ValueError, LookupError, TypeError):
            return {card["name"]: dict(card) for card in response.json()["models"]}
        return {}

    def _fingerprint(self, name: str, card: dict[str, Any]) -> str:
        """Ours give one. Of another server, all that its card says is the best that can be had."""
        return str(card.get("fingerprint") or digest([self._url, name, _fields(card, *IDENTIFYING)]))

    def _model_for(self, request: Request) -> str:
        return self._model or (request.model if "model" in request.model_fields_set else DEFAULT_MODEL)

    def _body(self, request: Request) -> bytes:
        """Only the protocol's fields: labels and notes stay on this machine."""
        render(request.state, ("state",))
        questions = {name: {"type": q.type} | q.model_dump(exclude_unset=True) for name, q in request.questions.items()}
        body = {"model": self._model_for(request), "state": request.state, "questions": questions}
        try:
            return json.dumps(body, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise KevError("The text holds a lone surrogate") from None

    async def _ask(self, request: Request) -> Reply | KevError:
        try:
            questions = render_questions(request.questions)
            body = self._body(request)
        except KevError as error:
            return error
        response = await self._send("POST", ROUTE, body)
        status = response.status_code
        # A 500 is this request's fault only if the server still answers another.
        if status in REFUSED or (status == 500 and (await self._send("POST", ROUTE, self._body(TRIVIAL))).is_success):
            return KevError(f"The server answered {status}: {excerpt(response.text, 300)}")
        if not response.is_success:
            advice = f" Give its key in {KEY_VARIABLE} or with --api-key." * (status in (401, 403))
            raise KevError(f"{self._url} answered {status}: {excerpt(response.text, 300)}{advice}")
        fingerprint = response.headers.get("x-kev-fingerprint")
        if fingerprint and self._seen.setdefault(self._model_for(request), fingerprint) != fingerprint:
            raise KevError(f"{self._url} has changed its model or settings during the run.")
        try:
            probabilities_in(decoded := response.json(), questions)
        except ValueError:
            raise KevError(f"{self._url} does not answer in JSON. Is it a System One server?") from None
        except KevError as error:
            return error
        if self.name == self._url and isinstance(decoded.get("model"), str):  # it has no card to say so
            self.name = f"{excerpt(decoded['model'], 200)} at {self._url}"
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
                    raise KevError(f"No answer from {self._url}: {str(error) or type(error).__name__}") from None
                await asyncio.sleep(wait)
                continue
            status, asked = response.status_code, _asked_wait(response.headers)
            passing = status in (408, *BUSY) or (status >= 500 and status != 501)
            limit = ATTEMPTS_WHEN_BUSY if status in BUSY and asked is not None else ATTEMPTS
            wait = wait if asked is None else asked
            if not passing or attempt >= limit or wait > LONGEST_WAIT:
                return response
            await asyncio.sleep(wait)


def _fields(card: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: card.get(name) for name in names}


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
