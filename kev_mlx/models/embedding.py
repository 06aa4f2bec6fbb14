"""The embedding table. A pass needs only a few of its rows, so it stays on disk."""

from threading import Lock
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from kev_convert.embedding import EmbeddingFile
from kev_kernels.tree import Indices

CACHED_ROWS = 8192
PREFETCH_TOKENS = 2048  # a longer request takes so long that its reads do not show


class DiskEmbedding:
    """Prefetched rows wait in memory, so that the MLX thread need not read them. Token t has slot t % CACHED_ROWS."""

    def __init__(self, table: NDArray[Any] | EmbeddingFile) -> None:
        self.table = table
        self._rows = np.zeros((CACHED_ROWS, table.shape[1]), table.dtype)
        self._tokens = np.full(CACHED_ROWS, -1, np.int32)
        self._lock = Lock()

    def __call__(self, tokens: Indices) -> mx.array:
        slots = tokens % CACHED_ROWS
        with self._lock:
            rows, missing = self._rows[slots], self._tokens[slots] != tokens
        if missing.any():
            rows[missing] = self.table[tokens[missing]]
        return mx.array(rows.astype(np.float32, copy=False))

    def prefetch(self, tokens: Indices) -> None:
        """Read the rows of these tokens into memory. Any thread may call this."""
        tokens = tokens[:PREFETCH_TOKENS]
        missing = tokens[self._tokens[tokens % CACHED_ROWS] != tokens]
        if missing.size:
            slots, first = np.unique(missing % CACHED_ROWS, return_index=True)
            rows = self.table[missing[first]]
            with self._lock:
                self._rows[slots], self._tokens[slots] = rows, missing[first]
