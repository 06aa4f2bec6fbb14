"""A served model, and its copies in memory."""

import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import NamedTuple

from kev_convert import Manifest
from kev_mlx.kev import Kev
from kev_mlx.loading import ResolvedModel
from kev_mlx.settings import Settings
from kev_server.sources import ModelSource


class ModelInfo(NamedTuple):
    """What a card says of a model. It is kept while the model is unloaded."""

    manifest: Manifest
    settings: Settings
    temperature: float
    fingerprint: str
    stages: tuple[str, ...]


@dataclass(eq=False)
class LoadedModel:
    kev: Kev
    weights: dict[str, int] = field(default_factory=dict)  # bytes, by fingerprint
    requests: int = 0  # that it is answering
    last_used: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class ServedModel:
    """The pool changes these fields, under its lock."""

    name: str
    source: ModelSource | None = None  # None for a model that the caller loaded, and will close
    loaded: LoadedModel | None = None  # the copy that new requests get
    copies: list[LoadedModel] = field(default_factory=list)  # that one, and any that are finishing their requests
    waiting: list[Future[LoadedModel]] = field(default_factory=list)  # requests, while none is loaded
    loading: bool = False
    loads: int = 0
    load_error: str | None = None  # why the last load failed; it may name local paths
    stamp: str | None = None  # of the source, when it was last tried
    resolved: ResolvedModel | None = None  # the last that loaded
    info: ModelInfo = field(init=False)  # set by the first load
    past_counts: Counter[str] = field(default_factory=Counter)  # of the copies that were unloaded

    def take_waiting(self) -> list[Future[LoadedModel]]:
        """The requests whose callers have not left. They can no longer be cancelled."""
        waiting, self.waiting = self.waiting, []
        return [waiter for waiter in waiting if waiter.set_running_or_notify_cancel()]

    def remove_copy(self, copy: LoadedModel) -> None:
        self.copies = [other for other in self.copies if other is not copy]
        for engine in copy.kev.engines:
            self.past_counts.update(vars(engine.stats))

    def stats(self) -> Counter[str]:
        """The engine's counters since the server started, and its gauges now."""
        stats = Counter(loaded=int(bool(self.loaded)), loads=self.loads, queued_requests=len(self.waiting))
        stats.update(self.past_counts)
        for engine in (engine for copy in self.copies for engine in copy.kev.engines):
            stats.update(
                vars(engine.stats),
                queued_requests=engine.queued_requests,
                queued_tokens=engine.queued_tokens,
                cache_entries=len(engine.cache),
                cache_bytes=engine.cache.nbytes,
                cache_capacity=engine.cache.capacity,
            )
        return stats
