"""From a model's name to its files, in a folder or on the Hub."""

import difflib
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from kev_convert.digests import sha256
from kev_convert.errors import CheckpointError
from kev_convert.formats.head import HEAD
from kev_convert.formats.manifest import MANIFEST
from kev_convert.store.releases import DEMO, DEMO_FOLDER, RELEASES, release_name

_MODEL_FILES = ("head.", "kev.", "config.", "adapter_", "model", "tokenizer")
_HUB_ID = re.compile(r"(\w[\w.-]*/\w[\w.-]*)(?:@(\S+))?", re.ASCII)


@dataclass(frozen=True)
class HubId:
    repo: str
    revision: str | None = None

    def __str__(self) -> str:
        return f"{self.repo}@{self.revision}" if self.revision else self.repo


@dataclass(frozen=True)
class Origin:
    """A folder of files. If it mirrors a Hub repository, `fetch` must be asked for a file before it is read."""

    folder: Path
    hub: HubId | None = None  # its revision is a commit
    remote: dict[str, int] = field(default_factory=dict)  # the sizes of the repository's files
    date: datetime | None = None
    stamp: str | None = None  # of a local folder, taken before anything in it was read

    def names(self) -> set[str]:
        return set(self.remote) or {path.name for path in self.folder.iterdir() if path.is_file()}

    def bytes_to_fetch(self, names: Iterable[str]) -> int:
        return sum(self.remote[name] for name in self._absent(names))

    def fetch(self, *names: str) -> Path:
        """The folder, now holding those of these files that the repository has."""
        if self.hub and (absent := self._absent(names)):
            from kev_convert.store.hub import download

            download(self.hub.repo, self.hub.revision, absent)
        return self.folder

    def release_date(self) -> str:
        """The commit's date; else that of `head.pt`; else that of the newest file."""
        times = {path.name: path.stat().st_mtime for path in self.folder.iterdir() if path.is_file()}
        dates = [datetime.fromtimestamp(time, UTC) for time in (times.get(HEAD, 0), max(times.values()))]
        known = (date for date in (self.date, *dates) if date and date.year >= 2000)  # archives often zero their times
        return next((f"{date:%Y-%m-%d}" for date in known), "unknown")

    def _absent(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if name in self.remote and not (self.folder / name).exists()]


def locate(model: str) -> Path | HubId:
    """What a name means, without the network. A folder wins over a short name only if it holds a model."""
    folder = Path(os.path.expanduser(model))  # noqa: PTH111  (Path's own raises for an unknown user)
    short = None if "/" in model else release_name(model)
    holds_model = (folder / HEAD).exists() or (folder / MANIFEST).exists()
    if model and folder.is_dir() and (holds_model or not (short or model == DEMO)):
        return folder.resolve()
    if model == DEMO:
        return DEMO_FOLDER
    if short:
        return HubId(RELEASES[short].repo, model.partition("@")[2] or RELEASES[short].revision)
    if folder.is_file():
        raise CheckpointError(f"{model} is a file. Name the folder that holds the model.")
    if match := _HUB_ID.fullmatch(model):
        return HubId(match[1], match[2])
    close = difflib.get_close_matches(model.lower().removeprefix("kev-"), [*RELEASES, DEMO], n=1)
    raise CheckpointError(
        f"There is no model or folder named {model!r}. {f'Did you mean {close[0]}? ' if close else ''}"
        f"Give a release ({', '.join(RELEASES)}), a Hub id (owner/name[@revision]) or a folder."
    )


def stamp(folder: Path) -> str:
    """A cheap value that changes whenever a model file does. The head is hashed too, in case the clock is coarse."""
    parts = [sha256(folder / name) for name in (HEAD, MANIFEST) if (folder / name).is_file()]
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_MODEL_FILES) and path.is_file():
            status = path.stat()
            parts.append(f"{path.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()


def open_origin(location: Path | HubId) -> Origin:
    if isinstance(location, HubId):
        from kev_convert.store.hub import open_repository

        folder, sizes, date = open_repository(location.repo, location.revision)
        return Origin(folder, HubId(location.repo, folder.name), sizes, date)
    if not location.is_dir():
        raise CheckpointError(f"There is no folder {location}.")
    return Origin(location, stamp=stamp(location))
