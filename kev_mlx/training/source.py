"""What a run starts from, a release or a bare base, and the release that it ends in."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten, tree_unflatten

from kev_convert import Adapter, ArrayWeights, Head, Manifest, Precision, open_base, open_checkpoint, write_release
from kev_convert.console import say
from kev_convert.formats.head import DEMO_BASE
from kev_convert.formats.precision import to_mlx
from kev_convert.geometry import EMBEDDING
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
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.settings import Settings
from kev_mlx.training.adapters import TARGETS, adapter_weights, add_adapters, projections, trained_adapter
from kev_mlx.training.network import Network
from kev_mlx.training.recipe import FINE_TUNING, Recipe, flag


class TrainedEmbedding(nn.Embedding):
    def __call__(self, tokens: Indices) -> mx.array:
        return self.weight[mx.array(tokens)]


class TrainingSource:
    """Opening one fetches only small files, so that the data can be checked before a base is downloaded."""

    def __init__(self, init_from: str | Path | None, base: str | Path | None) -> None:
        """With `init_from`, `base` is a local copy of its base. Alone, it is a folder or a Hub id[@revision]."""
        self.init_from = str(init_from) if init_from else None
        self.parent = open_checkpoint(self.init_from, base=Path(base) if base else None) if self.init_from else None
        if self.parent:
            self.backbone, self.tokenizer = self.parent.backbone, self.parent.tokenizer()
        elif base:
            self.backbone = open_base(base)
            self.tokenizer = self.backbone.tokenizer()
        else:
            raise KevError("Give --init-from MODEL to fine-tune a checkpoint, or --base to start afresh.")
        if self.parent and self.parent.head.base == DEMO_BASE:
            say(NOT_KEV)
        self.geometry, self.encoder = self.backbone.geometry, Encoder(self.tokenizer)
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
        inherited = self._inherited()
        for name, value in inherited.items():
            if given.get(name, value) != value:
                raise KevError(
                    f"{flag(name)} is {given[name]}, but {self.init_from} has {value}. Leave it out to inherit it."
                )
        settings = {**(FINE_TUNING if self.parent else {}), **inherited, **given}
        # bfloat16 holds a base's weights exactly, and has the range that gradients need.
        return Recipe.parse(**{"dtype": "bfloat16" if on_gpu() and settings.get("lora") != 0 else "float32"} | settings)

    def network(self, recipe: Recipe) -> Network:
        precision = Precision(recipe.dtype, recipe.bits)
        names = [name for name in self.geometry.tensor_shapes() if name != EMBEDDING or not recipe.lora]
        weights = {part: to_mlx(x) for name in names for part, x in precision.encode(name, self.backbone.read(name))}
        embedding: Callable[[Indices], mx.array] = DiskEmbedding(self.backbone.embedding())
        if not recipe.lora:
            embedding = TrainedEmbedding(self.geometry.vocab_size, self.geometry.hidden_size)
        backbone = Backbone(self.geometry, embedding, weights, recipe.bits)

        mx.random.seed(recipe.seed)
        network = Network(backbone, PointerHead(self.geometry.hidden_size, recipe.head_dim))
        if self.parent:
            network.head.load_weights([(name, mx.array(x)) for name, x in self.parent.head.tensors.items()])
        if self.parent and (adapter := self.parent.adapter):
            add_adapters(backbone, adapter.pairs, adapter.rank, adapter.scale, recipe.lora_dropout)
            backbone.update(tree_unflatten(adapter_weights(adapter)))
        elif recipe.lora:
            add_adapters(backbone, projections(self.geometry, recipe.lora_targets), recipe.lora, 2, recipe.lora_dropout)
        mx.eval(network.parameters())
        wire_weights()
        return network

    def serve(self, network: Network, recipe: Recipe) -> Kev:
        """The network as it stands behind the serving engine, at the starting model's temperature."""
        mx.eval(network.eval().parameters())
        settings, dtype = Settings(cache_states=0), getattr(mx, recipe.dtype)
        head, route = dict(tree_flatten(network.head.parameters())), choose_route(self.geometry.kernel_shapes(), dtype)
        engine = on_mlx_thread(lambda: start_engine(network.backbone, head, dtype, route, settings))
        manifest = Manifest(
            source="", base="", lora=0, release_date="", temperature=self.temperature, dtype=recipe.dtype
        )
        return Kev(manifest, settings, self.encoder, engine)

    def write(
        self, out: Path, network: Network, recipe: Recipe, temperature: float, notes: dict[str, Any], metrics: object
    ) -> None:
        """`notes` go into `head.pt`, beside the settings."""
        parts: dict[str, dict[str, Any]] = {"backbone": {}, "head": {}}
        for path, tensor in network.trained().items():
            part, _, name = path.partition(".")
            parts[part][name] = np.array(tensor)
        weights: Adapter | ArrayWeights = ArrayWeights(self.geometry, parts["backbone"])
        if recipe.lora:
            weights = trained_adapter(network.backbone, recipe.lora_dropout)
        base, revision = self.base
        settings = {"base": base, "base_revision": revision, "init_from": self.init_from, **recipe.model_dump()}
        notes = {"args": settings, "init_source": self._init_source(), **notes}
        head = Head(parts["head"], base, revision, temperature=temperature, notes=notes)
        files = {"training_config.json": settings, "training_metrics.json": metrics}
        write_release(out, head, self.tokenizer, weights, files)

    def _inherited(self) -> dict[str, Any]:
        if self.parent is None:
            return {}
        adapter = self.parent.adapter
        inherited: dict[str, Any] = {"lora": adapter.rank if adapter else 0, "head_dim": self.parent.head.head_dim}
        for targets in TARGETS:
            if adapter and set(adapter.pairs) == set(projections(self.geometry, targets)):
                return inherited | {"lora_targets": targets}
        return inherited

    def _init_source(self) -> dict[str, Any] | None:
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
