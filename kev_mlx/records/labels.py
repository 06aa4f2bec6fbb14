"""Labels as people write them."""

import json
import math
import re
from dataclasses import dataclass
from typing import Any

from kev_mlx.errors import KevError
from kev_mlx.protocol.render import RenderedQuestion
from kev_mlx.text import excerpt, listed, normalized

NOUL_WORDS = {"no": "false", "n": "false", "0": "false", "yes": "true", "y": "true", "1": "true"}
NUMBER = re.compile(r"\d{1,9}(?:\.\d+|,0{1,2})?(?:e[+-]?\d{1,2})?")  # pandas writes 1 as 1.0 in a column with blanks


@dataclass(frozen=True)
class Label:
    index: int  # of the right option; a noul's false is 0
    target: list[float] | None  # a soft label in option order that sums to 1, for the training loss only
    task: str  # the question's `src`


class UnknownLabelError(KevError):
    """A label that is none of its question's options, such as a retired team."""


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def option_index(where: str, question: RenderedQuestion, value: Any, *, in_column: bool = False) -> int:
    """The option that a label names. Another spelling counts only where it can mean nothing else."""
    text = value if isinstance(value, str) else json.dumps(value, default=str)
    if question.type == "choice" and text in question.keys:
        return question.keys.index(text)
    names, word = question.keys, _spelling(text)
    expected = f"one of the options: {listed(names)}"
    if question.type == "noul":
        word, expected = NOUL_WORDS.get(word, word), "true or false"
    elif question.type == "score":
        expected = f"a level's text, or its index from 0 to {len(names) - 1}"
        if in_column and any(NUMBER.fullmatch(level) for level in question.options):
            # A column of ratings from 1 to 5 holds the levels' texts, although they look like indices.
            names, expected = question.options, f"one of the levels: {listed(question.options)}"
    matches = {index for index, name in enumerate(names) if _spelling(name) == word}
    if question.type == "score" and isinstance(value, str):
        matches |= {index for index, level in enumerate(question.options) if _spelling(level) == word}
    if len(matches) == 1:
        return matches.pop()
    shown = excerpt(json.dumps(value, ensure_ascii=False, default=str), 80)
    if matches:
        raise KevError(f"{where}: {shown} could mean two options. It must be {expected}")
    if question.type == "score" and names is question.keys and word == str(len(names)):
        # Skipping such rows would leave all the others one level too high.
        raise KevError(f"{where}: {shown} is not valid. It must be {expected}. Do the labels count from 1?")
    raise UnknownLabelError(f"{where}: {shown} is not valid. It must be {expected}")


def soft_target(where: str, question: RenderedQuestion, given: Any) -> list[float]:
    if not isinstance(given, dict) or not all(type(w) in (int, float) and 0 <= w < 1e300 for w in given.values()):
        raise KevError(f"{where} must map options to weights of 0 or more")
    weights = [0.0] * len(question.keys)
    for key, weight in given.items():
        weights[question.keys.index(key) if key in question.keys else option_index(where, question, key)] += weight
    if not (total := math.fsum(weights)):
        raise KevError(f"{where} must have a positive sum")
    return [weight / total for weight in weights]


def _spelling(text: str) -> str:
    word = normalized(text)
    return str(float(word.replace(",", "."))).removesuffix(".0") if NUMBER.fullmatch(word) else word
