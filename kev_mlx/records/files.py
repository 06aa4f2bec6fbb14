"""Users' files as text and JSON, and the errors that point at a line of one."""

import json
import re
import shutil
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO, Any, NoReturn

from kev_mlx.errors import KevError
from kev_mlx.text import excerpt, printable

SHOWN_ERRORS = 10
STDIN = "-"
UNDECODED = re.compile("[\0\udc80-\udcff]")  # NUL is how UTF-16 looks when it is read as UTF-8


class InputFile:
    """A file or standard input, which can be read more than once."""

    def __init__(self, path: str | Path, encoding: str | None = None) -> None:
        self.name, self.encoding = "standard input" if str(path) == STDIN else str(path), encoding or "UTF-8"
        try:
            "".encode(self.encoding)
        except LookupError:
            raise KevError(f"--encoding {encoding} is not known. Examples: windows-1252, utf-16, shift-jis.") from None
        self.path = Path(path)
        self.suffix = self.path.suffix.lower()
        if str(path) == STDIN:
            self.path = Path(_spooled(sys.stdin).name)
        elif self.path.is_fifo():
            self.path = Path(_spooled(self.path).name)
        elif not self.path.is_file():
            raise KevError(f"{path} is not a file." if self.path.exists() else f"{path} does not exist.")

    def lines(self) -> Iterator[str]:
        """The decoded lines. Only CR and LF end one, not U+2028."""
        number = 1
        try:
            with self.path.open(encoding=self.encoding, errors="surrogateescape") as file:
                for number, text in enumerate(file, 1):
                    if found := UNDECODED.search(text):
                        if found[0] == "\0" and number > 1:
                            raise KevError(at_line(self.name, number, "The text holds a NUL byte. Remove it."))
                        raise UnicodeError
                    yield text.removeprefix("\ufeff") if number == 1 else text
        except UnicodeError:
            advice = "Save it as UTF-8, or give its --encoding, such as windows-1252 or utf-16."
            raise KevError(at_line(self.name, number, f"The text is not {self.encoding}. {advice}")) from None

    def text(self) -> str:
        return "".join(self.lines())

    def json(self) -> Any:
        text = self.text()
        try:
            return decode_json(text)
        except KevError as error:
            raise KevError(f"{self.name}: {error}.") from None


def read_object(path: str | Path) -> dict[str, Any]:
    if not isinstance(value := InputFile(path).json(), dict):
        raise KevError(f"{path} must hold one JSON object, {{...}}.")
    return value


@cache
def _spooled(pipe: Any) -> IO[bytes]:
    """A private copy of a pipe, which lasts until the program ends."""
    copy = NamedTemporaryFile(prefix="kev-mlx-")  # noqa: SIM115
    if isinstance(pipe, Path):
        with pipe.open("rb") as file:
            shutil.copyfileobj(file, copy)
    else:
        shutil.copyfileobj(pipe.buffer, copy)
    copy.flush()
    return copy


def decode_json(text: str) -> Any:
    try:
        return _DECODER.decode(text.rstrip())
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}" if error.lineno > 1 else f"column {error.colno}"
        raise KevError(f"Not valid JSON at {place}: {error.msg}") from None
    except (ValueError, RecursionError):
        raise KevError("The JSON is nested too deeply or holds too long a number") from None


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON parsers keep the last of two equal keys, which would drop a question or a label unnoticed."""
    if len(value := dict(pairs)) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise KevError(f"The key {excerpt(key, 80)!r} is in one object twice")
    return value


_DECODER = json.JSONDecoder(object_pairs_hook=_without_repeats)


def refuse_lines(name: object, errors: Sequence[tuple[int, KevError]], advice: str = "") -> NoReturn:
    shown = [at_line(name, line, error) for line, error in errors[:SHOWN_ERRORS]]
    if len(errors) > SHOWN_ERRORS:
        shown.append(f"... and {len(errors) - SHOWN_ERRORS:,} more.")
    raise KevError("\n".join([*shown, advice]).rstrip())


def at_line(name: object, line: int, error: object) -> str:
    return printable(f"{name}, line {line}: {error}")
