"""Users' text, made safe to compare and to quote in a message."""

import unicodedata
from collections.abc import Iterable


def printable(text: str) -> str:
    """The text on one line, with no terminal escape sequence and no lone surrogate."""
    return "".join(character if character.isprintable() else " " for character in text)


def normalized(name: str) -> str:
    """A name without the differences that people do not mean: case, outer spaces, the forms of accents and digits."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def excerpt(text: str, length: int) -> str:
    return printable(text if len(text) <= length else text[: length - 1] + "…")


def listed(names: Iterable[str]) -> str:
    return excerpt(", ".join(names), 300)


def plural(number: int, noun: str) -> str:
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"
