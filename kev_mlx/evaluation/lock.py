"""A note that a checkpoint has read a test file, so that nobody picks the best of many tries by accident."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from kev_kernels.home import home
from kev_mlx.clients.client import Client
from kev_mlx.errors import KevError
from kev_mlx.records.dataset import Dataset
from kev_mlx.records.record import digest


class ReadLock:
    """Records a checkpoint's read of a test. It goes by content, so renaming or resaving the file changes nothing."""

    def __init__(self, client: Client, dataset: Dataset) -> None:
        self._model, self._data = client.name, dataset.name
        requests = sorted(record.digest for record in dataset)
        self.path = home() / "test-reads" / f"{digest([client.checkpoint, requests])}.json"

    def require_unread(self) -> None:
        if self.path.exists():
            raise self._refusal()

    @contextmanager
    def record_read(self) -> Iterator[None]:
        """Note the read, and take the note back if the block fails. Of two runs that overlap, only one enters."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            self.path.touch(exist_ok=False)
        except FileExistsError:
            raise self._refusal() from None
        try:
            note = {"model": self._model, "data": self._data, "time": datetime.now(UTC).isoformat()}
            self.path.write_text(json.dumps(note), encoding="utf-8")
            yield
        except BaseException:
            self.path.unlink()
            raise

    def _refusal(self) -> KevError:
        return KevError(
            f"{self._model} has already read this test file, and --locked allows one read. "
            f"Tune on other data. The read is recorded in {self.path}."
        )
