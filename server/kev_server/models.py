"""A served model: where it comes from, and its copy in memory, if it has one."""

import time
from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import kev_convert
from kev_convert import Converted, Manifest
from kev_convert.store.origin import locate, stamp
from kev_mlx.errors import KevError
from kev_mlx.kev import Kev
from kev_mlx.settings import Settings


@dataclass(frozen=True)
class ModelSource:
    model: str  # as the user named it
    base: Path | None
    bits: int | None
    settings: Settings

    def resolve(self) -> Converted:
        """Download and convert what the name means now, if need be. This takes no memory for weights."""
        return kev_convert.resolve(self.model, base=self.base, dtype=self.settings.dtype, bits=self.bits)

    def stamp(self) -> str | None:
        """Changes when the folder's model does, or when a link to it is moved. None if there is no such folder."""
        try:
            location = locate(self.model)
            return f"{location} {stamp(location)}" if isinstance(location, Path) else None
        except (KevError, OSError):
            return None


class ModelFacts(NamedTuple):
    """What a card says of a model. It is kept while the model is unloaded."""

    manifest: Manifest
    settings: Settings
    temperature: float
    fingerprint: str


@dataclass(eq=False)
class LoadedModel:
    kev: Kev
    weight_bytes: int = 0
    users: int = 0  # requests that it is answering
    last_used: float = field(default_factory=time.monotonic)


@dataclass(eq=False)
class ServedModel:
    """The pool changes these fields, under its lock."""

    name: str
    source: ModelSource | None = None  # None for a model that the caller loaded, and will close
    loaded: LoadedModel | None = None  # the copy that new requests get
    copies: list[LoadedModel] = field(default_factory=list)  # that one, and any that are finishing their requests
    waiting: list[Future[LoadedModel]] = field(default_factory=list)
    loading: bool = False
    loads: int = 0
    load_error: str | None = None  # why the last load failed; it may name local paths
    stamp: str | None = None  # of the source, when it was last tried
    converted: Converted | None = None  # the last that loaded
    facts: ModelFacts = field(init=False)  # set by the first load
    past_counts: Counter[str] = field(default_factory=Counter)  # of the copies that were unloaded

    def forget(self, copy: LoadedModel) -> None:
        self.copies = [other for other in self.copies if other is not copy]
        self.past_counts.update(vars(copy.kev.engine.stats))

    def readings(self) -> Counter[str]:
        """The engine's counters since the server started, and its gauges now."""
        readings = Counter(loaded=int(bool(self.loaded)), loads=self.loads, queued_requests=len(self.waiting))
        readings.update(self.past_counts)
        for engine in (copy.kev.engine for copy in self.copies):
            readings.update(
                vars(engine.stats),
                queued_requests=engine.queued_requests,
                queued_tokens=engine.queued_tokens,
                cache_entries=len(engine.cache),
                cache_bytes=engine.cache.nbytes,
                cache_capacity=engine.cache.capacity,
            )
        return readings
