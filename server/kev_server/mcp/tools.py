"""The two tools. Whatever the agent can mend is raised as a `KevError`."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import httpx2
from pydantic import ConfigDict, Field

from kev_mlx.clients.connection import DEFAULT_MODEL, FINGERPRINT_HEADER, REFUSED, ROUTE, Connection
from kev_mlx.errors import KevError, Problem, RequestError
from kev_mlx.protocol.request import Choice, Parsed, Request
from kev_mlx.text import excerpt
from kev_server.mcp.descriptions import MAX_ITEMS

CONCURRENCY = 32  # enough to fill a pass with short items
JsonObject = dict[str, Any]


class DecideArguments(Parsed):
    model_config = ConfigDict(extra="forbid")

    state: Any
    questions: Any


class DecideManyArguments(Parsed):
    model_config = ConfigDict(extra="forbid")

    items: list[Any] = Field(min_length=1, max_length=MAX_ITEMS)
    questions: Any
    rank_by: str | None = None
    rank_option: str | None = None
    top: int | None = Field(default=None, ge=1)


@dataclass
class Tools:
    server: Connection
    model: str | None = None
    local_failure: Callable[[], object] = lambda: None  # why a model in this process gave a 503

    async def decide(self, arguments: JsonObject) -> JsonObject:
        given = DecideArguments.parse(arguments)
        response = await self._post(given.state, given.questions)
        if not response.is_success:
            raise KevError(_message(response))
        return dict(response.json())

    async def decide_many(self, arguments: JsonObject) -> JsonObject:
        given = DecideManyArguments.parse(arguments)
        rank = _ranking(given)
        responses = await self._post_all(given.items, given.questions)
        if not any(response.is_success for response in responses):
            raise KevError(_message(responses[0]))
        results = [{"index": n, "answers": r.json()["answers"]} for n, r in enumerate(responses) if r.is_success]
        errors = [{"index": n, "error": _message(r)} for n, r in enumerate(responses) if not r.is_success]
        if rank:
            results.sort(key=lambda result: rank(result["answers"]), reverse=True)
        return {"results": results[: given.top], "errors": errors}

    async def _post_all(self, states: list[Any], questions: Any) -> list[httpx2.Response]:
        """Ask about every state. If the model is replaced meanwhile, start again: two models cannot share a ranking."""
        slots = asyncio.Semaphore(CONCURRENCY)

        async def post(state: Any) -> httpx2.Response:
            async with slots:
                return await self._post(state, questions)

        for _ in range(2):
            tasks = [asyncio.create_task(post(state)) for state in states]
            try:
                responses = await asyncio.gather(*tasks)
            finally:
                for task in tasks:  # after one has failed, nobody wants the rest
                    task.cancel()
            if len({response.headers.get(FINGERPRINT_HEADER) for response in responses if response.is_success}) < 2:
                return responses
        raise KevError("The items were answered by different models. Try again when the server has settled on one.")

    async def _post(self, state: Any, questions: Any) -> httpx2.Response:
        """An answer, or the refusal of this one request. Raises for a fault that every request would meet."""
        body = {"model": self.model or DEFAULT_MODEL, "state": state, "questions": questions}
        response = await self.server.send("POST", ROUTE, json.dumps(body).encode())
        if response.is_success or response.status_code in REFUSED:
            return response
        raise KevError(str(self.local_failure() or _message(response)))


def _ranking(given: DecideManyArguments) -> Callable[[JsonObject], float] | None:
    """A function from an item's answers to its sort key. Also checks the questions, before any work."""
    questions = Request.parse({"state": "", "questions": given.questions}).questions
    name, option = given.rank_by, given.rank_option
    if name is None:
        if given.top or option is not None:
            raise RequestError(Problem(("rank_by",), "Required with top or rank_option"))
        return None
    if name not in questions:
        raise RequestError(Problem(("rank_by",), f"Must be the id of a question: {', '.join(questions)}"))
    if not isinstance(question := questions[name], Choice):
        if option is not None:
            raise RequestError(Problem(("rank_option",), "Only for ranking by a choice question"))
        return lambda answers: answers[name][question.type]
    if option not in question.criteria:
        raise RequestError(Problem(("rank_option",), f"Must be one of its options: {', '.join(question.criteria)}"))
    return lambda answers: answers[name]["probabilities"][option]


def _message(response: httpx2.Response) -> str:
    try:
        detail = response.json()["detail"]
        if isinstance(detail, list):
            return str(RequestError(*(Problem(tuple(problem["loc"][1:]), problem["msg"]) for problem in detail)))
        return str(detail["message"])
    except (ValueError, LookupError, TypeError):
        return f"The server answered {response.status_code}: {excerpt(response.text, 300)}"
