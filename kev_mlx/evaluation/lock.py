"""A note that a checkpoint has read a test file, so that nobody picks the best of many tries by accident."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime

from kev_convert import home
from kev_mlx.clients.client import Client
from kev_mlx.errors import KevError
from kev_mlx.records.record import Record, digest


class ReadLock:
    """Follows content, not names: a renamed, reordered or resaved file is the same test, at any precision."""

    def __init__(self, answerer: Client, records: Sequence[Record]) -> None:
        self._model = answerer.name
        requests = sorted(record.digest for record in records)
        self.path = home() / "test-reads" / f"{digest([answerer.checkpoint, requests])}.json"

    def require_unread(self) -> None:
        if self.path.exists():
            raise self._refusal()

    def record(self, data: str) -> None:
        """Of two runs that overlap, only the first gets past this."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        try:
            with self.path.open("x", encoding="utf-8") as file:
                json.dump({"model": self._model, "data": data, "time": datetime.now(UTC).isoformat()}, file)
        except FileExistsError:
            raise self._refusal() from None

    def _refusal(self) -> KevError:
        return KevError(
            f"{self._model} has already read this test file, and --locked allows one read. "
            f"Tune on other data. The read is recorded in {self.path}."
        )
