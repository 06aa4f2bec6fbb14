"""Any System One server as a `Client`."""

import asyncio
import json
from collections import deque
from collections.abc import Generator, Iterable
from contextlib import suppress
from typing import Any

from kev_mlx.clients import DEFAULT_CONCURRENCY, KEY_VARIABLE
from kev_mlx.clients.client import Client, Reply, probabilities_in
from kev_mlx.clients.connection import DEFAULT_MODEL, FINGERPRINT_HEADER, REFUSED, ROUTE, Connection
from kev_mlx.errors import KevError
from kev_mlx.protocol.render import render, render_questions
from kev_mlx.protocol.request import Request
from kev_mlx.records.record import digest
from kev_mlx.text import excerpt

READ_AHEAD = 4  # requests for each connection, so that one slow reply does not idle the others
IDENTIFYING = ("run", "description", "release_date", "dtype", "bits", "temperature", "orders", "truncate_states")
TRIVIAL = Request.parse({"state": "Hello.", "questions": {"greeting": {"type": "noul", "instructions": "A greeting?"}}})


class RemoteModel(Client):
    def __init__(
        self, url: str, *, key: str | None = None, model: str | None = None, concurrency: int | None = None
    ) -> None:
        self._model, self._concurrency = model, concurrency or DEFAULT_CONCURRENCY
        self._connection = Connection(url, key, self._concurrency)
        self._url, self._send = self._connection.url, self._connection.send
        # Tasks, because a thread that waits for a slow reply could not be stopped by Ctrl-C.
        self._runner = asyncio.Runner()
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
        self._runner.run(self._connection.aclose())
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
        """The server's model cards by name, if it has any. Raises `KevError` if it cannot be reached."""
        response = await self._send("GET", "/v1/models", None)
        with suppress(ValueError, LookupError, TypeError):
            return {card["name"]: dict(card) for card in response.json()["models"]}
        return {}

    def _fingerprint(self, name: str, card: dict[str, Any]) -> str:
        """The card's own fingerprint, which kev-mlx servers give, or else a digest of its identifying fields."""
        return str(card.get("fingerprint") or digest([self._url, name, _fields(card, *IDENTIFYING)]))

    def _model_for(self, request: Request) -> str:
        return self._model or (request.model if "model" in request.model_fields_set else DEFAULT_MODEL)

    def _body(self, request: Request) -> bytes:
        """The JSON to send. It has only the protocol's fields, so labels and notes stay on this machine."""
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
            advice = f" Give its key in {KEY_VARIABLE} or with --api-key." if status in (401, 403) else ""
            raise KevError(f"{self._url} answered {status}: {excerpt(response.text, 300)}{advice}")
        fingerprint = response.headers.get(FINGERPRINT_HEADER)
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


def _fields(card: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: card.get(name) for name in names}
