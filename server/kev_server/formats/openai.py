"""OpenAI's Decisions, translated to System One and back."""

import re
from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

from pydantic import BaseModel

from kev_mlx.errors import Problem, RequestError
from kev_mlx.protocol.request import Request
from kev_mlx.protocol.response import Answer, ChoiceAnswer, NoulAnswer, ScoreAnswer
from kev_mlx.result import Result
from kev_server.errors import Refusal
from kev_server.formats import openai_types as wire
from kev_server.formats.endpoint import Call, Endpoint, ErrorShape

OPENAI_MODEL = re.compile(r"(.*[/:])?gpt-.*", re.IGNORECASE)
ERROR_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
ERROR_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
PROBLEM_CODES = {  # from pydantic's names to OpenAI's
    "missing": "missing_required_parameter",
    "extra_forbidden": "unknown_parameter",
    "too_short": "array_below_min_length",
    "too_long": "array_above_max_length",
    "model_not_found": "model_not_found",
    "invalid_value": "invalid_value",
}
UNION_TAGS = (*wire.PART_TYPES, *wire.ITEM_TYPES, *wire.QUESTION_TYPES)  # pydantic puts these in an error's path


def _parse(body: Any) -> Call:
    if isinstance(body, dict) and isinstance(body.get("questions"), dict):
        raise RequestError(Problem(("questions",), "Must be a list. Send a System One request to /v1/systemone"))
    parsed = wire.DecisionRequest.parse(body)
    questions = {str(index): _question(index, question) for index, question in enumerate(parsed.questions)}
    request = Request.parse({"state": _state(parsed.input), "questions": questions})
    model = "" if OPENAI_MODEL.fullmatch(parsed.model) else parsed.model
    return Call(model, lambda kev: kev.prepare(request), partial(_render, parsed.questions))


def _content(parts: Sequence[wire.Part]) -> Any:
    """Texts become lines of one text. A lone JSON part is its data, and a mixture is a list."""
    values = [part.data if isinstance(part, wire.JsonPart) else part.text for part in parts]
    if all(isinstance(value, str) for value in values):
        return "\n".join(values)
    return values[0] if len(values) == 1 else values


def _state(items: Sequence[wire.Item]) -> Any:
    """A lone user message is its content. Anything else is a list of turns."""
    if len(items) == 1 and isinstance(items[0], wire.Message) and items[0].role == "user":
        return _content(items[0].content)
    tools = {item.call_id: item.name for item in items if isinstance(item, wire.FunctionCall | wire.CustomToolCall)}
    turns = []
    for index, item in enumerate(items):
        if isinstance(item, wire.Message):
            turns.append({"role": item.role, "content": _content(item.content)})
        elif not isinstance(item, wire.ToolOutput):
            turns.append({"role": "assistant", "tool": item.name, "arguments": item.arguments})
        elif item.call_id in tools:
            turns.append({"role": "tool", "tool": tools[item.call_id], "content": _content(item.output)})
        else:
            raise RequestError(Problem(("input", index, "call_id"), "No call in the input has this id"))
    return turns


def _question(index: int, question: wire.DecisionQuestion) -> dict[str, Any]:
    instructions = _content(question.instructions)
    if isinstance(question, wire.PredicateQuestion):
        return {"type": "noul", "instructions": instructions}
    if isinstance(question, wire.ScoreQuestion):
        levels = [": ".join(filter(None, (level.label, level.description))) for level in question.levels]
        return {"type": "score", "instructions": instructions, "criteria": levels}
    values = [choice.value for choice in question.choices]
    if len(set(values)) < len(values):
        raise RequestError(Problem(("questions", index, "choices"), "Each choice must have its own value"))
    criteria = {_option_name(choice.value, values): choice.description for choice in question.choices}
    return {"type": "choice", "instructions": instructions, "criteria": criteria}


def _option_name(value: str | bool, values: Sequence[str | bool]) -> str:
    """A boolean is written as in JSON. Beside a text with the same spelling, it is marked."""
    if isinstance(value, str):
        return value
    name = str(value).lower()
    while name in values:
        name += " (boolean)"
    return name


def _render(questions: Sequence[wire.DecisionQuestion], result: Result, model: str) -> wire.DecisionResponse:
    response = result.response()
    usage = wire.DecisionUsage(
        input_tokens=response.usage.input_tokens,
        input_tokens_details=wire.InputTokens(cached_tokens=result.outcome.cached_tokens),
        output_tokens=response.usage.output_tokens,
        total_tokens=response.usage.input_tokens + response.usage.output_tokens,
    )
    answers = list(map(_decision, questions, response.answers.values()))
    for decision, answer in zip(answers, response.answers.values(), strict=True):
        decision.x_stage = answer.x_stage
    return wire.DecisionResponse(model=model, answers=answers, usage=usage, truncated=response.truncated)


def _decision(
    question: wire.DecisionQuestion, answer: Answer
) -> wire.PredicateDecision | wire.ChoiceDecision | wire.ScoreDecision:
    match question, answer:
        case wire.ChoiceQuestion(choices=choices), ChoiceAnswer(probabilities=by_name, choice=chosen) as choice:
            options = {
                name: wire.ChoiceProbability(value=option.value, probability=probability)
                for option, (name, probability) in zip(choices, by_name.items(), strict=True)
            }
            return wire.ChoiceDecision(
                name=question.name,
                choice=options[chosen].value,
                confidence=choice.confidence,
                probabilities=list(options.values()),
            )
        case wire.ScoreQuestion(levels=levels), ScoreAnswer() as score:
            probabilities = [
                wire.LevelProbability(value=index, label=level.label, probability=score.probabilities[str(index)])
                for index, level in enumerate(levels)
            ]
            return wire.ScoreDecision(
                name=question.name, score=score.score, confidence=score.confidence, probabilities=probabilities
            )
    assert isinstance(answer, NoulAnswer)
    return wire.PredicateDecision(name=question.name, probability=answer.noul)


def _write_error(refusal: Refusal) -> tuple[int, BaseModel]:
    status = 400 if refusal.status == 422 else refusal.status
    message, param, code = refusal.message, None, ERROR_CODES.get(status)
    if refusal.problems:
        problem = refusal.problems[0]
        param, code = _param(problem), PROBLEM_CODES.get(problem.type)
        message = f"{param}: {problem.msg}" if param and status == 400 else problem.msg
    kind = ERROR_TYPES.get(status, "invalid_request_error")
    detail = wire.DecisionErrorDetail(message=message, type=kind, param=param, code=code)
    return status, wire.DecisionError(error=detail)


def _param(problem: Problem) -> str | None:
    """The path to the field in OpenAI's body, such as `questions[0].choices`."""
    match problem.loc:
        case ["state", *_]:  # this and the next were found after the translation
            return "input"
        case ["questions", str(index), *_]:
            return f"questions[{index}]"
        case [str(path), *steps]:
            for previous, step in pairwise([path, *steps]):
                if isinstance(step, int):
                    path += f"[{step}]"
                elif not (isinstance(previous, int) and step in UNION_TAGS):
                    path += f".{step}"
            return path
    return None


ENDPOINT = Endpoint(
    "/v1/decisions",
    "Answer questions in OpenAI's format",
    wire.DecisionRequest,
    wire.DecisionResponse,
    _parse,
    ErrorShape(_write_error, wire.DecisionError, {400: wire.DecisionError}),
)
