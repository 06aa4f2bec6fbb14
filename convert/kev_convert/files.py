"""Safe writing: a file or folder appears whole or not at all, and replaces only what it should."""

import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from typing import BinaryIO, Self

from filelock import FileLock

from kev_convert.errors import CheckpointError, KevError


@dataclass(frozen=True)
class ResultKind:
    name: str  # as in "it is not a saved run"
    matches: Callable[[BinaryIO], bool]

    @classmethod
    def json(cls, name: str, *keys: str) -> Self:
        """A JSON object that has all of these keys."""

        def matches(file: BinaryIO) -> bool:
            return file.read(1) == b"{" and set(keys) <= json.loads(b"{" + file.read()).keys()

        return cls(name, matches)

    @classmethod
    def marked(cls, name: str, marker: bytes) -> Self:
        """A file that has this marker near its start."""
        return cls(name, lambda file: marker in file.read(4096))


@dataclass(frozen=True)
class ResultFile:
    """Where a result will go. Make it before the work, so that a wrong path is refused at once."""

    path: Path
    kind: ResultKind
    sources: Sequence[Path] = ()  # the inputs that the result quotes

    def __post_init__(self) -> None:
        self._require_replaceable()

    def write(self, content: bytes | str) -> None:
        """Replace the file. If this fails, an earlier result is still whole."""
        data = content.encode() if isinstance(content, str) else content
        self._require_replaceable()
        try:
            with self.path.open("ab") if self._is_stream else new_file(self.path, self.sources) as file:
                file.write(data)
        except OSError as error:
            raise KevError(f"Could not write {self.path}, so it is as it was: {error.strerror or error}.") from error

    @property
    def _is_stream(self) -> bool:
        """Whether it is a pipe or a device. /dev/stdout must not be replaced even when it leads to a file."""
        return self.path.parent in (Path("/dev"), Path("/dev/fd")) or self.path.is_fifo()

    def _require_replaceable(self) -> None:
        if self._is_stream:
            return
        path, folder = self.path, self.path.resolve().parent
        if not folder.is_dir():
            raise KevError(f"Cannot write {path}: there is no folder {folder}.")
        if path.is_dir() or not all(os.access(place, os.W_OK) for place in (folder, path) if place.exists()):
            raise KevError(f"Cannot write {path}: it is a folder, or read-only.")
        if not path.exists():
            return
        for source in self.sources:
            if source.exists() and path.samefile(source):
                raise KevError(f"Writing {path} would overwrite {source}. Name another file.")
        with path.open("rb") as file, suppress(ValueError):
            if path.stat().st_size == 0 or self.kind.matches(file):
                return
        raise KevError(f"{path} already exists and is not {self.kind.name}, so it is kept. Name another file.")


@contextmanager
def new_file(path: Path, sources: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Yield a file that replaces `path` by one rename if the block ends well."""
    path = path.resolve()
    with _workspace(path) as workspace:
        draft = workspace / "draft"
        with draft.open("wb") as file:
            yield file
        restrict(draft, [*sources, path])
        _sync(draft)
        draft.replace(path)


def write_json(path: Path, value: object, sources: Iterable[Path] = ()) -> None:
    with new_file(path, sources) as file:
        file.write(json.dumps(value, indent=2).encode() + b"\n")


def restrict(path: Path, sources: Iterable[Path]) -> None:
    """Take away the group's and others' access to `path` where they cannot read all of its sources."""
    own = path.stat()
    mode = own.st_mode
    for source in (source.stat() for source in sources if source.exists()):
        others = source.st_mode & 0o004
        group = source.st_mode & 0o040 if source.st_gid == own.st_gid else others
        mode &= ~((0 if group else 0o070) | (0 if others else 0o007))
    if mode != own.st_mode:
        with suppress(PermissionError):  # a FAT disk has no modes to set
            path.chmod(mode)


def require_apart(outputs: Mapping[str, str | Path | None]) -> None:
    """Refuse outputs, given by option, of which one is another or lies inside it."""
    paths = {option: Path(path).resolve() for option, path in outputs.items() if path}
    for inner, outer in permutations(paths, 2):
        if paths[inner].is_relative_to(paths[outer]):
            cause = "they name the same file" if paths[inner] == paths[outer] else "it lies inside that folder"
            raise KevError(f"{inner} would overwrite {outer}: {cause}. Name another place.")


def require_vacant(out: Path) -> None:
    """Refuse a destination that holds anything. An empty folder is vacant."""
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise CheckpointError(f"{out} already exists, and nothing is ever overwritten. Name a new folder.")
    if out.resolve() == Path.cwd():
        raise CheckpointError(f"{out} is the current folder. Name a new folder inside it.")


@contextmanager
def new_folder(out: Path, sources: Iterable[Path] = (), *, replace: bool = False) -> Iterator[Path]:
    """Yield an empty folder, which becomes `out` by one rename if the block ends well."""
    if not replace:
        require_vacant(out)
    out = out.resolve()
    try:
        with _workspace(out) as workspace:
            draft = workspace / "new"
            draft.mkdir()
            yield draft
            sources = [*sources, out]
            for path in [*draft.rglob("*"), draft]:
                restrict(path, sources)
                _sync(path)
            if replace and out.exists():
                out.rename(workspace / "old")
            require_vacant(out)
            draft.rename(out)  # fails if another writer has filled `out` since the line above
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
    """A hidden, locked folder beside `out`, deleted afterwards."""
    out.parent.mkdir(parents=True, exist_ok=True)
    clear_abandoned(out.parent)
    workspace = Path(tempfile.mkdtemp(prefix=f".{out.name[:50]}.", suffix=".partial", dir=out.parent))
    try:
        with FileLock(workspace / "taking.lock"):
            (workspace / "taking.lock").rename(workspace / "kev.lock")  # `clear_abandoned` must never see it unlocked
            yield workspace
        with suppress(OSError):  # the rename is done, and not every file system can sync a folder
            _sync(out.parent)
    finally:
        shutil.rmtree(workspace, ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
