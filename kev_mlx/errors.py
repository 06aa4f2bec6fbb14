"""Errors whose message is meant for the user."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from typing import NamedTuple

from kev_convert.errors import CheckpointError as CheckpointError
from kev_convert.errors import KevError as KevError
from kev_convert.errors import ModelChangedError as ModelChangedError

TOO_MANY_TOKENS = "max_tokens_exceeded"  # the type of problem on which clients split a request and try again


class Problem(NamedTuple):
    loc: tuple[str | int, ...]  # the path to the field within the request
    msg: str  # never repeats the request's text
    type: str = "value_error"


class RequestError(KevError, ValueError):
    """A request that can never be answered as it stands."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "; ".join(f"{'.'.join(map(str, loc)) or 'request'}: {msg}" for loc, msg, _ in self.problems)


class BusyError(KevError):
    """The queue is full. The same request may succeed later."""

    def __init__(self, retry_after: float) -> None:
        super().__init__("The queue is full. Try again shortly.")
        self.retry_after = retry_after  # seconds until there should be room


class ModelError(KevError):
    """The model could not compute a valid request: memory ran out, or even fp32 overflowed."""


def refuse_unknown_keywords(given: Iterable[str], known: Collection[str]) -> None:
    if unknown := sorted(name for name in given if name not in known):
        advice = "".join(f" Did you mean {name!r}?" for name in get_close_matches(unknown[0], known, 1))
        raise KevError(f"Unknown keyword {unknown[0]!r}.{advice}")
