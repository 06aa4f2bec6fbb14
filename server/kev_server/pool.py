"""Which models are in memory: loading on demand, unloading when idle, taking turns, and reloading.

A request holds one loaded copy from its tokens to its response, and a copy is closed only once nobody holds it. So
every answer is wholly one model's. Loading and closing block, and happen on threads of their own.
"""

import asyncio
import gc
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from threading import Condition, Event, Lock, Thread

import kev_convert
from kev_convert.store.budget import WORKING_BYTES
from kev_mlx.engine import on_mlx_thread
from kev_mlx.errors import KevError, ModelChangedError
from kev_mlx.gpu_memory import release_free_memory
from kev_mlx.kev import Kev
from kev_mlx.loading import ResolvedModel, cache_capacity, default_model
from kev_mlx.settings import Settings
from kev_server.errors import UnknownModelError, unavailable
from kev_server.log import log
from kev_server.models import LoadedModel, ModelInfo, ServedModel
from kev_server.names import MEANS_DEFAULT, is_release, name_models
from kev_server.sources import ModelSource, is_same, weights_of

TICK_SECONDS = 0.5
SETTLE_SECONDS = 2.0  # a folder that has not changed for this long is no longer being written
RELEASE_SECONDS = 10.0  # idle for this long, the server gives back the buffers that it kept for reuse
CANNOT_LOAD = "The model could not be loaded. The server's log says why."


