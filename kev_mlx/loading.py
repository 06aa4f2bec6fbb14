"""From a model's name to a warm engine."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakValueDictionary, finalize

import mlx.core as mx

import kev_convert
from kev_convert import Converted
from kev_convert.console import say
from kev_convert.store.origin import fitted_folder
from kev_convert.store.releases import NOT_KEV
from kev_kernels.choice import choose_route
from kev_kernels.route import Route
from kev_kernels.tree import Floats
from kev_mlx.engine import Engine, on_mlx_thread
from kev_mlx.engine.cache import PrefixCache
from kev_mlx.engine.runner import Runner
from kev_mlx.errors import KevError
from kev_mlx.fitted.folder import Fit, parent_fingerprint, read_fit, resolve_reference
from kev_mlx.fitted.model import FittedKev
from kev_mlx.kev import Kev
from kev_mlx.models import Backbone
from kev_mlx.models.local_calibration import LocalCalibration
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.settings import Settings

MAX_CACHE_BYTES = 8 * 2**30


class ResolvedModel(NamedTuple):
    """A model that is on disk and ready to open."""

    name: str
    models: list[Converted]  # of a fit: its parent, then any larger model
    fit: Fit | None = None
    fit_fingerprint: str = ""


class _SharedWeights(dict[str, mx.array]):
    """A plain dict cannot be referred to weakly."""


# By fingerprint, so that a model and all its fits hold one copy.
_weights_in_use: WeakValueDictionary[str, _SharedWeights] = WeakValueDictionary()


def load(
    model: str | Path | None = None,
    *,
    base: str | Path | None = None,
    bits: int | None = None,
    route: Route | None = None,
    **settings: Any,
) -> Kev:
    """Load a model by short name (`4b`), Hub id[@revision], release folder, converted folder or fitted folder.

    A release is downloaded and converted the first time. `base` is a local copy of its base model, `bits` quantizes
    it, `route` replaces the choice of kernels, and the other keywords are the fields of `Settings`.
    """
    chosen = Settings.from_environment(**settings)
    name = os.fspath(model) if model is not None else default_model()
    resolved = resolve_model(name, Path(base) if base else None, chosen.dtype, bits)
    if resolved.models[0].manifest.is_demo:
        say(NOT_KEV)
    return open_model(resolved, chosen, route)


def default_model() -> str:
    if name := os.environ.get("KEV_MODEL"):
        return name
    name = kev_convert.default_model()
    say(f"No model was named, so using {name}. `kev-mlx models` lists the others.")
    return name


def resolve_model(model: str, base: Path | None, dtype: str | None, bits: int | None) -> ResolvedModel:
    """Download and convert what the name means, if need be. This takes no memory for weights."""
    if (folder := fitted_folder(model)) is None:
        return ResolvedModel(model, [kev_convert.resolve(model, base=base, dtype=dtype, bits=bits)])
    fit, fingerprint = read_fit(folder)
    models = [resolve_reference(folder, fit.parent, base, dtype, bits)]
    if fit.larger:
        models.append(resolve_reference(folder, fit.larger, None, dtype, bits))
    return ResolvedModel(model, models, fit, fingerprint)


def open_model(resolved: ResolvedModel, settings: Settings, route: Route | None = None) -> Kev:
    if (fit := resolved.fit) and fit.date_facts != settings.date_facts:
        raise KevError(
            f"{resolved.name} was fitted with date facts {'on' if fit.date_facts else 'off'}, and they change what the "
            f"model reads. Set KEV_DATE_FACTS={fit.date_facts:d}, or fit again."
        )
    kevs = [open_converted(converted, settings, route) for converted in resolved.models]
    if settings.cache_mb is None:  # divide one cache's worth; only the last model's allows for all the weights
        for kev in kevs:
            kev.engine.cache.capacity = kevs[-1].engine.cache.capacity // len(kevs)
    return FittedKev(resolved.name, fit, resolved.fit_fingerprint, *kevs) if fit else kevs[0]


def open_converted(converted: Converted, settings: Settings, route: Route | None = None) -> Kev:
    encoder = Encoder(converted.tokenizer(), date_facts=settings.date_facts, truncate_states=settings.truncate_states)
    dtype = getattr(mx, settings.dtype or converted.manifest.dtype)
    route = route or choose_route(converted.geometry.kernel_shapes(), dtype)

    def build() -> tuple[Engine, _SharedWeights]:
        weights = _weights_in_use.get(converted.fingerprint) or _SharedWeights(converted.weights())
        backbone = Backbone.from_converted(converted, weights)
        finalize(backbone, lambda _: None, weights)  # holds a reference until the backbone is freed
        return start_engine(backbone, converted.head_tensors, dtype, route, settings), weights

    engine, weights = on_mlx_thread(build)
    converted.require_unchanged()
    _weights_in_use[converted.fingerprint] = weights
    calibration = LocalCalibration.from_head(converted.head_tensors)
    return Kev(
        converted.manifest, settings, encoder, engine, converted.fingerprint, calibration, parent_fingerprint(converted)
    )


def start_engine(
    backbone: Backbone, head: Mapping[str, Floats], dtype: mx.Dtype, route: Route, settings: Settings
) -> Engine:
    """Read the weights, warm up, and size the prefix cache. Call this on the MLX thread."""
    runner = Runner.start(backbone, head, dtype, route)
    spare = cache_capacity(mx.get_active_memory())
    capacity = spare if settings.cache_mb is None else int(settings.cache_mb * 2**20)
    return Engine(runner, PrefixCache(capacity, settings.cache_states), settings)


def cache_capacity(used_bytes: int) -> int:
    """A third of what the loaded models leave; passes and other programs need the rest."""
    return min(MAX_CACHE_BYTES, max(0, kev_convert.usable_memory() - used_bytes) // 3)
