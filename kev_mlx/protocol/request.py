"""The request types, and the one strict reading of them for HTTP, the library and files.

Unknown fields are ignored, unless one looks like a misspelling of a field that is missing.
"""

from collections.abc import Mapping, Sequence
from difflib import get_close_matches
from functools import cache
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator, model_validator
from pydantic_core import PydanticCustomError

from kev_mlx.errors import Problem, RequestError
from kev_mlx.protocol.values import Json

MAX_OPTIONS = 255
MAX_QUESTIONS = 10_000
MAX_NAME_LENGTH = 1024
MAX_ORDERS = 64
MAX_PROBLEMS = 10
QUESTION_TYPES = ("noul", "choice", "score")
SIMILAR = 0.8  # difflib's ratio from which an unknown field counts as a misspelling
OTHER_NAMES = {  # what other APIs call a field
    "instructions": ("question", "prompt", "description", "text"),
    "criteria": ("options", "choices", "levels", "criterion"),
}

Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
# Any constraint makes pydantic refuse a lone surrogate (half an emoji), which a response could not echo.
OptionName = Annotated[str, Field(min_length=0)]


class Parsed(BaseModel):
    def __init__(self, /, **fields: Any) -> None:
        try:
            super().__init__(**fields)
        except ValidationError as error:
            raise _request_error(error) from None

    __init__.__pydantic_base_init__ = True  # type: ignore[attr-defined]  # or `parse` would call it for each question

    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate decoded JSON or Python values. The error says where and why, and repeats none of the content."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise _request_error(error) from None

    @model_validator(mode="before")
    @classmethod
    def _refuse_misspelt_fields(cls, data: Any) -> Any:
        """Refuse a likely misspelling. Ignoring `instruction`, for example, would answer an empty question."""
        fields = _field_names(cls)
        if isinstance(data, Mapping) and not data.keys() <= fields.keys():
            unknown = {str(name).lower(): name for name in data if name not in fields and data[name] is not None}
            for field, other_names in fields.items():
                if data.get(field) is not None:
                    continue
                if similar := sorted(unknown.keys() & other_names) or get_close_matches(field, unknown, 1, SIMILAR):
                    message = f"Unknown field {unknown[similar[0]]!r}. Did you mean {field!r}?"
                    raise PydanticCustomError("misspelt", message)
        return data


@cache
def _field_names(model: type[BaseModel]) -> dict[str, tuple[str, ...]]:
    return {name: OTHER_NAMES.get(name, ()) for name in model.model_fields}


def _request_error(error: ValidationError) -> RequestError:
    details = error.errors(include_input=False)[:MAX_PROBLEMS]
    return RequestError(*(Problem(_location(each["loc"]), each["msg"], each["type"]) for each in details))


def _location(path: tuple[str | int, ...]) -> tuple[str | int, ...]:
    return tuple(part[:MAX_NAME_LENGTH] if isinstance(part, str) else part for part in path)


class Noul(Parsed):
    """A yes/no question. `criteria` may describe the outcomes, under `true` and `false`."""

    type: Literal["noul"] = "noul"
    instructions: Json = None
    criteria: dict[Literal["true", "false"], Json] | None = None

    @field_validator("criteria", mode="before")
    @classmethod
    def _true_and_false(cls, criteria: Any) -> Any:
        if isinstance(criteria, Mapping) and not criteria.keys() <= {"true", "false"}:
            raise PydanticCustomError(
                "literal_error", "Describe the outcomes under 'true' and 'false', and no other key"
            )
        return criteria


class Choice(Parsed):
    """A choice among named options. `criteria` maps each name to its description, or to null."""

    type: Literal["choice"] = "choice"
    instructions: Json = None
    criteria: dict[OptionName, Json] = Field(min_length=1, max_length=MAX_OPTIONS, fail_fast=True)


class Score(Parsed):
    """A rating. `criteria` lists the levels, lowest first."""

    type: Literal["score"] = "score"
    instructions: Json = None
    criteria: list[Json] = Field(min_length=1, max_length=MAX_OPTIONS, fail_fast=True)

    @field_validator("criteria", mode="before")
    @classmethod
    def _ordered(cls, levels: Any) -> Any:
        """Require an array. Text would be read a character at a time, and a set in any order."""
        if isinstance(levels, str | bytes) or not isinstance(levels, Sequence):
            raise PydanticCustomError("list_type", "The levels must be an array, lowest first")
        return levels


def _known_type(question: Any) -> Any:
    if isinstance(question, BaseModel):  # ours or the SDK's
        question = dict(question)
    if not isinstance(question, Mapping):
        raise PydanticCustomError("dict_type", "A question must be an object")
    if question.get("type") == "box":
        raise PydanticCustomError("unsupported", "A box question locates something in an image; Kev reads text only")
    if question.get("type") not in QUESTION_TYPES:
        raise PydanticCustomError("union_tag_invalid", "A question's type must be 'noul', 'choice' or 'score'")
    return question


Question = Annotated[Noul | Choice | Score, Field(discriminator="type"), BeforeValidator(_known_type)]


class Request(Parsed):
    state: Json = Field(description="The text, or any JSON value, that the questions are about.")
    model: Name = "kev-latest"
    # `fail_fast`, here and on the options: an error for each of a million bad values would take a gigabyte.
    questions: dict[Name, Question] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)
    assets: Any = Field(default=None, description="Refused unless empty: Kev reads text only.", exclude=True)
    images: Any = Field(default=None, description="Refused unless empty: Kev reads text only.", exclude=True)

    @field_validator("questions", mode="before")
    @classmethod
    def _count_first(cls, questions: Any) -> Any:
        """Count the questions before pydantic validates them, which it would otherwise do first."""
        if isinstance(questions, Mapping) and len(questions) > MAX_QUESTIONS:
            raise PydanticCustomError("too_long", f"{len(questions):,} questions, over the limit of {MAX_QUESTIONS:,}")
        return questions

    @field_validator("assets", "images")
    @classmethod
    def _text_only(cls, attachments: Any) -> None:
        if attachments:
            raise PydanticCustomError("unsupported", "Kev reads text only, so it cannot take images or other assets")


class PermuteRequest(Parsed):
    request: Request
    question: Name = Field(description="The id of a choice question in the request.")
    n_perm: int = Field(default=6, ge=1, le=MAX_ORDERS)
    seed: int = 0
    distinct: bool = Field(default=False, description="Repeat no order. With few options, that gives fewer runs.")
