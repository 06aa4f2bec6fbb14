"""What a wire format provides."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pydantic import BaseModel

from kev_mlx.kev import Kev
from kev_mlx.result import PreparedRequest, Result
from kev_server.errors import Refusal

Renderer = Callable[[Result, str], BaseModel]  # given a result, and the name of the model that made it


class Call(NamedTuple):
    """A parsed body."""

    model: str
    prepare: Callable[[Kev], PreparedRequest]
    render: Renderer  # kept while the request waits, so it must not hold the state


class ErrorShape(NamedTuple):
    write: Callable[[Refusal], tuple[int, BaseModel]]  # the status and the body
    body: type[BaseModel]
    invalid: Mapping[int, type[BaseModel]]  # the status and body of an invalid request


class Endpoint(NamedTuple):
    path: str
    summary: str
    request: type[BaseModel]
    response: type[BaseModel]
    parse: Callable[[Any], Call]
    error_shape: ErrorShape
