"""What a run starts from: a release or a bare base."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from kev_convert import Checkpoint, Manifest, Precision, open_base, open_checkpoint
from kev_convert.checkpoint import read_release_head
from kev_convert.console import say
from kev_convert.digests import sha256
from kev_convert.formats.config import CONFIG
from kev_convert.formats.head import DEMO_BASE
from kev_convert.formats.precision import to_mlx
from kev_convert.geometry import EMBEDDING
from kev_convert.resolving import cache_key
from kev_convert.store.origin import locate, open_origin
from kev_convert.store.releases import NOT_KEV
from kev_kernels.choice import choose_route
from kev_kernels.device import on_gpu
from kev_kernels.tree import Indices
from kev_mlx.engine import on_mlx_thread
from kev_mlx.errors import KevError
from kev_mlx.gpu_memory import wire_weights
from kev_mlx.kev import Kev
from kev_mlx.loading import start_engine
from kev_mlx.models import Backbone, DiskEmbedding, PointerHead
from kev_mlx.models.local_calibration import LocalCalibration
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.records.record import digest
from kev_mlx.records.seen import SeenRows
from kev_mlx.settings import Settings
from kev_mlx.training.adapters import TARGETS, adapter_weights, add_adapters, projections
from kev_mlx.training.network import Network
from kev_mlx.training.recipe import FINE_TUNING, Recipe, flag


class TrainedEmbedding(nn.Embedding):
    def __call__(self, tokens: Indices) -> mx.array:
        return self.weight[mx.array(tokens)]


class TrainingSource:
    """Opening one fetches only small files, so that the data can be checked before a base is downloaded."""

    def __init__(self, init_from: str | Path | None, base: str | Path | None, date_facts: bool | None = None) -> None:
        """Alone, `base` is a folder or a Hub id[@revision]. With `init_from`, it is a copy of its base, or its name."""
        self.init_from = os.fspath(init_from) if init_from else None
        self.parent = _open_parent(self.init_from, base) if self.init_from else None
        if self.parent:
            self.backbone, self.tokenizer = self.parent.backbone, self.parent.tokenizer()
        elif base:
            self.backbone = open_base(base)
            self.tokenizer = self.backbone.tokenizer()
        else:
            raise KevError("Give --init-from MODEL to fine-tune a checkpoint, or --base to start afresh.")
        if self.parent and self.parent.head.base == DEMO_BASE:
            say(NOT_KEV)
        self.geometry = self.backbone.geometry
        self.settings = settings = Settings.from_environment(date_facts=date_facts)
        self.encoder = Encoder(self.tokenizer, date_facts=settings.date_facts, truncate_states=settings.truncate_states)
        self.calibration = LocalCalibration.from_head(self.parent.head.tensors) if self.parent else None
        self.seen = SeenRows.from_notes(self.parent and self.parent.head.notes.get("temperature_fit"))
        self.provenance: dict[str, Any] | None = None  # of the parent, once its weights have been read
        self.temperature = self.parent.head.temperature if self.parent else 1.0

    @property
    def base(self) -> tuple[str, str | None]:
        """The name and revision by which the result will find its base."""
        origin = self.backbone.origin
        commit = origin.hub.revision if origin.hub else None
        if self.parent:
            head = self.parent.head
            return head.base, head.base_revision or (commit if self.parent.is_lora else None)
        return origin.hub.repo if origin.hub else str(origin.folder), commit

    def recipe(self, given: Mapping[str, Any]) -> Recipe:
        """The settings that were given, over those of the parent, over the defaults."""
        inherited = self._inherited(given.get("lora_targets"))
        for name, value in inherited.items():
            if given.get(name, value) != value:
                raise KevError(
                    f"{flag(name)} is {given[name]}, but {self.init_from} has {value}. Leave it out to inherit it."
                )
        settings = {**(FINE_TUNING if self.parent else {}), **inherited, **given}
        # bfloat16 holds a base's weights exactly, and has the range that gradients need.
        dtype = self.settings.dtype or ("bfloat16" if on_gpu() else "float32")
        return Recipe.parse(**{"dtype": "float32" if settings.get("lora") == 0 else dtype} | settings)

    def network(self, recipe: Recipe) -> Network:
        precision = Precision(recipe.dtype, recipe.bits)
        names = [name for name in self.geometry.tensor_shapes() if name != EMBEDDING or not recipe.lora]
        weights = {part: to_mlx(x) for name in names for part, x in precision.encode(name, self.backbone.read(name))}
        embedding: Callable[[Indices], mx.array] = DiskEmbedding(self.backbone.embedding())
        if not recipe.lora:
            embedding = TrainedEmbedding(self.geometry.vocab_size, self.geometry.hidden_size)
        backbone = Backbone(self.geometry, embedding, weights, recipe.bits)

        mx.random.seed(recipe.seed)
        if self.parent:
            network = Network(backbone, PointerHead.from_weights(self.parent.head.tensors))
        else:
            network = Network(backbone, PointerHead(self.geometry.hidden_size, recipe.head_dim))
        if self.parent and (adapter := self.parent.adapter):
            add_adapters(backbone, adapter.pairs, adapter.rank, adapter.scale, recipe.lora_dropout)
            backbone.update(tree_unflatten(adapter_weights(adapter)))
        elif recipe.lora:
            add_adapters(backbone, projections(self.geometry, recipe.lora_targets), recipe.lora, 2, recipe.lora_dropout)
        mx.eval(network.parameters())
        self.provenance = self._provenance()
        (self.parent or self.backbone.origin).require_unchanged()
        wire_weights()
        return network

    def frozen_digest(self) -> str:
        """A digest of everything that a run reads and does not train."""
        files = [sha256(self.backbone.origin.folder / name) for name in (CONFIG, *self.backbone.shards)]
        scale = self.parent.adapter.scale if self.parent and self.parent.adapter else None
        return digest([files, sorted(self.tokenizer.get_vocab().items()), scale])

    def serve(self, network: Network, recipe: Recipe, calibration: LocalCalibration | None = None) -> Kev:
        """The network as it stands behind the serving engine, at the starting model's temperature."""
        mx.eval(network.eval().parameters())
        settings, dtype = Settings(cache_states=0), getattr(mx, recipe.dtype)
        head = {name: np.array(tensor) for name, tensor in dict(tree_flatten(network.head.parameters())).items()}
        route = choose_route(self.geometry.kernel_shapes(), dtype)
        engine = on_mlx_thread(lambda: start_engine(network.backbone, head, dtype, route, settings))
        manifest = Manifest(
            source="", base="", lora=0, release_date="", temperature=self.temperature, dtype=recipe.dtype
        )
        return Kev(manifest, settings, self.encoder, engine, calibration=calibration)

    def _inherited(self, given_targets: str | None) -> dict[str, Any]:
        if self.parent is None:
            return {}
        adapter = self.parent.adapter
        inherited: dict[str, Any] = {"lora": adapter.rank if adapter else 0, "head_dim": self.parent.head.head_dim}
        if adapter is None:
            return inherited
        # Without DeltaNet, two names mean the same projections. An adapter made with PEFT may match no name.
        names = [name for name in TARGETS if set(adapter.pairs) == set(projections(self.geometry, name))]
        if names:
            inherited["lora_targets"] = given_targets if given_targets in names else names[0]
        elif given_targets:
            inherited["lora_targets"] = "a set of its own"
        return inherited

    def _provenance(self) -> dict[str, Any] | None:
        if self.parent is None:
            return None
        origin, adapter, (head_sha256, weights_sha256) = self.parent.origin, self.parent.adapter, self.parent.digests()
        return {
            "init_from": self.init_from,
            "resolved": str(origin.hub or self.init_from),
            "weights_sha256": weights_sha256,
            "head_sha256": head_sha256,
            "tensors": 2 * len(adapter.pairs) if adapter else len(self.backbone.stored),
        }


def _open_parent(model: str, base: str | Path | None) -> Checkpoint:
    """Open the starting checkpoint. `base` is a folder or, as in upstream's commands, the name of its own base."""
    if cache_key(model).lora_scale != 1:
        raise KevError("KEV_LORA_SCALE is set, so the result would not be served as it was trained. Unset it.")
    if base is None or Path(base).expanduser().is_dir():
        return open_checkpoint(model, base=Path(base) if base else None)
    head, (name, _, revision) = read_release_head(open_origin(locate(model))), str(base).partition("@")
    if name != head.base or revision not in ("", head.base_revision or revision):
        own = "@".join(filter(None, (head.base, head.base_revision)))
        raise KevError(f"--base {base} is neither a folder nor the base of {model}, {own}. Leave it out to inherit it.")
    parent = open_checkpoint(model)
    if revision and parent.is_lora and not head.base_revision:
        parent.backbone = open_base(base)
    return parent
