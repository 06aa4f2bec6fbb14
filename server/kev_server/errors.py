"""From an exception to a refusal. Each wire format writes refusals in its own shape."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from kev_mlx.errors import TOO_MANY_TOKENS, BusyError, ModelChangedError, ModelError, Problem, RequestError

CALLER_LEFT = 499  # never sent; nginx's number for it, in the log and the metrics
EXPECTED = (HTTPException, RequestError, BusyError, ModelError, ModelChangedError, ClientDisconnect)
# The Python SDK gives up rather than wait past its 30 s budget for a call.
SHORTEST_WAIT, LONGEST_WAIT = 0.1, 10.0

STATUSES = {  # each one's error type, and its cause
    400: ("invalid_request_error", "The body cannot be read, or it holds too many tokens."),
    401: ("authentication_error", "The key is missing or wrong."),
    403: ("permission_error", "There is no key, and the Host or Origin is foreign."),
    404: ("not_found_error", "The path or the model is unknown."),
    405: ("method_not_allowed", "The path takes another method."),
    408: ("request_timeout", "The body did not arrive in time."),
    413: ("request_too_large", "The body is too large."),
    415: ("unsupported_encoding", "The encoding is neither zstd nor gzip."),
    429: ("rate_limit_error", "The queue is full. See `retry-after-ms`."),
    500: ("internal_error", "The model ran out of memory or overflowed."),
    503: ("unavailable", "The server is starting or stopping, or the model cannot be loaded. See `retry-after-ms`."),
}


class Refusal(NamedTuple):
    status: int
    error_type: str
    message: str
    problems: Sequence[Problem] = ()  # of an invalid request
    headers: Mapping[str, str] | None = None


class UnknownModelError(HTTPException):
    def __init__(self, served: Sequence[str]) -> None:
        super().__init__(404, f"This server has no model of that name. It has: {', '.join(served)}.")


def refusal_for(error: Exception) -> Refusal:
    match error:
        case RequestError() if error.problems[0].type == TOO_MANY_TOKENS:
            return Refusal(400, TOO_MANY_TOKENS, str(error), error.problems)
        case RequestError():
            return Refusal(422, "invalid_request_error", str(error), error.problems)
        case UnknownModelError():
            return _refusal(404, error.detail)._replace(problems=[Problem(("model",), error.detail, "model_not_found")])
        case HTTPException():
            return _refusal(error.status_code, error.detail, error.headers)
        case BusyError():
            return _refusal(429, str(error), retry_headers(error.retry_after))
        case ModelError():
            return _refusal(500, str(error))
        case ModelChangedError():  # its own message names a local path
            return _refusal(503, "The model's files were overwritten. It must be loaded again.", retry_headers(2))
        case ClientDisconnect():
            return Refusal(CALLER_LEFT, "caller_left", "The caller left.")
    return _refusal(500, "The server met a fault of its own. Its log has the details, under this request's id.")


def unavailable(message: str, retry_after: float) -> HTTPException:
    return HTTPException(503, message, retry_headers(retry_after))


def retry_headers(seconds: float) -> dict[str, str]:
    seconds = min(max(seconds, SHORTEST_WAIT), LONGEST_WAIT)
    return {"retry-after-ms": str(round(seconds * 1000)), "retry-after": str(math.ceil(seconds))}


def _refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Refusal:
    return Refusal(status, STATUSES[status][0], message, headers=headers)
