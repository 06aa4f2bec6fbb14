"""From a model's name to a warm engine."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx

import kev_convert
from kev_convert import Converted
from kev_convert.console import say
from kev_convert.store.releases import NOT_KEV
from kev_kernels.choice import choose_route
from kev_kernels.route import Route
from kev_mlx.engine import Engine, on_mlx_thread
from kev_mlx.engine.cache import PrefixCache
from kev_mlx.engine.runner import Runner
from kev_mlx.kev import Kev
from kev_mlx.models import Backbone
from kev_mlx.models.local_calibration import LocalCalibration
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.settings import Settings

MOST_CACHE_BYTES = 8 * 2**30


def load(
    model: str | Path | None = None,
    *,
    base: str | Path | None = None,
    bits: int | None = None,
    route: Route | None = None,
    **settings: Any,
) -> Kev:
    """Load a model by short name (`4b`), Hub id[@revision], release folder or converted folder.

    A release is downloaded and converted the first time. `base` is a local copy of its base model, `bits` quantizes
    it, `route` replaces the choice of kernels, and the other keywords are the fields of `Settings`.
    """
    chosen = Settings.from_environment(**settings)
    name = str(model) if model is not None else default_model()
    converted = kev_convert.resolve(name, base=Path(base) if base else None, dtype=chosen.dtype, bits=bits)
    if converted.manifest.is_demo:
        say(NOT_KEV)
    return open_converted(converted, chosen, route)


def default_model() -> str:
    if name := os.environ.get("KEV_MODEL"):
        return name
    name = kev_convert.default_model()
    say(f"No model was named, so using {name}. `kev-mlx models` lists the others.")
    return name


def open_converted(converted: Converted, settings: Settings, route: Route | None = None) -> Kev:
    encoder = Encoder(converted.tokenizer(), date_facts=settings.date_facts, truncate_states=settings.truncate_states)
    dtype = getattr(mx, settings.dtype or converted.manifest.dtype)
    route = route or choose_route(converted.geometry.kernel_shapes(), dtype)

    def build() -> Engine:
        return start_engine(Backbone.from_converted(converted), converted.head(), dtype, route, settings)

    engine = on_mlx_thread(build)
    converted.require_unchanged()
    calibration = LocalCalibration.from_head(converted.head_tensors)
    return Kev(converted.manifest, settings, encoder, engine, converted.fingerprint, calibration)


def start_engine(
    backbone: Backbone, head: Mapping[str, mx.array], dtype: mx.Dtype, route: Route, settings: Settings
) -> Engine:
    """Call this on the MLX thread."""
    runner = Runner.start(backbone, head, dtype, route)
    spare = cache_capacity(mx.get_active_memory())
    capacity = spare if settings.cache_mb is None else int(settings.cache_mb * 2**20)
    return Engine(runner, PrefixCache(capacity, settings.cache_states), settings)


def cache_capacity(used_bytes: int) -> int:
    """A third of what the loaded models leave; passes and other programs need the rest."""
    return min(MOST_CACHE_BYTES, max(0, kev_convert.usable_memory() - used_bytes) // 3)
