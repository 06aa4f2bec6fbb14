"""The Hugging Face Hub, through its own client. Imported only when a model is not here yet."""

import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import partial
from pathlib import Path
from typing import NamedTuple, TypeVar

import huggingface_hub as client
from filelock import FileLock
from huggingface_hub import constants, errors
from huggingface_hub.hf_api import RepoSibling
from huggingface_hub.utils import parse_ratelimit_headers  # type: ignore[attr-defined]

from kev_convert.console import say
from kev_convert.digests import sha256
from kev_convert.errors import CheckpointError
from kev_convert.store.budget import gigabytes

TIMEOUT_SECONDS = 10.0
RETRY_SECONDS = (1, 2, 4, 8)
LONGEST_WAIT_SECONDS = 301  # the Hub's rate limits start afresh every five minutes
_SERVER_ERRORS = (500, 502, 503, 504)
T = TypeVar("T")


class Repository(NamedTuple):
    """One commit of a repository, and its folder in the client's cache."""

    repo: str
    commit: str
    files: dict[str, RepoSibling]
    date: datetime | None = None
    failure: str | None = None  # why it could not be listed; then only the cached files are known

    @property
    def folder(self) -> Path:
        return _cache(self.repo) / "snapshots" / self.commit

    def size(self, name: str) -> int:
        if (size := self.files[name].size) is None:  # some mirrors list only names
            url = client.hf_hub_url(self.repo, name, revision=self.commit)
            size = self._call(name, partial(client.get_hf_file_metadata, url, retry_on_errors=True)).size
        return size or 0

    def fetch(self, name: str) -> None:
        """Download a file if the repository has it, unless an undamaged copy is here."""
        path, listed = self.folder / name, self.files.get(name)
        if self.failure and not path.exists():
            raise CheckpointError(f"{name} of {self.repo} has not been downloaded. {self.failure}")
        if listed is None:
            return
        download = partial(client.hf_hub_download, self.repo, name, revision=self.commit)
        if not path.exists():
            if path.suffix == ".safetensors":  # the client's own bar shows only in a terminal
                say(f"Downloading {name} of {self.repo} ({gigabytes(self.size(name))})")
            self._call(name, download)
        if listed.lfs and sha256(path) != listed.lfs.sha256:  # the client checks only the length
            say(f"{path} is damaged, so it is being downloaded again.")
            self._call(name, partial(download, force_download=True))
            if sha256(path) != listed.lfs.sha256:
                raise CheckpointError(f"{name} of {self.repo} arrives damaged. Check HF_ENDPOINT, and any proxy.")

    def _call(self, name: str, call: Callable[[], T]) -> T:
        try:
            return _retrying(call, _SERVER_ERRORS)  # for a file, the client itself retries a 429
        except Exception as error:
            raise CheckpointError(
                f"Could not download {name} of {self.repo}. {_explain(self.repo, self.commit, error)} "
                "The same command continues, and finished files are kept."
            ) from None


def open_repository(repo: str, revision: str | None) -> Repository:
    """List a repository; failing that, use what the client's cache holds of it."""
    _clear_abandoned_downloads(repo)
    listing = partial(client.HfApi().model_info, repo, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True)
    try:
        info = _retrying(listing, (408, 429, *_SERVER_ERRORS))
        if not (info.sha and info.sha.isalnum()):
            raise ValueError("its answer names no commit")
    except Exception as error:  # the client passes on the errors of its transport, its parser and the server
        reference, failure = _reference(repo, revision), _explain(repo, revision, error)
        commit = reference.read_text().strip() if reference.is_file() else revision or "main"
        cached = Repository(repo, commit, {}, failure=failure)
        if not cached.folder.is_dir():
            raise CheckpointError(f"{repo} is not on this machine. {failure}") from None
        say(f"The Hub did not list {repo}; using the files downloaded earlier.")
        return cached
    files = {file.rfilename: file for file in info.siblings or [] if "/" not in file.rfilename}
    if not files:
        raise CheckpointError(f"{repo} is an empty repository.")
    if revision != info.sha:  # files are fetched by commit, so the client would not note what the branch means
        with suppress(OSError):
            _reference(repo, revision).parent.mkdir(parents=True, exist_ok=True)
            _reference(repo, revision).write_text(info.sha)
    return Repository(repo, info.sha, files, info.last_modified)


def cached_folder(repo: str, commit: str) -> Path:
    return Repository(repo, commit, {}).folder


def _cache(repo: str) -> Path:
    return Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"


def _reference(repo: str, revision: str | None) -> Path:
    return _cache(repo) / "refs" / (revision or "main")


def _clear_abandoned_downloads(repo: str) -> None:
    """A killed client leaves `ETAG.RANDOM.incomplete`, which it never resumes. A live one holds the ETAG's lock."""
    cache = _cache(repo)
    for path in cache.glob("blobs/*.*.incomplete"):
        lock = cache.parent / ".locks" / cache.name / f"{path.name.rsplit('.', 2)[0]}.lock"
        with suppress(OSError), FileLock(lock, timeout=0):
            path.unlink()


def _retrying(call: Callable[[], T], statuses: tuple[int, ...]) -> T:
    for backoff in RETRY_SECONDS:
        try:
            return call()
        except errors.HfHubHTTPError as error:
            status, asked = error.response.status_code, _wait_asked(error.response.headers)
            if status not in statuses or asked > LONGEST_WAIT_SECONDS:
                raise
            say(f"The Hub answered {status}. Trying again in {asked or backoff} s.")
            time.sleep(asked or backoff)
    return call()


def _wait_asked(headers: Mapping[str, str]) -> int:
    if (limit := parse_ratelimit_headers(headers)) and not limit.remaining:
        return limit.reset_in_seconds + 1
    return int(after) if (after := headers.get("Retry-After", "")).isdigit() else 0


def _explain(repo: str, revision: str | None, error: BaseException) -> str:
    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    hub, reason = f"The Hub at {constants.ENDPOINT}", str(error).strip().partition("\n")[0].rstrip(".")
    if isinstance(error, errors.GatedRepoError):
        return "It is gated. Accept its terms on the Hub, then set HF_TOKEN."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"It has no revision {revision!r} on the Hub. Check the tag or commit."
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
        return (
            "The Hub has no such repository. Check the spelling (`kev-mlx models` lists the releases), "
            "or set HF_TOKEN if it is private."
        )
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        advice = {
            401: "it rejects your token, or wants one. Renew or unset HF_TOKEN, or run `hf auth login`",
            403: f"access is forbidden. Check that HF_TOKEN may read {repo}, and any proxy",
            404: "it does not have this. Check the name, and HF_ENDPOINT",
            429: "too many requests. Wait a few minutes; HF_TOKEN raises the limit",
        }.get(status, "it is failing. Try again later" if status >= 500 else reason)
        return f"{hub} answered {status}: {advice}."
    if isinstance(error, errors.OfflineModeIsEnabled):
        return "HF_HUB_OFFLINE is set, so the Hub was not asked."
    if isinstance(error, OSError) and error.errno:  # the transport's errors are not OSErrors
        return f"Cannot write in {constants.HF_HUB_CACHE} ({error.strerror}). Free some space, or set HF_HOME."
    return (
        f"{hub} cannot be reached ({reason or type(error).__name__}). Check the connection and HF_ENDPOINT, or name "
        "a folder that holds the model. `--model demo` needs no download; it is a toy for trying the commands, not Kev."
    )
