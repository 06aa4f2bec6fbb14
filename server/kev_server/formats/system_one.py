"""TypeSafe's System One, with upstream Kev's two extra routes."""

from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from kev_mlx.errors import Problem, RequestError
from kev_mlx.protocol.request import Choice, PermuteRequest, Request
from kev_mlx.protocol.response import PermuteResponse, Response
from kev_server.errors import Refusal
from kev_server.formats.endpoint import Call, Endpoint, ErrorShape

MAX_PERMUTED_CHARACTERS = 2**22  # one token can be 128 characters, so the token limit does not bound the response


class FieldProblem(BaseModel):
    loc: list[str | int] = Field(description="The path to the field, starting with `body`.")
    msg: str
    type: str


class InvalidRequest(BaseModel):
    detail: list[FieldProblem]


class ErrorDetail(BaseModel):
    error_type: str
    message: str


class Error(BaseModel):
    detail: ErrorDetail


def _parse(body: Any, *, separate: bool = False) -> Call:
    request = Request.parse(body)
    return Call(request.model, lambda kev: kev.prepare(request), lambda result, _: result.response(separate=separate))


def _parse_permute(body: Any) -> Call:
    permute = PermuteRequest.parse(body)
    question = permute.request.questions.get(permute.question)
    if isinstance(question, Choice) and permute.n_perm * sum(map(len, question.criteria)) > MAX_PERMUTED_CHARACTERS:
        message = f"The runs would repeat over {MAX_PERMUTED_CHARACTERS:,} characters of option names. Ask for fewer"
        raise RequestError(Problem(("n_perm",), message, "too_long"))
    return Call(
        permute.request.model, lambda kev: kev.prepare_permute(permute), lambda result, _: result.permute_response()
    )


def _write_error(refusal: Refusal) -> tuple[int, BaseModel]:
    if refusal.status != 422:
        return refusal.status, Error(detail=ErrorDetail(error_type=refusal.error_type, message=refusal.message))
    problems = [FieldProblem(loc=["body", *loc], msg=msg, type=kind) for loc, msg, kind in refusal.problems]
    return 422, InvalidRequest(detail=problems)


ERROR_SHAPE = ErrorShape(_write_error, Error, {422: InvalidRequest})
ENDPOINTS = (
    Endpoint("/v1/systemone", "Answer questions about a state", Request, Response, _parse, ERROR_SHAPE),
    Endpoint(
        "/v1/systemone/separate",
        "Answer each question as a request of its own",
        Request,
        Response,
        partial(_parse, separate=True),
        ERROR_SHAPE,
    ),
    Endpoint(
        "/v1/systemone/permute",
        "Answer one choice question in several option orders",
        PermuteRequest,
        PermuteResponse,
        _parse_permute,
        ERROR_SHAPE,
    ),
)
