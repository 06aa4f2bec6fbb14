"""What the commands need from a model or a server."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeGuard

from kev_mlx.arrays import Doubles
from kev_mlx.errors import KevError
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.protocol.request import Request
from kev_mlx.records.seen import SeenRows


class Reply(NamedTuple):
    response: dict[str, Any]  # as on the wire
    logits: dict[str, Doubles] | None = None  # [orders, options] at temperature 1; a server gives none


class Client(ABC):
    name: str  # of the model that really answers
    fingerprint: str  # of its weights and all the settings that move its answers
    temperature: float
    checkpoint: dict[str, Any]  # the same at any precision and with any settings
    settings: dict[str, Any]
    demo: bool  # the toy that ships with the package
    stages: Sequence[str] = ()  # of a fitted model, whose answers each name one as `x_stage`
    seen = SeenRows()  # the rows that it has learned from; a server does not say

    def identity(self) -> dict[str, Any]:
        """What a saved result records of the model."""
        about = {"model": self.name, "fingerprint": self.fingerprint, "demo": self.demo}
        return about | {"checkpoint": self.checkpoint, "settings": self.settings}

    def fingerprint_for(self, request: Request) -> str:
        """The fingerprint of the model that would answer. A request can name any of a server's models."""
        return self.fingerprint

    def respond(self, request: Request) -> dict[str, Any]:
        """The whole response to one request."""
        [reply] = self.answer([request])
        if isinstance(reply, KevError):
            raise reply
        return reply.response

    @abstractmethod
    def prepare(self, request: Request) -> Any:
        """The request made ready for `answer`. Raises `KevError` if it can be seen to fail without running it."""

    @abstractmethod
    def answer(self, requests: Iterable[Any]) -> Generator[Reply | KevError]:
        """For each request in order, prepared or not, its reply or why it has none.

        Reads a bounded way ahead. Raises `KevError` for a fault that is no one request's.
        """


def probabilities_in(response: Any, questions: Mapping[str, RenderedQuestion]) -> dict[str, list[float]]:
    """Each question's probabilities, in its options' order. Raises `KevError` if the response does not match."""
    answers, found = response.get("answers") if isinstance(response, dict) else None, {}
    for name, question in questions.items():
        if not isinstance(answers, dict) or not isinstance(answer := answers.get(name), dict):
            raise KevError(f"The response has no answer to {name!r}")
        given = answer.get("probabilities")
        if question.type == "noul" and is_probability(yes := answer.get("noul")):
            found[name] = [round(1 - yes, 12), yes]  # so that 1 - 0.07 ties with a 0.93
        elif isinstance(given, dict) and given.keys() == {*question.keys} and all(map(is_probability, given.values())):
            # With many options, every one can round to 0.
            found[name] = [given[key] for key in question.keys] if any(given.values()) else [1.0] * len(given)
        else:
            raise KevError(f"The answer to {name!r} does not give a probability for each of its options")
    return found


def top_options(answer: dict[str, Any]) -> list[tuple[str, float]]:
    """Options and probabilities, most likely first. A choice was made before rounding, so it settles a tie."""
    if "probabilities" in answer and "noul" not in answer:
        probabilities = answer["probabilities"]
    else:
        probabilities = {"false": round(1 - answer["noul"], 12), "true": answer["noul"]}
    return sorted(probabilities.items(), key=lambda option: (-option[1], option[0] != answer.get("choice")))


def is_probability(value: Any) -> TypeGuard[float]:
    return type(value) in (int, float) and 0 <= value <= 1
