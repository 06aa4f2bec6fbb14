"""What `/v1/models` says of each model. Nothing in it shows a local path."""

from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from pydantic import BaseModel, Field

from kev_convert import Check
from kev_convert.store.releases import NOT_KEV
from kev_kernels.device import on_gpu
from kev_mlx.protocol.encoder import MAX_STATE_TOKENS
from kev_server.models import ServedModel
from kev_server.names import ALIASES, is_hub_id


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
    fingerprint: str = Field(description="Identifies the weights, and the settings that move answers.")
    stages: list[str] = Field(description="Those that may answer, if it is a fitted model.")
    loaded: bool = Field(description="Whether it is in memory. If not, the next request loads it.")


class OpenAICard(BaseModel):
    id: str
    object: str = "model"
    created: int
    owned_by: str = "kev-mlx"


class Cards(BaseModel):
    """TypeSafe's SDKs read `models`, and OpenAI's read `data`."""

    models: list[Card]
    object: str = "list"
    data: list[OpenAICard]


def cards_of(models: Sequence[ServedModel]) -> Cards:
    named = dict.fromkeys(ALIASES, models[0])
    if len(models) > 1:
        named |= {model.name: model for model in models}
    cards = [_card(name, model) for name, model in named.items()]
    return Cards(models=cards, data=[OpenAICard(id=card.name, created=_seconds(card.release_date)) for card in cards])


def _card(name: str, model: ServedModel) -> Card:
    manifest, settings, temperature, fingerprint, stages = model.info
    base, stats = manifest.base if is_hub_id(manifest.base) else Path(manifest.base).name, model.stats()
    description = f"Kev pointer head on {base}, serving {model.name} at temperature {temperature:.2f}"
    return Card(
        name=name,
        description=NOT_KEV if manifest.is_demo else description,
        release_date=manifest.release_date,
        run=model.name,
        base=base,
        lora=manifest.lora,
        device="mps" if on_gpu() else "cpu",  # upstream's word for an Apple GPU
        dtype=settings.dtype or manifest.dtype,
        temperature=temperature,
        truncate_states=settings.truncate_states,
        prefix_cache=CacheCard(
            size=settings.cache_states,
            min_state_tokens=settings.cache_min_tokens,
            max_tokens=settings.cache_max_tokens,
            hits=stats["hits"],
            misses=stats["misses"],
            cached_states=stats["cache_entries"],
            oom_retries=stats["oom_retries"],
        ),
        batches=BatchesCard(
            count=stats["passes"], requests=stats["hits"] + stats["misses"], queued=stats["queued_requests"]
        ),
        bits=manifest.bits,
        check=manifest.check,
        orders=settings.orders,
        date_facts=settings.date_facts,
        demo=manifest.is_demo,
        fingerprint=fingerprint,
        stages=list(stages),
        loaded=bool(stats["loaded"]),
    )


def _seconds(release_date: str) -> int:
    if release_date == "unknown":
        return 0
    return int(datetime.fromisoformat(release_date).replace(tzinfo=UTC).timestamp())
