"""Python values as the JSON values that Kev reads."""

import re
from collections.abc import Mapping, Sequence, Set
from datetime import date
from operator import is_
from typing import Annotated, Any

import numpy as np
from pydantic import AfterValidator, TypeAdapter
from pydantic_core import PydanticCustomError, to_jsonable_python

MAX_DEPTH = 32
SURROGATE = re.compile("[\ud800-\udfff]")
_ANY = TypeAdapter[Any](Any)


def as_json(value: Any, depth: int = 0) -> Any:
    """`value` in plain JSON types. A container that is plain already is not copied."""
    kind = type(value)
    if kind is str:
        # JavaScript cuts text in the middle of an emoji. Its own encoder writes U+FFFD for the half that is left.
        return value if value.isascii() else SURROGATE.sub("\ufffd", value)
    if isinstance(value, float | date) and value != value:  # pandas' NaT is a date
        raise PydanticCustomError("finite_number", "NaN is not a value that Kev can read. Write a blank as null (None)")
    if value is None or kind in (bool, int, float):
        return value
    if kind not in (list, dict):
        return as_json(_convert_one_level(value), depth)
    if depth == MAX_DEPTH:
        raise PydanticCustomError("too_deep", f"Nested deeper than the limit of {MAX_DEPTH} levels")
    if kind is list:
        items = [as_json(item, depth + 1) for item in value]
        return value if all(map(is_, items, value)) else items
    keys, items = [str(as_json(key)) for key in value], [as_json(item, depth + 1) for item in value.values()]
    unchanged = all(map(is_, keys, value)) and all(map(is_, items, value.values()))
    return value if unchanged else dict(zip(keys, items, strict=True))


def _convert_one_level(value: Any) -> Any:
    """Convert one level. Models, dataclasses, enums and dates come out as the TypeSafe SDK would send them."""
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, Sequence) and not isinstance(value, str | bytes | bytearray):
        return list(value)
    _refuse_sets_and_bytes(_ANY.dump_python(value))  # this opens models and dataclasses, and converts nothing in them
    return to_jsonable_python(value, fallback=_from_numpy)


def _refuse_sets_and_bytes(value: Any) -> None:
    """A set has no order, and bytes have no encoding. Pydantic would guess at both."""
    if isinstance(value, Set | bytes | bytearray):
        raise _unreadable(value)
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _refuse_sets_and_bytes(item)


def _from_numpy(value: Any) -> Any:
    if isinstance(value, np.floating):
        return float(str(value))  # float32's 0.1 stays 0.1
    if isinstance(value, np.datetime64):
        return _from_numpy(np.float64("nan")) if np.isnat(value) else np.datetime_as_string(value, "auto").item()
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return list(value) if value.ndim else value[()]
    raise _unreadable(value)


def _unreadable(value: Any) -> PydanticCustomError:
    return PydanticCustomError("unsupported", f"Kev reads text and JSON values, not {type(value).__name__} objects")


Json = Annotated[Any, AfterValidator(as_json)]
