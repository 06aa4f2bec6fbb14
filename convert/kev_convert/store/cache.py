"""Converted models under KEV_MLX_HOME: one folder per source, holding one conversion per precision."""

import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from kev_convert.console import say
from kev_convert.errors import CheckpointError
from kev_convert.files import clear_abandoned, remove_folder, write_json
from kev_convert.formats.reading import read_json
from kev_convert.store.origin import HubId, locate, stamp
from kev_kernels.home import home

PUBLISHED = "published"  # in place of a precision: a model that the Hub held already converted
_RECORD = "cached.json"


@dataclass(frozen=True)
class CacheKey:
    """Everything that determines a conversion, except its precision."""

    location: Path | HubId
    base: Path | None = None
    lora_scale: float = 1.0

    def entry(self, variant: object) -> Path:
        name = self.location.name if isinstance(self.location, Path) else self.location.repo
        digest = hashlib.sha256(os.fsencode(f"{self.location}\0{self.base}\0{self.lora_scale}")).hexdigest()
        return (
            home() / "models" / f"{re.sub(r'[^A-Za-z0-9.]+', '-', name).strip('.')[:60]}-{digest[:16]}" / str(variant)
        )


@dataclass(frozen=True)
class CacheEntry:
    """One conversion in the cache."""

    folder: Path
    model: str
    key: CacheKey
    stamps: dict[str, str]

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self.folder.iterdir())

    @property
    def is_current(self) -> bool:
        """False if a source folder has changed since the conversion. One that was deleted does not count."""
        return all(stamp(Path(folder)) == old for folder, old in self.stamps.items() if Path(folder).is_dir())

    def remove(self) -> None:
        with locked(self.folder):
            remove_folder(self.folder)


def write_record(folder: Path, model: str, key: CacheKey, stamps: dict[str, str]) -> None:
    location = key.location
    record = {
        "model": model,
        "location": str(location) if isinstance(location, Path) else [location.repo, location.revision],
        "base": key.base and str(key.base),
        "lora_scale": key.lora_scale,
        "stamps": stamps,
    }
    write_json(folder / _RECORD, record)


def read_entry(folder: Path) -> CacheEntry | None:
    try:
        record = read_json(folder / _RECORD)
        location = Path(record["location"]) if isinstance(record["location"], str) else HubId(*record["location"])
        key = CacheKey(location, record["base"] and Path(record["base"]), record["lora_scale"])
        return CacheEntry(folder, record["model"], key, record["stamps"])
    except (CheckpointError, KeyError, TypeError):
        return None


def cached_entries() -> list[CacheEntry]:
    return [entry for folder in sorted(home().glob("models/*/[!.]*/")) if (entry := read_entry(folder))]


def entries_of(model: str) -> list[CacheEntry]:
    """Every conversion of a model, even if its folder has been deleted since."""
    locations: list[Path | HubId] = [Path(model).expanduser().resolve()]
    with suppress(CheckpointError):
        locations.append(locate(model))
    entries = cached_entries()
    return [e for e in entries if e.key.location in locations] or [e for e in entries if e.model == model]


def clear_interrupted() -> None:
    """Delete the drafts of killed conversions."""
    for folder in home().glob("models/*/"):
        clear_abandoned(folder)


@contextmanager
def locked(entry: Path) -> Iterator[None]:
    """Lock all the conversions of one source. A process that had to wait then finds the other's result."""
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(entry.parent / ".lock")
        try:
            lock.acquire(timeout=0)
        except Timeout:
            say("Waiting for another conversion of this model")
            lock.acquire()
    except OSError as error:
        raise CheckpointError(f"Cannot write in {home()} ({error}). Set KEV_MLX_HOME to another folder.") from None
    try:
        yield
    finally:
        lock.release()
