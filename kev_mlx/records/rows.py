"""The rows of any input as dicts, before they mean anything. Text files are read afresh each time, never held."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from kev_mlx.errors import KevError
from kev_mlx.records.files import InputFile, decode_json

MOST_KEYS = 2000


class Row(NamedTuple):
    line: int  # where it starts
    values: Mapping[str, Any] | KevError


class ObjectRows:
    """The objects of JSONL, of a JSON array, or in memory."""

    def __init__(self, rows: Callable[[], Iterator[Row]]) -> None:
        self.rows = rows

    @classmethod
    def of(cls, items: Iterable[Any]) -> "ObjectRows":
        """The rows of dicts, pydantic models or a pandas DataFrame."""
        held = list(items.to_dict("records") if hasattr(items, "columns") else items)  # type: ignore[attr-defined]
        return cls([Row(number, _object(_with_text_keys(item))) for number, item in enumerate(held, 1)].__iter__)

    @classmethod
    def from_lines(cls, source: InputFile) -> "ObjectRows":
        return cls(lambda: (_decoded(number, text) for number, text in enumerate(source.lines(), 1) if text.strip()))

    def keys(self) -> Collection[str]:
        """The keys of all the objects, in the order of first use."""
        found: dict[str, Any] = {}
        for _, values in self.rows():
            if not isinstance(values, KevError):
                found.update(values)
            if len(found) > MOST_KEYS:
                raise KevError(f"The rows have over {MOST_KEYS:,} different keys, so they are not a table.")
        return found.keys()


def cell_value(value: Any) -> Any:
    """The text that a CSV file would hold, so that every format gives one state. Arrays and objects stay."""
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, Mapping | list | tuple):
        return value
    if hasattr(value, "tolist"):  # numpy
        return cell_value(value.tolist())
    if value is None or (value != value) is not False:  # pandas' blanks, NaN, NaT and NA, do not equal themselves
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():  # a workbook has no other kind of number
        return str(int(value))
    return str(value)


def cell_text(value: Any) -> str:
    cell = cell_value(value)
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def _decoded(line: int, text: str) -> Row:
    try:
        return Row(line, _object(decode_json(text.removeprefix("\ufeff"))))  # each of several joined files has a BOM
    except KevError as error:
        return Row(line, error)


def _with_text_keys(item: Any) -> Any:
    item = item.model_dump() if hasattr(item, "model_dump") else item
    return {str(key): value for key, value in item.items()} if isinstance(item, Mapping) else item


def _object(item: Any) -> Mapping[str, Any] | KevError:
    return item if isinstance(item, Mapping) else KevError("Must be one object, {...}")
