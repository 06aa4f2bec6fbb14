"""Lines of users' files, and the errors that point at one."""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from kev_mlx.errors import KevError

Item = TypeVar("Item")
SHOWN_ERRORS = 10
NOT_UTF8 = re.compile("[\0\udc80-\udcff]")


def text_lines(path: Path) -> Iterator[str]:
    """Only CR and LF end a line, not U+2028. Bytes that are not UTF-8 are left for `require_utf8` to report by line."""
    with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
        for number, text in enumerate(file):
            if number == 0 and NOT_UTF8.search(text):
                raise KevError(f"{path} is not UTF-8 text. Save it as UTF-8.")
            yield text


def require_utf8(text: str) -> None:
    if NOT_UTF8.search(text):
        raise KevError("The text holds a NUL byte" if "\0" in text else "The text is not UTF-8. Save the file as UTF-8")


def json_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, numbered from 1."""
    return ((number, text) for number, text in enumerate(text_lines(path), 1) if text.strip())


def decode_object(text: str) -> dict[str, Any]:
    require_utf8(text)
    try:
        value = _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise KevError(f"Not valid JSON at {place}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise KevError("The JSON is nested too deeply or holds too long a number") from None
    if not isinstance(value, dict):
        raise KevError("Must be one JSON object, {...}")
    return value


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON parsers keep the last of two equal keys, which would drop a question or a label unnoticed."""
    if len(value := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise KevError(f"The key {excerpt(key, 80)!r} is in one object twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def read_object(path: Path) -> dict[str, Any]:
    text = "".join(text_lines(path))
    try:
        return decode_object(text)
    except KevError as error:
        raise KevError(f"{path}: {error}.") from None


def read_objects(path: Path, parse: Callable[[dict[str, Any], int, int], Item]) -> list[Item]:
    """`parse(object, index, line)` for each line of a JSONL file. One error names the lines that it refuses."""
    items, errors = [], []
    for index, (line, text) in enumerate(json_lines(path)):
        try:
            items.append(parse(decode_object(text), index, line))
        except KevError as error:
            errors.append((line, error))
    if errors:
        refuse_lines(path, errors, "" if items else "Each line must hold one whole JSON object.")
    if not items:
        raise KevError(f"{path} is empty.")
    return items


def refuse_lines(path: Path, errors: Sequence[tuple[int, KevError]], advice: str = "") -> NoReturn:
    shown = [at_line(path, line, error) for line, error in errors[:SHOWN_ERRORS]]
    if len(errors) > SHOWN_ERRORS:
        shown.append(f"... and {len(errors) - SHOWN_ERRORS:,} more bad lines. {advice}".rstrip())
    raise KevError("\n".join(shown))


def at_line(path: Path, line: int, error: object) -> str:
    return printable(f"{path}, line {line}: {error}")


def printable(text: str) -> str:
    """On one line, with no escape sequence for a terminal and no lone surrogate."""
    return "".join(character if character.isprintable() else " " for character in text)


def loosely(name: str) -> str:
    """A name without the differences that people do not mean: case, outer spaces, the encoding of accents."""
    return unicodedata.normalize("NFC", name).strip().casefold()


def excerpt(text: str, length: int) -> str:
    return printable(text if len(text) <= length else text[: length - 1] + "…")
