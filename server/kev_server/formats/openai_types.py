"""The bodies of OpenAI's Decisions API, as its Python SDK defines them."""

from itertools import islice
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, FailFast, Field, field_validator, model_validator
from pydantic_core import PydanticCustomError

from kev_mlx.protocol.request import MAX_OPTIONS, Name, OptionName, Parsed
from kev_mlx.protocol.response import Stage, WhenFitted, WhenTruncating

MAX_QUESTIONS = 400
MAX_ITEMS = 10_000  # more could not fit in a state
PART_TYPES = ("input_text", "input_json", "output_text", "refusal")
ITEM_TYPES = ("message", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output")
QUESTION_TYPES = ("predicate", "choice", "score")


def _type_among(*known: str, default: str | None = None) -> BeforeValidator:
    """Require one of these types. Pydantic's own message would repeat the caller's text."""

    def check(value: Any) -> Any:
        kind = value.get("type", default) if isinstance(value, dict) else None
        if kind == "input_image":
            raise PydanticCustomError("unsupported", "Kev reads text only, so it cannot take images")
        if kind not in known:
            raise PydanticCustomError("invalid_value", f"Must be an object whose type is one of {', '.join(known)}")
        return value | {"type": kind}

    return BeforeValidator(check)


class TextPart(BaseModel):
    type: Literal["input_text", "output_text"]
    text: str


class RefusalPart(BaseModel):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class JsonPart(BaseModel):
    type: Literal["input_json"]
    data: Any


def _text_as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Part = Annotated[TextPart | RefusalPart | JsonPart, Field(discriminator="type"), _type_among(*PART_TYPES)]
Content = Annotated[list[Part], FailFast(), BeforeValidator(_text_as_parts, json_schema_input_type=str | list[Part])]


class Message(BaseModel):
    type: Literal["message"] = "message"
    role: Literal["user", "system", "developer", "assistant"]
    content: Content


class FunctionCall(BaseModel):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str


class CustomToolCall(BaseModel):
    type: Literal["custom_tool_call"]
    call_id: str
    name: str
    arguments: str = Field(alias="input")


class ToolOutput(BaseModel):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str
    output: Content


def _text_as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


Item = Annotated[
    Message | FunctionCall | CustomToolCall | ToolOutput,
    Field(discriminator="type"),
    _type_among(*ITEM_TYPES, default="message"),
]
Input = Annotated[
    list[Item],
    Field(max_length=MAX_ITEMS, fail_fast=True),
    BeforeValidator(_text_as_items, json_schema_input_type=str | list[Item]),
]


class StrictModel(BaseModel):
    """Refuses unknown fields: to drop a misspelt one would change the question."""

    model_config = ConfigDict(extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _first_fields(cls, data: Any) -> Any:
        """Keep one field more than we know, which is enough to refuse. Pydantic would report each of a million."""
        return dict(islice(data.items(), len(cls.model_fields) + 1)) if isinstance(data, dict) else data


class ChoiceOption(StrictModel):
    value: OptionName | bool
    description: str | None = None

    @field_validator("value", mode="before")
    @classmethod
    def _text_or_boolean(cls, value: Any) -> Any:
        """Pydantic would read the number 1 as true."""
        if not isinstance(value, str | bool):
            raise PydanticCustomError("invalid_type", "Must be text or a boolean")
        return value


class ScoreLevel(StrictModel):
    label: OptionName
    description: str | None = None


class BaseQuestion(StrictModel):
    name: Name | None = None
    instructions: Content


class PredicateQuestion(BaseQuestion):
    type: Literal["predicate"]


class ChoiceQuestion(BaseQuestion):
    type: Literal["choice"]
    choices: list[ChoiceOption] = Field(min_length=2, max_length=MAX_OPTIONS, fail_fast=True)


class ScoreQuestion(BaseQuestion):
    type: Literal["score"]
    levels: list[ScoreLevel] = Field(min_length=2, max_length=MAX_OPTIONS, fail_fast=True)


DecisionQuestion = Annotated[
    PredicateQuestion | ChoiceQuestion | ScoreQuestion, Field(discriminator="type"), _type_among(*QUESTION_TYPES)
]


class DecisionRequest(Parsed):
    model: Name = ""
    input: Input
    questions: list[DecisionQuestion] = Field(min_length=1, max_length=MAX_QUESTIONS, fail_fast=True)


class BaseDecision(BaseModel):
    x_stage: Stage | None = WhenFitted


class PredicateDecision(BaseDecision):
    type: Literal["predicate"] = "predicate"
    name: str | None
    probability: float


class ChoiceProbability(BaseModel):
    value: str | bool
    probability: float


class ChoiceDecision(BaseDecision):
    type: Literal["choice"] = "choice"
    name: str | None
    choice: str | bool
    confidence: float
    probabilities: list[ChoiceProbability]


class LevelProbability(BaseModel):
    value: int
    label: str
    probability: float


class ScoreDecision(BaseDecision):
    type: Literal["score"] = "score"
    name: str | None
    score: float
    confidence: float
    probabilities: list[LevelProbability]


class InputTokens(BaseModel):
    cached_tokens: int
    cache_write_tokens: int = 0


class OutputTokens(BaseModel):
    reasoning_tokens: int = 0


class DecisionUsage(BaseModel):
    input_tokens: int
    input_tokens_details: InputTokens
    output_tokens: int
    output_tokens_details: OutputTokens = OutputTokens()
    total_tokens: int


class DecisionResponse(BaseModel):
    model: str
    answers: list[PredicateDecision | ChoiceDecision | ScoreDecision]
    usage: DecisionUsage
    truncated: bool | None = WhenTruncating


class DecisionErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class DecisionError(BaseModel):
    error: DecisionErrorDetail
