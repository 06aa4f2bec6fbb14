"""mlx-lm's LoRA layers on a frozen backbone. They hold PEFT's two matrices transposed."""

from collections.abc import Collection

import mlx.core as mx
import numpy as np
from mlx.utils import tree_unflatten
from mlx_lm.tuner.lora import LoRALinear

from kev_convert import Adapter, Geometry
from kev_mlx.models import Backbone

ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
DELTA_NET = {"in_proj_qkv", "in_proj_z", "in_proj_a", "in_proj_b", "out_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}
TARGETS = {
    "all": ATTENTION | DELTA_NET | MLP,
    "dense": ATTENTION | MLP,
    "attn": ATTENTION | DELTA_NET,
    "qv": {"q_proj", "v_proj"},
}


def projections(geometry: Geometry, targets: str) -> list[str]:
    modules = (name.removesuffix(".weight") for name in geometry.tensor_shapes())
    return [module for module in modules if module.rpartition(".")[2] in TARGETS[targets]]


def add_adapters(backbone: Backbone, names: Collection[str], rank: int, scale: float, dropout: float) -> None:
    """Freeze the backbone and wrap the named projections. B starts at zero, so nothing changes yet."""
    backbone.freeze()
    modules = dict(backbone.named_modules())
    adapters = [(name, LoRALinear.from_base(modules[name], rank, dropout, scale)) for name in sorted(names)]
    backbone.update_modules(tree_unflatten(adapters))


def adapter_weights(adapter: Adapter) -> list[tuple[str, mx.array]]:
    return [
        (f"{name}.lora_{side}", mx.array(matrix.T))
        for name, pair in adapter.pairs.items()
        for side, matrix in zip("ab", pair, strict=True)
    ]


def trained_adapter(backbone: Backbone, dropout: float) -> Adapter:
    layers = {name: module for name, module in backbone.named_modules() if isinstance(module, LoRALinear)}
    pairs = {name: (np.array(layer.lora_a).T.copy(), np.array(layer.lora_b).T.copy()) for name, layer in layers.items()}
    kinds = {name.rpartition(".")[2] for name in layers}
    left_out = (name for name in projections(backbone.geometry, "all") if name not in layers)
    partial = any(name.rpartition(".")[2] in kinds for name in left_out)
    return Adapter(pairs, next(iter(layers.values())).scale, dropout, partial)
