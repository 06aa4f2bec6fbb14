"""From a model's name to its files, in a folder or on the Hub."""

import difflib
import hashlib
import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING

from kev_convert.digests import sha256
from kev_convert.errors import CheckpointError, ModelChangedError
from kev_convert.formats.head import HEAD
from kev_convert.formats.manifest import MANIFEST
from kev_convert.formats.reading import read_json
from kev_convert.store.releases import DEMO, DEMO_FOLDER, RELEASES, release_name

if TYPE_CHECKING:
    from kev_convert.store.hub import Repository

FIT = "fit.json"  # marks a folder that `kev-mlx fit` wrote
_MODEL_FILES = ("head.", "kev.", "fit.", "config.", "adapter_", "model", "tokenizer")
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
    repository: "Repository | None" = None
    stamp: str | None = None  # of a local folder, taken before anything in it was read

    def __str__(self) -> str:
        return str(self.hub or self.folder)

    @property
    def hub(self) -> HubId | None:
        return self.repository and HubId(self.repository.repo, self.repository.commit)

    def names(self) -> set[str]:
        listed = self.repository and set(self.repository.files)
        return listed or {path.name for path in self.folder.iterdir() if path.is_file()}

    def bytes_to_fetch(self, names: Iterable[str]) -> int:
        if self.repository is None:
            return 0
        return sum(
            self.repository.size(name) for name in self.names() & set(names) if not (self.folder / name).exists()
        )

    def fetch(self, *names: str) -> Path:
        """The folder, now holding those of these files that exist. Raises if the Hub cannot say whether one does."""
        if self.repository:
            for name in names:
                self.repository.fetch(name)
        return self.folder

    def require_unchanged(self) -> None:
        if self.stamp and stamp(self.folder) != self.stamp:
            raise ModelChangedError(f"{self.folder} changed while it was being read. Try again when it is whole.")

    def release_date(self) -> str:
        """The commit's date; else that of `head.pt`; else that of the newest file."""
        times = {path.name: path.stat().st_mtime for path in self.folder.iterdir() if path.is_file()}
        dates = [datetime.fromtimestamp(time, UTC) for time in (times.get(HEAD, 0), max(times.values()))]
        commit = self.repository and self.repository.date
        known = (date for date in (commit, *dates) if date and date.year >= 2000)  # archives often zero their times
        return next((f"{date:%Y-%m-%d}" for date in known), "unknown")


def locate(model: str) -> Path | HubId:
    """The folder or Hub id that a name means, found offline. A folder beats a short name only if it holds a model."""
    folder = Path(os.path.expanduser(model))  # noqa: PTH111  (Path's own raises for an unknown user)
    short = None if "/" in model else release_name(model)
    holds_model = any((folder / name).exists() for name in (HEAD, MANIFEST, FIT))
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


def fitted_folder(model: str) -> Path | None:
    """The folder that `model` names, if `kev-mlx fit` wrote it."""
    location = locate(model)
    return location if isinstance(location, Path) and (location / FIT).exists() else None


def refuse_fitted(model: str) -> None:
    if folder := fitted_folder(model):
        parent = read_json(folder / FIT).get("parent")
        source = parent.get("source") if isinstance(parent, dict) else None
        raise CheckpointError(
            f"{model} is a fit, which holds no weights. Give this command its parent, {source}, "
            "and run `kev-mlx fit` on any new model that it makes."
        )


def stamp(folder: Path) -> str:
    """A cheap value that changes whenever a model file does. The head is hashed too, in case the clock is coarse."""
    parts = [sha256(folder / name) for name in (HEAD, MANIFEST, FIT) if (folder / name).is_file()]
    for path in sorted(folder.iterdir()):
        if path.name.startswith(_MODEL_FILES) and path.is_file():
            status = path.stat()
            parts.append(f"{path.name} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}")
    return hashlib.sha256(os.fsencode("\n".join(parts))).hexdigest()


def open_origin(location: Path | HubId) -> Origin:
    if isinstance(location, HubId):
        from kev_convert.store.hub import open_repository

        repository = open_repository(location.repo, location.revision)
        return Origin(repository.folder, repository)
    if not location.is_dir():
        raise CheckpointError(f"There is no folder {location}.")
    return Origin(location, stamp=stamp(location))
