"""The routes, and the middleware around them."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette._utils import get_route_path
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from kev_mlx.errors import KevError
from kev_mlx.kev import Kev
from kev_server.access import Guard
from kev_server.answering import Answerer
from kev_server.body import LingeringClose
from kev_server.cards import cards_of
from kev_server.config import QUEUE_TOKENS, Access
from kev_server.errors import EXPECTED, retry_headers
from kev_server.formats import ENDPOINTS, error_response
from kev_server.health import UNAVAILABLE, Health
from kev_server.metrics import Metrics
from kev_server.models import LoadedModel, ServedModel
from kev_server.names import public_name
from kev_server.observing import CACHED_TOKENS, FINGERPRINT, MODEL, REQUEST_IDS, TIMING, Observer
from kev_server.openapi import openapi_document
from kev_server.pool import ModelPool

PLAYGROUND = Path(__file__).parent / "playground"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(
    models: Kev | Mapping[str, Kev],
    *,
    key: str | None = None,
    allow_origins: Sequence[str] = (),
    queue_tokens: int | None = QUEUE_TOKENS,
) -> Starlette:
    """An ASGI app that serves a loaded model, or several by name, the default first. The caller closes them."""
    named = {public_name(models.manifest.source): models} if isinstance(models, Kev) else models
    if not (isinstance(named, Mapping) and named and all(isinstance(kev, Kev) for kev in named.values())):
        raise KevError("Give create_app at least one model, as `kev_mlx.load` returns it, or several by name.")
    if key == "":  # such as a variable that was not set
        raise KevError("The key is empty. Give create_app a secret, or key=None to let in everyone.")
    origins = (allow_origins,) if isinstance(allow_origins, str) else tuple(allow_origins)
    pool = ModelPool([ServedModel(name) for name in named])
    app = build_app(Health(pool), Access(key=key, origins=origins), queue_tokens)
    for model in pool.models:
        pool.add_copy(model, LoadedModel(named[model.name]))
    return app


def build_app(health: Health, access: Access, queue_tokens: int | None) -> Starlette:
    pool, answerer = health.pool, Answerer(health, queue_tokens)
    metrics = Metrics(pool)
    pool.on_load = metrics.count_passes

    async def models(request: Request) -> Response:
        health.require_ok()
        return JSONResponse(cards_of(pool.models).model_dump())

    async def healthz(request: Request) -> Response:
        if (status := health.status) == "ok":
            return JSONResponse({"status": status})
        return JSONResponse({"status": status}, 503, retry_headers(UNAVAILABLE[status][1]))

    async def prometheus(request: Request) -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def openapi(request: Request) -> Response:  # not async, so Starlette builds it on a thread
        return JSONResponse(openapi_document(bool(access.key), request.scope.get("root_path", "")))

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error, request.scope)

    keyless = [Route("/healthz", healthz), *_playground()]
    routes = [
        *(Route(path, partial(answerer.answer, endpoint), methods=["POST"]) for path, endpoint in ENDPOINTS.items()),
        Route("/v1/models", models),
        Route("/metrics", prometheus),
        Route("/openapi.json", openapi),
        *keyless,
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=access.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=[*REQUEST_IDS, TIMING, MODEL, FINGERPRINT, CACHED_TOKENS, *retry_headers(0)],
    )
    middleware = [
        Middleware(LingeringClose),
        Middleware(Observer, metrics, {route.path for route in routes}),
        *([cors] if access.origins else []),  # outside the guard: a preflight has no key, and a page must read a 401
        Middleware(Guard, access, {route.path for route in keyless}),
    ]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=dict.fromkeys(EXPECTED, refuse))
    app.router.redirect_slashes = False
    app.router.default = partial(_not_found, app.router.not_found)
    return app


async def _not_found(otherwise: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Refuse an unknown path, with advice if it has /v1 twice or not at all. Clients differ in who adds it."""
    if scope["type"] != "http":
        return await otherwise(scope, receive, send)
    root, path = scope.get("root_path", ""), get_route_path(scope).rstrip("/")
    paths = [*ENDPOINTS, "/v1/models"]
    for known in paths:
        if path == known.removeprefix("/v1"):
            raise HTTPException(404, f"The path is {root}{known}. Add /v1 to the end of this client's base URL.")
        if path == f"/v1{known}":
            raise HTTPException(404, f"The path is {root}{known}. Remove /v1 from the end of this client's base URL.")
    raise HTTPException(404, f"There is no such path. The API has {', '.join(root + known for known in paths)}.")


def _playground() -> list[Route]:
    async def send(content: bytes, media_type: str, request: Request) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)

    return [
        Route("/" if suffix == ".html" else f"/playground/{file.name}", partial(send, file.read_bytes(), media_type))
        for suffix, media_type in MEDIA_TYPES.items()
        for file in PLAYGROUND.glob(f"*{suffix}")
    ]
