"""The request types. Unknown fields are ignored at every level."""

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from kev_mlx.errors import Problem, RequestError

MAX_OPTIONS = 255
MAX_QUESTIONS = 10_000
MAX_NAME_LENGTH = 1024
MAX_ORDERS = 64
MAX_PROBLEMS = 10
QUESTION_TYPES = ("noul", "choice", "score")

Name = Annotated[str, Field(max_length=MAX_NAME_LENGTH)]


class Parsed(BaseModel):
    @classmethod
    def parse(cls, data: Any) -> Self:
        """Validate decoded JSON. The error says where and why, and repeats none of the content."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            details = error.errors(include_input=False)[:MAX_PROBLEMS]
            raise RequestError(*(Problem(_location(e["loc"]), e["msg"], e["type"]) for e in details)) from None


def _location(path: tuple[str | int, ...]) -> tuple[str | int, ...]:
    return tuple(part[:MAX_NAME_LENGTH] if isinstance(part, str) else part for part in path)


class Noul(BaseModel):
    """A yes/no question. `criteria` may describe the outcomes, under `true` and `false`."""

    type: Literal["noul"]
    instructions: Any = None
    criteria: dict[str, Any] | None = None


class Choice(BaseModel):
    """A choice among named options. `criteria` maps each name to its description, or to null."""

    type: Literal["choice"]
    instructions: Any = None
    criteria: dict[str, Any] = Field(min_length=1, max_length=MAX_OPTIONS)


class Score(BaseModel):
    """A rating. `criteria` lists the levels, lowest first."""

    type: Literal["score"]
    instructions: Any = None
    criteria: Sequence[Any] = Field(min_length=1, max_length=MAX_OPTIONS)  # not a set, whose order is arbitrary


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
    state: Any = Field(description="The text, or any JSON value, that the questions are about.")
    model: Name = "kev-latest"
    questions: dict[Name, Question] = Field(min_length=1, max_length=MAX_QUESTIONS)
    assets: Any = Field(None, description="Refused unless empty: Kev reads text only.", exclude=True)
    images: Any = Field(None, description="Refused unless empty: Kev reads text only.", exclude=True)

    @field_validator("questions", mode="before")
    @classmethod
    def _count_first(cls, questions: Any) -> Any:
        """Pydantic would validate every question before it counted them."""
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
    n_perm: int = Field(6, ge=1, le=MAX_ORDERS)
    seed: int = 0
