"""What the process is doing, and which model a request means."""

from dataclasses import dataclass, field
from typing import Literal

from starlette.exceptions import HTTPException

from kev_convert import release_name
from kev_server.errors import retry_headers
from kev_server.models import ALIASES, Cards, ServedModel

Status = Literal["loading", "ok", "draining", "failed"]
UNAVAILABLE: dict[Status, tuple[str, float]] = {  # why, and the seconds to wait
    "loading": ("The model is still loading. Try again shortly.", 5),
    "draining": ("The server is shutting down.", 1),
    "failed": ("The model's worker has stopped, and the server is about to exit.", 5),
}


@dataclass
class Service:
    """The main thread writes this, and the event loop reads it."""

    models: list[ServedModel] = field(default_factory=list)  # the default first
    draining: bool = False
    stuck: bool = False

    @property
    def failure(self) -> BaseException | None:
        return next((model.kev.engine.failure for model in self.models if model.kev.engine.failure), None)

    @property
    def status(self) -> Status:
        if self.stuck or self.failure:
            return "failed"
        if self.draining:
            return "draining"
        return "ok" if self.models else "loading"

    def require_ready(self) -> None:
        if (status := self.status) != "ok":
            message, seconds = UNAVAILABLE[status]
            raise HTTPException(503, message, retry_headers(seconds))

    def select(self, name: str) -> ServedModel:
        """Any unknown name means the default, but one Kev release never answers for another."""
        for model in self.models:
            if model.name.lower() == name.lower():
                return model
        if (release := release_name(name)) is None:
            return self.models[0]
        for model in self.models:
            if model.release == release:
                return model
        served = ", ".join(model.name for model in self.models)
        raise HTTPException(404, f"This server does not have kev-{release}. It has: {served}.")

    def cards(self) -> Cards:
        named = dict.fromkeys(ALIASES, self.models[0])
        if len(self.models) > 1:
            named |= {model.name: model for model in self.models}
        return Cards(models=[model.card(name) for name, model in named.items()])
