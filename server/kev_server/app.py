"""The routes, and the middleware around them."""

from functools import partial
from pathlib import Path

from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from kev_server.access import Guard
from kev_server.answering import ENDPOINTS, Answerer
from kev_server.body import Linger
from kev_server.config import Config
from kev_server.errors import EXPECTED, error_response, retry_headers
from kev_server.metrics import Metrics
from kev_server.observing import CACHED_TOKENS, MODEL, REQUEST_ID, TIMING, Observer
from kev_server.openapi import openapi_document
from kev_server.service import UNAVAILABLE, Service

PLAYGROUND = Path(__file__).parent / "playground"
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
PAGE_HEADERS = {
    "content-security-policy": "default-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "x-content-type-options": "nosniff",
    "cache-control": "no-cache",
}


def create_app(config: Config, service: Service, metrics: Metrics) -> Starlette:
    answerer = Answerer(service, config.queue_tokens)

    async def models(request: Request) -> Response:
        service.require_ready()
        return JSONResponse(service.cards().model_dump())

    async def health(request: Request) -> Response:
        if (status := service.status) == "ok":
            return JSONResponse({"status": status})
        return JSONResponse({"status": status}, 503, retry_headers(UNAVAILABLE[status][1]))

    async def prometheus(request: Request) -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_LATEST)

    def openapi(request: Request) -> Response:  # not async, so Starlette builds it on a thread
        return JSONResponse(openapi_document(has_key=bool(config.key)))

    async def refuse(request: Request, error: Exception) -> Response:
        return error_response(error)

    keyless = [Route("/healthz", health), *_playground()]
    routes = [
        *(Route(endpoint.path, partial(answerer.answer, endpoint), methods=["POST"]) for endpoint in ENDPOINTS),
        Route("/v1/models", models),
        Route("/metrics", prometheus),
        Route("/openapi.json", openapi),
        *keyless,
    ]
    cors = Middleware(
        CORSMiddleware,
        allow_origins=config.origins,
        allow_methods=["GET", "POST"],
        allow_headers=["*"],
        allow_private_network=True,
        expose_headers=[REQUEST_ID, TIMING, MODEL, CACHED_TOKENS, *retry_headers(0)],
    )
    middleware = [
        Middleware(Linger),
        Middleware(Observer, metrics, {route.path for route in routes}),
        *([cors] if config.origins else []),  # outside the guard: a preflight has no key, and a page must read a 401
        Middleware(Guard, config, {route.path for route in keyless}),
    ]
    app = Starlette(routes=routes, middleware=middleware, exception_handlers=dict.fromkeys(EXPECTED, refuse))
    app.router.redirect_slashes = False
    return app


def _playground() -> list[Route]:
    async def send(content: bytes, media_type: str, request: Request) -> Response:
        return Response(content, headers=PAGE_HEADERS, media_type=media_type)

    return [
        Route("/" if suffix == ".html" else f"/playground/{file.name}", partial(send, file.read_bytes(), media_type))
        for suffix, media_type in MEDIA_TYPES.items()
        for file in PLAYGROUND.glob(f"*{suffix}")
    ]
