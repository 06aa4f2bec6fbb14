"""JSON values and questions as the text that the model reads. Any deviation changes answers without an error."""

from collections.abc import Iterator, Mapping
from io import StringIO
from typing import Any, NamedTuple

from kev_mlx.errors import TOO_MANY_TOKENS, Problem, RequestError
from kev_mlx.protocol.request import Choice, Noul, Question

MAX_CHARACTERS = 2**23  # of an array or object; indentation can make its text 30 times its JSON
Location = tuple[str | int, ...]


class RenderedQuestion(NamedTuple):
    type: str
    instruction: str
    keys: list[str]  # what the answer calls each option
    options: list[str]


def render(value: Any, location: Location, depth: int = 0) -> str:
    """`value` is plain JSON, as `Request.parse` leaves it."""
    if value is None:
        return ""
    if not isinstance(value, dict | list):
        return str(value)
    text, indent = StringIO(newline=""), "  " * depth
    for entry in _entries(value, location, depth + 1):
        text.write(("\n" if text.tell() else "") + indent + entry)
        if text.tell() > MAX_CHARACTERS:
            message = f"Written out as text, this is over the limit of {MAX_CHARACTERS:,} characters"
            raise RequestError(Problem(location, message, TOO_MANY_TOKENS))
    return text.getvalue()


def _entries(value: dict[str, Any] | list[Any], location: Location, depth: int) -> Iterator[str]:
    if isinstance(value, dict):
        for key, item in value.items():
            separator = ":\n" if isinstance(item, dict | list) else ": "
            yield f"{key}{separator}" + render(item, location, depth)
    else:
        for item in value:
            yield "- " + render(item, location, depth).lstrip()


def render_questions(questions: Mapping[str, Question]) -> dict[str, RenderedQuestion]:
    return {name: render_question(name, question) for name, question in questions.items()}


def render_question(name: str, question: Question) -> RenderedQuestion:
    location = ("questions", name, "criteria")

    def labelled(label: str, description: Any) -> str:
        return label if description is None or description == "" else f"{label}: " + render(description, location)

    if isinstance(question, Noul):
        criteria = question.criteria or {}
        keys, options = (
            ["false", "true"],
            [labelled("no", criteria.get("false")), labelled("yes", criteria.get("true"))],
        )
    elif isinstance(question, Choice):
        keys, options = list(question.criteria), [labelled(*option) for option in question.criteria.items()]
    else:
        options = [render(level, location) for level in question.criteria]
        keys = [str(level) for level in range(len(options))]
    instruction = render(question.instructions, ("questions", name, "instructions"))
    return RenderedQuestion(question.type, instruction, keys, options)
