"""What an agent reads about the tools. The schemas are flat, since many clients cannot follow references."""

from typing import Any

from kev_mlx.protocol.request import QUESTION_TYPES

MAX_ITEMS = 1000

INSTRUCTIONS = """\
Kev is a small decision model. It reads a text and answers yes/no, choice and rating questions about it with \
probabilities, in a fraction of a second once loaded. It writes no text. Use it to classify, filter, route or rank, \
above all when there are many items or you want a probability to put a threshold on. Do not use it for arithmetic, \
counting, comparing dates, reasoning in several steps, or facts that are not in the text."""

WRITING_QUESTIONS = """\
Writing good questions:
- Ask one thing in each. Split "urgent and about billing?" in two: more questions about one text cost little.
- The model sees only the text and that one question: not its id, the other questions or your conversation. Put the \
whole question in `instructions`.
- Ask about what the text says or shows. Work out sums, counts and date gaps yourself, and put them in the text.
- noul: word it so that yes is the thing that you look for, without negation. `criteria` may say what counts as \
"true" and as "false".
- choice: give each option a short description that sets it apart. One option always wins, so add "other" if none \
may fit. If several can apply, ask a noul for each.
- score: 2 to 10 levels, lowest first, each described in words ("blocks all work"), not numbered.

Reading answers: `noul` is the probability of yes. `choice` is the likeliest option. `score` is the expected level, \
counted from 0. `confidence` runs from 0 (a guess) to 1. Treat a noul near 0.5 or a low confidence as "unsure", and \
read that text yourself."""

DECIDE = f"""\
Answer yes/no (noul), choice and rating (score) questions about one text, with probabilities. For the same questions \
about several texts, use decide_many.

{WRITING_QUESTIONS}"""

DECIDE_MANY = f"""\
Ask the same questions of each of up to {MAX_ITEMS:,} texts, to classify, filter or rank them. Each is judged alone, \
so put anything that they are judged against, such as a search query, in the question. Each result has its \
item's `index`, counted from 0. With `rank_by` the best come first, and `top` keeps the reply short.

{WRITING_QUESTIONS}"""

_STATE = {"anyOf": [{"type": "string"}, {"type": "object"}, {"type": "array", "items": {}}]}
_QUESTIONS = {
    "type": "object",
    "description": (
        'From an id of your choice to a question. Example: {"refund": {"type": "noul", "instructions": "Does the '
        'customer ask for money back?"}, "team": {"type": "choice", "instructions": "Which team should answer?", '
        '"criteria": {"billing": "Charges and refunds", "shipping": "Late or lost parcels", "other": null}}, "mood": '
        '{"type": "score", "instructions": "How upset is the customer?", "criteria": ["calm", "annoyed", "furious"]}}'
    ),
    "additionalProperties": {
        "type": "object",
        "properties": {
            "type": {"type": "string", "enum": list(QUESTION_TYPES)},
            "instructions": {"type": "string", "description": "The question, in full."},
            "criteria": {
                "anyOf": [{"type": "object"}, {"type": "array", "items": {"type": "string"}}],
                "description": (
                    "choice: an object from each option's name to its description, or to null. score: an array of "
                    'levels, lowest first. noul: optional, {"true": "...", "false": "..."}.'
                ),
            },
        },
        "required": ["type", "instructions"],
    },
}


def _arguments(required: dict[str, Any], **optional: Any) -> dict[str, Any]:
    properties = required | optional
    return {"type": "object", "properties": properties, "required": list(required), "additionalProperties": False}


DECIDE_SCHEMA = _arguments(
    {
        "state": _STATE | {"description": "The text, or JSON with telling keys. Best under 8,000 tokens."},
        "questions": _QUESTIONS,
    }
)
DECIDE_MANY_SCHEMA = _arguments(
    {
        "items": {"type": "array", "items": _STATE, "minItems": 1, "maxItems": MAX_ITEMS},
        "questions": _QUESTIONS,
    },
    rank_by={"type": "string", "description": "A question's id. Sort by its noul or its score, highest first."},
    rank_option={"type": "string", "description": "If rank_by is a choice: sort by this option's probability."},
    top={"type": "integer", "minimum": 1, "description": "With rank_by: return only this many."},
)