class ModelPool:
    def __init__(self, models: Sequence[ServedModel], keep_alive: float | None = None) -> None:
        self.models = models  # the default first
        self.on_load: Callable[[str, Kev], None] = lambda name, kev: None
        self._keep_alive = keep_alive
        self._lock = Condition()  # guards the fields of every model and copy
        self._load_lock = Lock()  # held while a copy is opened or closed
        self._release_at: float | None = None  # when to give back freed memory, if no request comes first
        self._reload_asked = False
        for model in models:
            model.stamp = model.source.stamp() if model.source else None

    @property
    def failure(self) -> BaseException | None:
        engines = (engine for _, copy in self._all_copies() for engine in copy.kev.engines)
        return next((engine.failure for engine in engines if engine.failure), None)

    def select(self, name: str) -> ServedModel:
        for model in self.models:
            if model.name.lower() == name.lower():
                return model
        if MEANS_DEFAULT.fullmatch(name):
            return self.models[0]
        for model in self.models:
            if model.loads and not model.info.stages and is_release(name, model.name, model.info.manifest):
                return model
        raise UnknownModelError([model.name for model in self.models])

    @asynccontextmanager
    async def use(self, model: ServedModel) -> AsyncIterator[Kev]:
        """The model, loaded if need be. It stays in memory until the block ends."""
        waiter: Future[LoadedModel] = Future()
        with self._lock:
            model.waiting.append(waiter)
            self._serve_waiting(model)
        try:
            copy = waiter.result() if waiter.done() else await asyncio.wrap_future(waiter)
            try:
                yield copy.kev
            except ModelChangedError:
                self._retire(model, copy)
                raise
        finally:
            self._end_use(model, waiter)

    def load_all(self) -> None:
        """Load each model once, so that a bad one is found now. The default is last, and so stays in memory."""
        sources = {model: model.source for model in self.models if model.source}
        resolved = {model: source.resolve() for model, source in sources.items()}
        for model, source in reversed(sources.items()):
            self._open(model, source, resolved[model])

    def add_copy(self, model: ServedModel, copy: LoadedModel) -> None:
        kev = copy.kev
        self.on_load(model.name, kev)
        info = ModelInfo(kev.manifest, kev.settings, kev.temperature, kev.fingerprint, kev.stages)
        with self._lock:
            model.info, model.loaded, model.copies = info, copy, [*model.copies, copy]
            model.loads += 1
            self._release_at = copy.last_used + RELEASE_SECONDS
            self._serve_waiting(model)

    @contextmanager
    def maintenance(self) -> Iterator[None]:
        """Within this block, idle models are unloaded and changed ones reloaded."""
        stop = Event()
        Thread(target=self._maintain, args=(stop,), name="model-maintenance", daemon=True).start()
        try:
            yield
        finally:
            stop.set()

    def reload(self) -> None:
        """Have every model read from its source again. Safe to call from a signal handler."""
        self._reload_asked = True

    def _serve_waiting(self, model: ServedModel) -> None:
        """Give the waiting requests the loaded copy, or start to load one. Call it under the lock."""
        if copy := model.loaded:
            for waiter in model.take_waiting():
                copy.requests += 1
                waiter.set_result(copy)
        elif model.waiting:
            self._begin_load(model)

    def _end_use(self, model: ServedModel, waiter: Future[LoadedModel]) -> None:
        with self._lock:
            if waiter.cancel():
                model.waiting = [other for other in model.waiting if other is not waiter]
            elif not waiter.exception():
                copy = waiter.result()
                copy.requests -= 1
                copy.last_used = time.monotonic()
                self._release_at = copy.last_used + RELEASE_SECONDS
                self._lock.notify_all()

    def _retire(self, model: ServedModel, copy: LoadedModel) -> None:
        """Give this copy no more requests."""
        with self._lock:
            if model.source and model.loaded is copy:
                model.loaded = None

    def _begin_load(self, model: ServedModel) -> None:
        if model.source and not model.loading:
            model.loading = True
            Thread(target=self._load, args=(model, model.source), name="model-loader", daemon=True).start()

    def _load(self, model: ServedModel, source: ModelSource) -> None:
        """Load the source's current model. If that fails, keep or restore the last good one."""
        model.load_error, can_serve = None, True
        try:
            self._load_newest(model, source)
        except Exception as error:
            model.load_error, can_serve = str(error), bool(model.loaded)
            if model.resolved and not can_serve:
                with suppress(Exception):  # its files may be the ones that were replaced
                    self._open(model, source, model.resolved)
                    can_serve = True
            outcome = "The one before goes on serving." if can_serve else "Its requests will fail."
            unforeseen = not isinstance(error, KevError | OSError)
            log.error("Could not load %s: %s %s", model.name, error, outcome, exc_info=unforeseen)
        with self._lock:
            model.loading = False
            if not can_serve:
                for waiter in model.take_waiting():
                    waiter.set_exception(unavailable(CANNOT_LOAD, retry_after=2))
            self._serve_waiting(model)

    def _load_newest(self, model: ServedModel, source: ModelSource) -> None:
        """Load what the source holds, once it stops changing. If it changes meanwhile, start again."""
        began, was_touched = time.monotonic(), source.stamp() != model.stamp
        while True:
            while (stamp := source.stamp()) != model.stamp:
                model.stamp = stamp
                time.sleep(SETTLE_SECONDS)
            try:
                resolved = source.resolve()
                if source.stamp() != stamp:
                    continue
                if was_touched and not model.waiting and model.resolved and is_same(resolved, model.resolved):
                    return  # only its files' times or attributes changed
                self._open(model, source, resolved)
                log.info("Loaded %s in %.1f s.", model.name, time.monotonic() - began)
                return
            except Exception:
                if source.stamp() == stamp:
                    raise

    def _open(self, model: ServedModel, source: ModelSource, resolved: ResolvedModel) -> None:
        weights = weights_of(resolved)
        with self._load_lock:
            self._make_room(weights, model)
            self._share_cache(weights)
            self.add_copy(model, LoadedModel(source.open(resolved), weights))
            model.resolved = resolved
            self._share_cache({})

    def _make_room(self, weights: dict[str, int], newcomer: ServedModel) -> None:
        """Unload until these fit: first the copies that are being replaced, then idle ones, the oldest first."""

        def worth_keeping(held: tuple[ServedModel, LoadedModel]) -> tuple[bool, bool, bool, bool, float]:
            model, copy = held
            shares = copy.weights.keys() <= weights.keys()  # unloading it would free nothing
            return shares, model.loaded is copy, model is not newcomer, copy.requests > 0, copy.last_used

        room = kev_convert.usable_memory() - WORKING_BYTES
        while self._all_copies() and sum((self._loaded_weights() | weights).values()) > room:
            self._unload(*min(self._all_copies(), key=worth_keeping))

    def _unload(self, model: ServedModel, copy: LoadedModel) -> None:
        """Wait for the copy's requests to end, and close it. Call it while holding `_load_lock`."""
        with self._lock:
            self._retire(model, copy)
            self._lock.wait_for(lambda: not copy.requests)
            model.remove_copy(copy)
        copy.kev.close()
        self._share_cache({})
        self._release_at = 0
        log.info("Unloaded %s%s.", "the earlier copy of " if model.loaded else "", model.name)

    def _share_cache(self, arriving: dict[str, int]) -> None:
        """Divide among the prefix caches what the weights leave, counting those that are about to be loaded."""
        kevs = [copy.kev for _, copy in self._all_copies() if copy.kev.settings.cache_mb is None]
        caches = [engine.cache for kev in kevs for engine in kev.engines]
        for cache in caches:
            cache.capacity = cache_capacity(sum((self._loaded_weights() | arriving).values())) // len(caches)
            if cache.nbytes > cache.capacity:
                on_mlx_thread(cache.clear)

    def _maintain(self, stop: Event) -> None:
        with suppress(KevError):  # Python is exiting, and the MLX thread has gone
            while not stop.wait(TICK_SECONDS):
                self._reload_changed()
                if self._load_lock.acquire(blocking=False):
                    try:
                        self._unload_idle()
                    finally:
                        self._load_lock.release()
                self._release_when_due()

    def _reload_changed(self) -> None:
        asked = self._reload_asked and not any(model.loading for model in self.models)
        if asked:
            self._reload_asked = False
        for model in self.models:
            if asked or (model.loads and model.source and model.source.stamp() != model.stamp):
                with self._lock:
                    self._begin_load(model)

    def _unload_idle(self) -> None:
        for model, copy in self._all_copies():
            with self._lock:
                expired = self._keep_alive is not None and time.monotonic() - copy.last_used >= self._keep_alive
                if copy.requests or (model.loaded is copy and not expired):
                    continue
                self._retire(model, copy)
            self._unload(model, copy)

    def _release_when_due(self) -> None:
        busy = any(copy.requests for _, copy in self._all_copies())
        if self._release_at is not None and time.monotonic() >= self._release_at and not busy:
            self._release_at = None
            gc.collect()
            on_mlx_thread(release_free_memory)

    def _all_copies(self) -> list[tuple[ServedModel, LoadedModel]]:
        return [(model, copy) for model in self.models for copy in model.copies]

    def _loaded_weights(self) -> dict[str, int]:
        return {fingerprint: size for _, copy in self._all_copies() for fingerprint, size in copy.weights.items()}


def pool_of(
    models: Sequence[str], base: Path | None, bits: int | None, settings: Settings, keep_alive: float | None
) -> ModelPool:
    """A pool of these models. It checks their names, and loads nothing."""
    named = name_models(models or [default_model()])
    sources = {name: ModelSource(model, base, bits, settings) for name, model in named.items()}
    return ModelPool([ServedModel(name, source) for name, source in sources.items()], keep_alive)
