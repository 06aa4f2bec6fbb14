"""Reads a model's small files, with errors that say what is wrong with one."""

import json
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from kev_convert.errors import CheckpointError

T = TypeVar("T")
_LFS_POINTER = b"version https://git-lfs"


def require(path: Path) -> Path:
    if not path.is_file():
        raise CheckpointError(f"{path} is missing. Copy or download the model's folder again, whole.")
    return path


def damaged(path: Path, reason: object) -> CheckpointError:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            return CheckpointError(f"{path} is a Git LFS pointer, not the file. Run `git lfs pull` in its folder.")
    return CheckpointError(f"{path} is damaged ({reason}). Delete it, then copy or download it again.")


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(require(path).read_text(encoding="utf-8-sig"))
    except ValueError as error:
        raise damaged(path, f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise damaged(path, "not a JSON object")
    return value


def read_versioned(path: Path, newest: int, remedy: str) -> dict[str, Any]:
    """A JSON object whose `format_version` is at most `newest`. `remedy` tells how to make a newer one readable."""
    saved = read_json(path)
    if type(version := saved.get("format_version")) is not int or version < 1:
        raise damaged(path, f"format_version is {version!r}")
    if version > newest:
        raise CheckpointError(
            f"{path.parent} is in format {version}, and this kev-mlx reads up to format {newest}. "
            f"Upgrade kev-mlx, or {remedy}."
        )
    return saved


def validated(schema: TypeAdapter[T], saved: Any, path: Path) -> T:
    try:
        return schema.validate_python(saved)
    except ValidationError as error:
        fault = error.errors()[0]
        raise damaged(path, f"{'.'.join(map(str, fault['loc']))}: {fault['msg']}") from None
