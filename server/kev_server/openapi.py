"""The OpenAPI document, made from the types that validate requests and write responses."""

from importlib.metadata import version
from typing import Any

from pydantic import BaseModel, Field
from pydantic.json_schema import JsonSchemaMode, models_json_schema

from kev_server.answering import ENDPOINTS
from kev_server.models import Cards
from kev_server.service import Status

SCHEMAS = "#/components/schemas/"


class Health(BaseModel):
    status: Status


class Fault(BaseModel):
    loc: list[str | int] = Field(description="The path to the field, starting with `body`.")
    msg: str
    type: str


class InvalidRequest(BaseModel):
    detail: list[Fault]


class ErrorDetail(BaseModel):
    error_type: str
    message: str


class Error(BaseModel):
    detail: ErrorDetail


GUARDED = {
    401: "The key is missing or wrong.",
    403: "There is no key, and the Host or Origin is foreign.",
}
UNAVAILABLE = {503: "The server is loading or stopping. See `retry-after-ms`."}
REFUSALS = {
    400: "The body is not UTF-8, or its compressed data is damaged.",
    404: "The request names a Kev release that is not served.",
    408: "The body did not arrive in time.",
    413: "The body is too large.",
    415: "The encoding is neither zstd nor gzip.",
    429: "The queue is full. See `retry-after-ms`.",
    500: "The model ran out of memory or overflowed.",
}


def openapi_document(has_key: bool) -> dict[str, Any]:
    replies = [endpoint.response for endpoint in ENDPOINTS] + [Cards, Health, InvalidRequest, Error]
    types: list[tuple[type[BaseModel], JsonSchemaMode]] = [(endpoint.request, "validation") for endpoint in ENDPOINTS]
    types += [(reply, "serialization") for reply in replies]
    _, schemas = models_json_schema(types, ref_template=SCHEMAS + "{model}")
    paths: dict[str, Any] = {
        endpoint.path: {
            "post": {
                "summary": endpoint.summary,
                "requestBody": {"required": True} | _json(endpoint.request, "May be compressed with zstd or gzip."),
                "responses": {
                    "200": _json(endpoint.response, "The answers."),
                    "422": _json(InvalidRequest, "The request breaks a rule or a limit."),
                    **_errors(GUARDED | REFUSALS | UNAVAILABLE),
                },
            }
        }
        for endpoint in ENDPOINTS
    }
    cards = {"200": _json(Cards, "A card for each name."), **_errors(GUARDED | UNAVAILABLE)}
    health = {"200": _json(Health, "It can."), "503": _json(Health, "It cannot."), **_errors({403: GUARDED[403]})}
    metrics = {"200": {"description": "Prometheus text.", "content": {"text/plain": {}}}, **_errors(GUARDED)}
    paths["/v1/models"] = {"get": {"summary": "List the models", "responses": cards}}
    paths["/healthz"] = {"get": {"summary": "Say whether the server can answer", "security": [], "responses": health}}
    paths["/metrics"] = {"get": {"summary": "Report metrics", "responses": metrics}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "kev-mlx", "summary": "The System One API, on Kev.", "version": version("kev-mlx")},
        "security": [{"key": []}] if has_key else [],
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}}},
    }


def _json(model: type[BaseModel], description: str) -> dict[str, Any]:
    return {"description": description, "content": {"application/json": {"schema": {"$ref": SCHEMAS + model.__name__}}}}


def _errors(descriptions: dict[int, str]) -> dict[str, Any]:
    return {str(status): _json(Error, description) for status, description in descriptions.items()}
