"""Errors that say what is wrong with one of a model's files."""

import json
from pathlib import Path
from typing import Any

from kev_convert.errors import CheckpointError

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
