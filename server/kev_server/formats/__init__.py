"""The wire formats. Each is a parser, a renderer and an error shape; all else is shared."""

import json

from starlette._utils import get_route_path
from starlette.responses import Response
from starlette.types import Scope

from kev_server.errors import refusal_for
from kev_server.formats import openai, system_one

ENDPOINTS = {endpoint.path: endpoint for endpoint in (*system_one.ENDPOINTS, openai.ENDPOINT)}


def error_response(error: Exception, scope: Scope) -> Response:
    """The error as a response, in the wire format of the path that was called."""
    endpoint = ENDPOINTS.get(get_route_path(scope))
    refusal = refusal_for(error)
    status, body = (endpoint.error_shape if endpoint else system_one.ERROR_SHAPE).write(refusal)
    return Response(json.dumps(body.model_dump()), status, refusal.headers, "application/json")
