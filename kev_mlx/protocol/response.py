"""The response types, and the answer that a question's probabilities make. Fields are in wire order."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from kev_mlx.protocol.render import RenderedQuestion

DECIMALS = 4
Stage = Literal["shortcut", "fitted", "parent", "escalated"]
WhenFitted = Field(None, description="Only from a fitted model: what answered.", exclude_if=lambda value: value is None)


class NoulAnswer(BaseModel):
    type: Literal["noul"] = "noul"
    noul: float = Field(description="The probability of yes.")
    x_stage: Stage | None = WhenFitted


class ChoiceAnswer(BaseModel):
    type: Literal["choice"] = "choice"
    choice: str
    confidence: float
    probabilities: dict[str, float]
    x_stage: Stage | None = WhenFitted


class ScoreAnswer(BaseModel):
    type: Literal["score"] = "score"
    score: float = Field(description="The expected level, counted from 0.")
    legend: dict[str, str | dict[str, Any] | list[Any]]
    probabilities: dict[str, float]
    confidence: float
    x_stage: Stage | None = WhenFitted


Answer = Annotated[NoulAnswer | ChoiceAnswer | ScoreAnswer, Field(discriminator="type")]
WhenTruncating = Field(None, description="Only when long states are truncated.", exclude_if=lambda value: value is None)


class StateUsage(BaseModel):
    state_tokens: int
    state_tokens_used: int


class Usage(BaseModel):
    input_tokens: int
    output_tokens: int
    state_tokens: int | None = WhenTruncating
    state_tokens_used: int | None = WhenTruncating


class Response(BaseModel):
    model: str
    answers: dict[str, Answer]
    usage: Usage
    latency_ms: float = Field(description="Model time of the passes that the request ran in.")
    truncated: bool | None = WhenTruncating

    @property
    def nouls(self) -> dict[str, NoulAnswer]:
        return {name: answer for name, answer in self.answers.items() if isinstance(answer, NoulAnswer)}

    @property
    def choices(self) -> dict[str, ChoiceAnswer]:
        return {name: answer for name, answer in self.answers.items() if isinstance(answer, ChoiceAnswer)}

    @property
    def scores(self) -> dict[str, ScoreAnswer]:
        return {name: answer for name, answer in self.answers.items() if isinstance(answer, ScoreAnswer)}


class PermuteRun(BaseModel):
    order: list[str]
    probabilities: dict[str, float]
    choice: str
    latency_ms: float


class PermuteResponse(BaseModel):
    runs: list[PermuteRun]
    argmax_stable: bool
    spread: dict[str, float]
    truncated: bool | None = WhenTruncating
    usage: StateUsage | None = WhenTruncating
    x_stage: Stage | None = WhenFitted


def answer(question: RenderedQuestion, probabilities: Sequence[float], levels: Sequence[Any] = ()) -> Answer:
    """`levels` are a score's, as the request gave them."""
    if question.type == "noul":
        return NoulAnswer(noul=round(probabilities[1], DECIMALS))
    if question.type == "choice":
        return choice_answer(question.keys, probabilities)
    count, total, top = len(probabilities), sum(probabilities), _top(probabilities)
    distance = sum(p / total * abs(level - top) for level, p in enumerate(probabilities))
    uniform_distance = sum(abs(level - (count - 1) / 2) for level in range(count)) / count
    rounded = round_probabilities(question.keys, probabilities)
    # The SDKs take text, objects and arrays in a legend, but no number or null.
    structured = {
        key: level for key, level in zip(question.keys, levels, strict=False) if isinstance(level, dict | list)
    }
    return ScoreAnswer(
        score=round(sum(level * p for level, p in enumerate(rounded.values())), DECIMALS),
        legend=dict(zip(question.keys, question.options, strict=True)) | structured,
        probabilities=rounded,
        confidence=round(max(0, 1 - distance / uniform_distance), DECIMALS) if count > 1 else 1,
    )


def choice_answer(names: Sequence[str], probabilities: Sequence[float]) -> ChoiceAnswer:
    chance, top = 1 / len(names), _top(probabilities)
    lead = max(0, probabilities[top] / sum(probabilities) - chance)
    return ChoiceAnswer(
        choice=names[top],
        confidence=round(lead / (1 - chance), DECIMALS) if len(names) > 1 else 1,
        probabilities=round_probabilities(names, probabilities),
    )


def _top(probabilities: Sequence[float]) -> int:
    return probabilities.index(max(probabilities))


def round_probabilities(keys: Sequence[str], probabilities: Sequence[float]) -> dict[str, float]:
    """Round so that the total is exactly 1, which gateways check: all go down, then the largest remainders go up."""
    whole = 10**DECIMALS
    units = [int(p * whole) for p in probabilities]
    by_remainder = sorted(range(len(units)), key=lambda index: units[index] - probabilities[index] * whole)
    for index in by_remainder[: whole - sum(units)]:
        units[index] += 1
    return {key: unit / whole for key, unit in zip(keys, units, strict=True)}
