"""The OpenAPI document, made from the types that validate requests and write responses."""

from importlib.metadata import version
from typing import Any

from pydantic import BaseModel
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from kev_server.cards import Cards
from kev_server.errors import STATUSES
from kev_server.formats import ENDPOINTS
from kev_server.formats.endpoint import Endpoint
from kev_server.formats.system_one import Error
from kev_server.health import Status

SCHEMAS = "#/components/schemas/"


class HealthReport(BaseModel):
    status: Status


def openapi_document(has_key: bool, root_path: str) -> dict[str, Any]:
    types: list[tuple[type[BaseModel], JsonSchemaMode]] = [(Cards, "serialization"), (HealthReport, "serialization")]
    for endpoint in ENDPOINTS.values():
        replies = endpoint.response, endpoint.error_shape.body, *endpoint.error_shape.invalid.values()
        types += [(endpoint.request, "validation"), *((reply, "serialization") for reply in replies)]
    _, schemas = models_json_schema(types, ref_template=SCHEMAS + "{model}")
    paths: dict[str, Any] = {path: {"post": _operation(endpoint)} for path, endpoint in ENDPOINTS.items()}
    cards = {"200": _json(Cards, "A card for each name."), **_errors(Error, 401, 403, 503)}
    health = {"200": _json(HealthReport, "It can."), "503": _json(HealthReport, "It cannot."), **_errors(Error, 403)}
    metrics = {"200": {"description": "Prometheus text.", "content": {"text/plain": {}}}, **_errors(Error, 401, 403)}
    paths["/v1/models"] = {"get": {"summary": "List the models", "responses": cards}}
    paths["/healthz"] = {"get": {"summary": "Say whether the server can answer", "security": [], "responses": health}}
    paths["/metrics"] = {"get": {"summary": "Report metrics", "responses": metrics}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "kev-mlx", "summary": "The System One API, on Kev.", "version": version("kev-mlx")},
        "servers": [{"url": root_path or "/"}],
        "security": [{"key": []}] if has_key else [],
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _operation(endpoint: Endpoint) -> dict[str, Any]:
    shape = endpoint.error_shape
    invalid = {str(status): _json(body, "The request breaks a rule.") for status, body in shape.invalid.items()}
    return {
        "summary": endpoint.summary,
        "requestBody": {"required": True} | _json(endpoint.request, "May be compressed with zstd or gzip."),
        "responses": {"200": _json(endpoint.response, "The answers."), **_errors(shape.body, *STATUSES), **invalid},
    }


def _json(model: type[BaseModel], description: str) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": {"$ref": SCHEMAS + model.__name__}}}}


def _errors(body: type[BaseModel], *statuses: int) -> dict[str, Any]:
    return {str(status): _json(body, STATUSES[status][1]) for status in statuses}
