"""From an exception to its status and body, in the two shapes that the SDKs read."""

import json
import math
from collections.abc import Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from kev_mlx.errors import BusyError, ModelError, RequestError

ERROR_TYPES = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    405: "method_not_allowed",
    408: "request_timeout",
    413: "request_too_large",
    415: "unsupported_encoding",
    429: "rate_limit_error",
    500: "internal_error",
    503: "unavailable",
}
CALLER_LEFT = 499  # never sent; nginx's number for it, in the log and the metrics
EXPECTED = (HTTPException, RequestError, BusyError, ModelError, ClientDisconnect)
# The Python SDK gives up rather than wait past its 30 s budget for a call.
SHORTEST_WAIT, LONGEST_WAIT = 0.1, 10.0


def error_response(error: Exception) -> Response:
    match error:
        case RequestError():
            return _response(422, [{"loc": ["body", *p.loc], "msg": p.msg, "type": p.type} for p in error.problems])
        case HTTPException():
            return _refusal(error.status_code, error.detail, error.headers)
        case BusyError():
            return _refusal(429, str(error), retry_headers(error.retry_after))
        case ModelError():
            return _refusal(500, str(error))
        case ClientDisconnect():
            return Response(status_code=CALLER_LEFT)
    return _refusal(500, "The server met a fault of its own. Its log has the details, under this request's id.")


def retry_headers(seconds: float) -> dict[str, str]:
    seconds = min(max(seconds, SHORTEST_WAIT), LONGEST_WAIT)
    return {"retry-after-ms": str(round(seconds * 1000)), "retry-after": str(math.ceil(seconds))}


def _refusal(status: int, message: str, headers: Mapping[str, str] | None = None) -> Response:
    return _response(status, {"error_type": ERROR_TYPES[status], "message": message}, headers)


def _response(status: int, detail: Any, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps({"detail": detail}), status, headers, "application/json")
