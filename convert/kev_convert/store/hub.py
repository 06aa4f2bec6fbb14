"""The Hugging Face Hub. Imported only when a model is not here yet."""

from contextlib import suppress
from datetime import datetime
from pathlib import Path

from huggingface_hub import HfApi, constants, hf_hub_download, try_to_load_from_cache
from huggingface_hub.errors import GatedRepoError, HFValidationError, RepositoryNotFoundError, RevisionNotFoundError

from kev_convert.console import say
from kev_convert.errors import CheckpointError
from kev_convert.formats.config import CONFIG
from kev_convert.formats.head import HEAD
from kev_convert.formats.manifest import MANIFEST

TIMEOUT_SECONDS = 10.0


def open_repository(repo: str, revision: str | None) -> tuple[Path, dict[str, int], datetime | None]:
    """List a repository; failing that, use what the Hub's cache holds of it."""
    try:
        info = HfApi().model_info(repo, revision=revision, timeout=TIMEOUT_SECONDS, files_metadata=True)
        if not (info.sha and info.sha.isalnum()):
            raise ValueError("its answer names no commit")
    except Exception as error:  # the client passes on the errors of its transport, its parser and the server
        folder = _cached_snapshot(repo, revision)
        if folder is None:
            raise CheckpointError(_explain(repo, revision, error)) from None
        say(f"The Hub did not list {repo}; using the files downloaded earlier.")
        return folder, {}, None
    sizes = {file.rfilename: file.size or 0 for file in info.siblings or [] if "/" not in file.rfilename}
    if not sizes:
        raise CheckpointError(f"{repo} is an empty repository.")
    cache = Path(constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    if revision != info.sha:  # files are fetched by commit, so the client would not note what the branch means
        reference = cache / "refs" / (revision or "main")
        with suppress(OSError):
            reference.parent.mkdir(parents=True, exist_ok=True)
            reference.write_text(info.sha)
    return cache / "snapshots" / info.sha, sizes, info.last_modified


def download(repo: str, revision: str | None, names: list[str]) -> None:
    for name in names:
        try:
            hf_hub_download(repo, name, revision=revision)
        except GatedRepoError as error:
            raise CheckpointError(_explain(repo, revision, error)) from None
        except Exception as error:
            raise CheckpointError(
                f"Could not download {name} of {repo} ({_reason(error)}). "
                "Check the connection and the disk, and run the command again: finished files are kept."
            ) from None


def _cached_snapshot(repo: str, revision: str | None) -> Path | None:
    for name in (HEAD, MANIFEST, CONFIG):
        try:
            path = try_to_load_from_cache(repo, name, revision=revision)
        except HFValidationError:
            return None
        if isinstance(path, str):
            return Path(path).parent
    return None


def _explain(repo: str, revision: str | None, error: Exception) -> str:
    if isinstance(error, GatedRepoError):
        return f"{repo} is gated. Accept its terms on the Hub, then set HF_TOKEN."
    if isinstance(error, RevisionNotFoundError):
        return f"{repo} has no revision {revision!r} on the Hub. Check the tag or commit."
    if isinstance(error, RepositoryNotFoundError | HFValidationError):
        return (
            f"{repo} is neither a folder here nor a repository on the Hub. Check the spelling "
            "(`kev-mlx models` lists the releases), or set HF_TOKEN if it is private."
        )
    return (
        f"{repo} is not on this machine, and the Hub at {constants.ENDPOINT} cannot be reached ({_reason(error)}). "
        "Check the connection, HF_ENDPOINT and HF_HUB_OFFLINE, or name a folder that holds the model. "
        "`--model demo` needs no download; it is a toy for trying the commands, not Kev."
    )


def _reason(error: Exception) -> str:
    return str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
