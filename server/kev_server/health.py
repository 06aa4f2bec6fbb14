"""What the process is doing."""

from dataclasses import dataclass
from typing import Literal

from kev_server.errors import unavailable
from kev_server.pool import ModelPool

Status = Literal["loading", "ok", "draining", "failed"]
UNAVAILABLE: dict[Status, tuple[str, float]] = {  # why, and the seconds to wait
    "loading": ("The model is still loading. Try again shortly.", 5),
    "draining": ("The server is shutting down.", 1),
    "failed": ("The model's worker has stopped, and the server is about to exit.", 5),
}


@dataclass
class Health:
    """The main thread writes this, and the event loop reads it."""

    pool: ModelPool
    starting: bool = False
    draining: bool = False
    stuck: bool = False

    @property
    def status(self) -> Status:
        if self.stuck or self.pool.failure:
            return "failed"
        if self.draining:
            return "draining"
        return "loading" if self.starting else "ok"

    def require_ok(self) -> None:
        if (status := self.status) != "ok":
            raise unavailable(*UNAVAILABLE[status])
