"""SHA-256 of files and values. A large file is hashed once, and again only if it has been written since."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

from kev_convert.errors import ModelChangedError
from kev_kernels.home import home

ALWAYS_HASHED_BYTES = 2**22
_BLOCK_BYTES = 2**20


class FileVersion(NamedTuple):
    """A file's status, which any write changes: `cp -p` can keep the modification time, but not the change time."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int

    @classmethod
    def of(cls, file: Path | int) -> Self:
        status = os.stat(file)  # noqa: PTH116  (it may be a descriptor)
        return cls(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def json_sha256(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return descriptor_sha256(file.fileno(), path)


def descriptor_sha256(descriptor: int, path: Path) -> str:
    """The digest of an open file, even if `path` now names another."""
    version = FileVersion.of(descriptor)
    memo = home() / "digests" / "-".join(map(str, version))
    with suppress(OSError, ValueError):
        if re.fullmatch("[0-9a-f]{64}", known := memo.read_text()):
            return known
    digest = hashlib.sha256()
    for offset in range(0, version.size, _BLOCK_BYTES):
        digest.update(os.pread(descriptor, _BLOCK_BYTES, offset))
    if FileVersion.of(descriptor) != version:
        raise ModelChangedError(f"{path} is being written. Try again when it is whole.")
    if version.size > ALWAYS_HASHED_BYTES:
        with suppress(OSError):  # without the memo it is only slower
            memo.parent.mkdir(parents=True, exist_ok=True)
            memo.write_text(digest.hexdigest())
    return digest.hexdigest()
