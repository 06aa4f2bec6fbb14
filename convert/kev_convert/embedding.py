"""The embedding table, left on disk because a pass needs only a few of its rows."""

import ctypes
import os
import tempfile
import weakref
from pathlib import Path

import numpy as np

from kev_convert.digests import FileVersion, descriptor_sha256
from kev_convert.errors import ModelChangedError
from kev_convert.formats.tensors import Array, StoredTensor, row_blocks
from kev_kernels.home import home

_libc = ctypes.CDLL(None)
_AT_FDCWD = -2  # in macOS's fcntl.h


class EmbeddingFile:
    """`table[tokens]` gives rows of the model that was opened, or raises `ModelChangedError`.

    The file stays open, so renaming or deleting it changes nothing. It is read and not memory-mapped: if it were
    overwritten in place, a mapping would give another model's rows, or kill the process with SIGBUS.
    """

    def __init__(self, tensor: StoredTensor, digest: str) -> None:
        self.shape, self.dtype = tensor.shape, tensor.dtype
        self._tensor, self._digest = tensor, digest
        self._descriptor = os.open(tensor.path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor).atexit = False  # an atexit handler may still read it
        self._verified = FileVersion.of(self._descriptor)  # the last version known to hold this model
        self._replaced: FileVersion | None = None  # the last one known not to
        self._copy: Array | None = None
        if descriptor_sha256(self._descriptor, tensor.path) != digest:
            raise self._changed()

    def __getitem__(self, tokens: Array) -> Array:
        """[T] -> [T, H], in the stored type."""
        if self._copy is not None:
            return np.asarray(self._copy[tokens])
        distinct, places = np.unique(tokens, return_inverse=True)
        if not ((distinct >= 0) & (distinct < self.shape[0])).all():
            raise IndexError(f"a token is outside the table's {self.shape[0]} rows")
        return self._read([slice(row, row + 1) for row in distinct.tolist()])[places]

    def __array__(self, dtype: np.dtype[np.generic] | None = None, copy: bool | None = None) -> Array:
        return np.concatenate([self._read([rows]) for rows in row_blocks(self.shape)], dtype=dtype)

    def detach(self) -> None:
        """Switch to a private copy, which survives the file being overwritten. Other threads may go on reading."""
        if self._copy is not None:
            return
        home().mkdir(parents=True, exist_ok=True)
        if (clone := self._clone()) is not None:
            self._verified_version()  # the file was not overwritten before it was cloned
            self._copy = clone
            return
        with tempfile.TemporaryFile(dir=home()) as file:
            file.writelines(self._read([rows]).view(np.uint8).data for rows in row_blocks(self.shape))
            file.flush()
            self._copy = np.memmap(file, self.dtype, "r", shape=self.shape)

    def _clone(self) -> Array | None:
        """On APFS, a copy that shares the file's blocks, and so takes no time and no disk. Elsewhere, None."""
        if not hasattr(_libc, "fclonefileat"):
            return None
        with tempfile.TemporaryDirectory(dir=home().absolute()) as folder:
            path = Path(folder, "clone")
            if _libc.fclonefileat(self._descriptor, _AT_FDCWD, os.fsencode(path), 0) != 0:  # as on another volume
                return None
            if path.stat().st_size != self._verified.size:
                raise self._changed()
            return np.memmap(path, self.dtype, "r", self._tensor.offset, self.shape)

    def _read(self, ranges: list[slice]) -> Array:
        size, offset = self.shape[1] * self.dtype.itemsize, self._tensor.offset
        while True:
            version = self._verified_version()
            parts = [os.pread(self._descriptor, (r.stop - r.start) * size, offset + r.start * size) for r in ranges]
            if FileVersion.of(self._descriptor) == version:
                return np.frombuffer(b"".join(parts), self.dtype).reshape(-1, self.shape[1])

    def _verified_version(self) -> FileVersion:
        version, verified = FileVersion.of(self._descriptor), self._verified
        if version == verified:
            return version
        if version == self._replaced or version.size != verified.size:
            raise self._changed()
        # Deleting a file, or a new mode or link, also changes its version. Unless it was deleted, the content decides.
        same_time = version.modified_ns == verified.modified_ns and self._replaced is None
        deleted = same_time and os.fstat(self._descriptor).st_nlink == 0
        if not deleted and descriptor_sha256(self._descriptor, self._tensor.path) != self._digest:
            self._replaced = version
            raise self._changed()
        self._verified = version
        return version

    def _changed(self) -> ModelChangedError:
        return ModelChangedError(f"{self._tensor.path} was overwritten while it was in use. Load the model again.")
