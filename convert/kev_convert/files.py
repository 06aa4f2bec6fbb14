"""Small files read with clear errors, and folders that appear whole or not at all."""

import hashlib
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock

from kev_convert.errors import CheckpointError

_LFS_POINTER = b"version https://git-lfs"


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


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


def write_json(path: Path, value: object) -> None:
    """Write a file or replace it, in one step."""
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")
        _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def require_vacant(out: Path) -> None:
    """Refuse a destination that holds anything. An empty folder is vacant."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} already exists, and nothing is ever overwritten. Name a new folder.")
    if out.resolve() == Path.cwd():
        raise CheckpointError(f"{out} is the current folder. Name a new folder inside it.")


@contextmanager
def new_folder(out: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` by one rename if the block ends well."""
    if not replace:
        require_vacant(out)
    out = out.resolve()
    try:
        with _workspace(out) as workspace:
            draft = workspace / "new"
            draft.mkdir()
            yield draft
            for path in [*draft.rglob("*"), draft]:
                _sync(path)
            if replace and out.exists():
                out.rename(workspace / "old")
            require_vacant(out)
            draft.rename(out)  # fails if a rival has filled `out` since the line above
    except OSError as error:
        raise CheckpointError(f"Could not write {out}, so nothing was saved: {error}") from error


def remove_folder(folder: Path) -> None:
    """Move it aside first, so that an interrupted removal leaves no part of a model in place."""
    with _workspace(folder) as workspace:
        folder.rename(workspace / "old")


def clear_abandoned(parent: Path) -> None:
    """Delete the drafts that killed writers left in a folder. A live writer holds its draft's lock."""
    for lock in parent.glob(".*.partial/kev.lock"):
        with suppress(OSError), FileLock(lock, timeout=0):
            shutil.rmtree(lock.parent)


@contextmanager
def _workspace(out: Path) -> Iterator[Path]:
    out.parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(out.parent)
    workspace = Path(tempfile.mkdtemp(prefix=f".{out.name}.", suffix=".partial", dir=out.parent))
    try:
        with FileLock(workspace / "taking.lock"):
            (workspace / "taking.lock").rename(workspace / "kev.lock")  # so that it is never seen unheld
            yield workspace
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
