"""The models that a server holds: their names, loading them, and their cards. No name shows a local path."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from pydantic import BaseModel, Field

import kev_convert
from kev_convert import RELEASES, Check, CheckpointError, Converted, release_name
from kev_convert.store.budget import WORKING_BYTES, gigabytes, weight_bytes
from kev_convert.store.origin import HubId, locate
from kev_convert.store.releases import NOT_KEV
from kev_kernels.device import on_gpu
from kev_mlx.errors import KevError
from kev_mlx.kev import Kev
from kev_mlx.loading import open_converted
from kev_mlx.protocol.encoder import MAX_STATE_TOKENS
from kev_mlx.settings import Settings

ALIASES = ("kev-latest", "jev-latest")  # of the default model


class CacheCard(BaseModel):
    size: int = Field(description="The most states that are kept.")
    min_state_tokens: int
    max_tokens: int
    hits: int
    misses: int
    cached_states: int = Field(description="Snapshots held now. A state may have several.")
    oom_retries: int


class BatchesCard(BaseModel):
    count: int
    requests: int
    queued: int


class Card(BaseModel):
    """Upstream Kev's fields in their order, and then ours."""

    name: str
    description: str
    release_date: str
    run: str = Field(description="The model that answers to this name.")
    base: str
    lora: int
    device: str
    backend: str = "mlx"
    dtype: str
    temperature: float
    max_state_tokens: int = MAX_STATE_TOKENS
    truncate_states: bool
    cuda_graphs: None = None
    prefix_cache: CacheCard
    batches: BatchesCard
    bits: int | None
    check: Check | None = Field(description="What `kev-mlx convert --check` measured, if it was run.")
    orders: int
    date_facts: bool
    demo: bool = Field(description="True for the toy model that ships with kev-mlx, which is not Kev.")


class Cards(BaseModel):
    models: list[Card]


@dataclass(frozen=True)
class ServedModel:
    name: str
    kev: Kev

    @cached_property
    def release(self) -> str | None:
        """The Kev release that this is, by its name or by what it was converted from."""
        manifest = self.kev.manifest
        sources = {(release.repo, release.base): name for name, release in RELEASES.items()}
        return sources.get((manifest.provenance.repo or "", manifest.base)) or release_name(self.name)

    @cached_property
    def base(self) -> str:
        base = self.kev.manifest.base
        with suppress(CheckpointError):
            if isinstance(locate(base), HubId):
                return base
        return Path(base).name

    @property
    def dtype(self) -> str:
        return self.kev.settings.dtype or self.kev.manifest.dtype

    def card(self, name: str) -> Card:
        kev, manifest, settings, engine = self.kev, self.kev.manifest, self.kev.settings, self.kev.engine
        stats = engine.stats
        description = f"Kev pointer head on {self.base}, serving {self.name} at temperature {kev.temperature:.2f}"
        return Card(
            name=name,
            description=NOT_KEV if manifest.is_demo else description,
            release_date=manifest.release_date,
            run=self.name,
            base=self.base,
            lora=manifest.lora,
            device="mps" if on_gpu() else "cpu",  # upstream's word for an Apple GPU
            dtype=self.dtype,
            temperature=kev.temperature,
            truncate_states=settings.truncate_states,
            prefix_cache=CacheCard(
                size=settings.cache_states,
                min_state_tokens=settings.cache_min_tokens,
                max_tokens=settings.cache_max_tokens,
                hits=stats.hits,
                misses=stats.misses,
                cached_states=len(engine.cache),
                oom_retries=stats.oom_retries,
            ),
            batches=BatchesCard(count=stats.passes, requests=stats.hits + stats.misses, queued=engine.queued_requests),
            bits=manifest.bits,
            check=manifest.check,
            orders=settings.orders,
            date_facts=settings.date_facts,
            demo=manifest.is_demo,
        )


def name_models(models: Sequence[str]) -> dict[str, str]:
    """Each model by the name that requests will use. Touches no network, so a mistyped one fails at once."""
    named: dict[str, str] = {}
    for model in models:
        name = _public_name(model)
        if named and name.lower() in (*ALIASES, *map(str.lower, named)):
            raise KevError(
                f"Two models would answer to the name {name!r}. A folder is served under its own name: "
                "rename it, or give a symbolic link with another name."
            )
        named[name] = model
    return named


def _public_name(model: str) -> str:
    if isinstance(locate(model), Path):
        return Path(os.path.abspath(Path(model).expanduser())).name  # noqa: PTH100  (a link keeps its own name)
    if release := release_name(model):
        revision = model.partition("@")[2]
        return f"kev-{release}" if revision in ("", RELEASES[release].revision) else f"kev-{release}@{revision}"
    return model


def load_models(named: dict[str, str], base: Path | None, bits: int | None, settings: Settings) -> list[ServedModel]:
    converted = [kev_convert.resolve(model, base=base, dtype=settings.dtype, bits=bits) for model in named.values()]
    _require_room(converted)
    served = [ServedModel(name, open_converted(model, settings)) for name, model in zip(named, converted, strict=True)]
    if settings.cache_mb is None:  # each took a share of what was free when it loaded; only the last saw them all
        share = served[-1].kev.engine.cache.capacity // len(served)
        for model in served:
            model.kev.engine.cache.capacity = share
    return served


def _require_room(models: Sequence[Converted]) -> None:
    needed = WORKING_BYTES + sum(weight_bytes(model.geometry, model.manifest.precision) for model in models)
    if needed > (usable := kev_convert.usable_memory()):
        raise KevError(
            f"These models need {gigabytes(needed)} of memory together, and this machine can give them "
            f"{gigabytes(usable)}. Serve fewer or smaller ones, or add --bits 8."
        )
