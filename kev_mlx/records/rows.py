"""The rows of any input as dicts, before they mean anything. Text files are read afresh each time, never held."""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import fields, is_dataclass
from datetime import date, time, timedelta
from numbers import Number
from typing import Any, NamedTuple

import numpy as np

from kev_mlx.errors import KevError
from kev_mlx.protocol.values import as_json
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
        """The rows of dicts, pydantic models, dataclasses or a pandas DataFrame."""
        if isinstance(items, Mapping):
            raise KevError("The data is one dict. Give a list of rows, or a file.")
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
    """The text that a CSV file would hold, so that every format gives one state. Arrays and objects stay JSON."""
    if type(value) is not str:
        if value is None or _is_pandas_blank(value):
            return ""
        if isinstance(value, date | time | timedelta) or type(value).__name__ in ("Period", "Interval"):  # pandas'
            return str(value)
        try:
            value = as_json(value)
        except ValueError:  # such as a set; it is refused if the model is to read it
            return value
    if isinstance(value, str):
        return value.replace("\r\n", "\n").replace("\r", "\n")
    if isinstance(value, dict | list):
        return value
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():  # a workbook has no other kind of number
        return str(int(value))
    return str(value)


def cell_text(value: Any) -> str:
    cell = cell_value(value)
    return cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False, default=str)


def _is_pandas_blank(value: Any) -> bool:
    """NaN, NaT or NA."""
    return bool(value != value) if isinstance(value, Number | date | np.generic) else type(value).__name__ == "NAType"


def _decoded(line: int, text: str) -> Row:
    try:
        return Row(line, _object(decode_json(text.removeprefix("\ufeff"))))  # each of several joined files has a BOM
    except KevError as error:
        return Row(line, error)


def _with_text_keys(item: Any) -> Any:
    if hasattr(item, "model_dump"):
        item = item.model_dump(by_alias=True)
    elif is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in fields(item)}
    return {str(key): value for key, value in item.items()} if isinstance(item, Mapping) else item


def _object(item: Any) -> Mapping[str, Any] | KevError:
    return item if isinstance(item, Mapping) else KevError(f"Must be one object, {{...}}, not {type(item).__name__}")
