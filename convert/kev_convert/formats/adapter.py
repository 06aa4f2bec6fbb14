"""A PEFT LoRA adapter: read, checked against its base, merged, written."""

import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kev_convert.errors import CheckpointError
from kev_convert.files import write_json
from kev_convert.formats.reading import read_json
from kev_convert.formats.tensors import Array, open_tensors, write_tensors
from kev_convert.geometry import Geometry

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_TENSOR = re.compile(r"base_model\.model\.(layers\.\d+\..+)\.lora_[AB]\.weight")
# Any other option that is switched on is refused, so that one which PEFT adds later is never ignored.
_UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "eva_config", "runtime_config", "ensure_weight_tying"),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),  # the others also change the base's weights
}


@dataclass(frozen=True)
class Adapter:
    pairs: dict[str, tuple[Array, Array]]  # "layers.0.mlp.up_proj" -> A [rank, in], B [out, rank], in fp32
    scale: float  # the update is scale · B·A
    dropout: float = 0.05
    partial: bool = False  # some layers lack a kind of projection's update that others have

    @property
    def rank(self) -> int:
        return len(next(iter(self.pairs.values()))[0])

    def merged(self, name: str, rows: slice, weight: Array) -> Array:
        """These fp32 rows of the tensor `name`, plus their update if they have one."""
        if (pair := self.pairs.get(name.removesuffix(".weight"))) is None:
            return weight
        update: Array = pair[1][rows] @ pair[0]
        update *= np.float32(self.scale)
        update += weight
        return update


def read_adapter(folder: Path, geometry: Geometry) -> Adapter:
    config = _read_config(folder / ADAPTER_CONFIG)
    path, rank, shapes = folder / ADAPTER_WEIGHTS, config["r"], geometry.tensor_shapes()
    stored = open_tensors([path])
    modules = _targeted_modules(config, geometry)
    for name in stored:
        match = _TENSOR.fullmatch(name)
        if not match or len(shapes.get(f"{match[1]}.weight", ())) != 2:
            raise CheckpointError(
                f"The adapter tensor {name} in {path} finds no weight in the base. Is this the base it was trained on?"
            )
        modules[match[1]] = None
    if not modules:
        raise CheckpointError(f"{path} holds no tensors.")

    def read(module: str, side: str, shape: tuple[int, int]) -> Array:
        name = _tensor_name(module, side)
        if name not in stored:
            raise CheckpointError(f"{path} lacks {name}. Is it whole, and is this the base it was trained on?")
        if stored[name].shape != shape:
            raise CheckpointError(
                f"{name} in {path} has the shape {stored[name].shape}, but the base and r = {rank} call for {shape}. "
                "Is this the base it was trained on?"
            )
        return stored[name].read().astype(np.float32, copy=False)

    pairs = {}
    for module in modules:
        outputs, inputs = shapes[f"{module}.weight"]
        pairs[module] = read(module, "A", (rank, inputs)), read(module, "B", (outputs, rank))
    scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
    return Adapter(pairs, scale, config.get("lora_dropout") or 0.0)


def write_adapter(folder: Path, adapter: Adapter, base: str) -> None:
    alpha = adapter.scale * adapter.rank
    config = {
        "peft_type": "LORA",
        "task_type": "FEATURE_EXTRACTION",
        "base_model_name_or_path": base,
        "r": adapter.rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": adapter.dropout,
        "bias": "none",
        "inference_mode": True,
        "target_modules": sorted(
            {module if adapter.partial else module.rpartition(".")[2] for module in adapter.pairs}
        ),
    }
    write_json(folder / ADAPTER_CONFIG, config)
    tensors = {
        _tensor_name(module, side): np.asarray(matrix, np.float32)
        for module, pair in adapter.pairs.items()
        for side, matrix in zip("AB", pair, strict=True)
    }
    write_tensors(folder / ADAPTER_WEIGHTS, tensors)


def _tensor_name(module: str, side: str) -> str:
    return f"base_model.model.{module}.lora_{side}.weight"


def _read_config(path: Path) -> dict[str, Any]:
    config = read_json(path)
    for key, value in config.items():
        if value and key not in _UNDERSTOOD and value not in _CHOICES.get(key, ()):
            raise CheckpointError(
                f"{path} sets {key} = {value!r}, which changes the adapter's arithmetic and is not supported. "
                "Merge the adapter with PEFT and save full weights."
            )
    if type(config.get("r")) is not int or config["r"] < 1 or type(config.get("lora_alpha")) not in (int, float):
        raise CheckpointError(f"{path} must give r, a positive integer, and lora_alpha, a number.")
    return config


def _targeted_modules(config: dict[str, Any], geometry: Geometry) -> dict[str, None]:
    """The modules that a plain list of targets promises, in order. With a pattern or a filter, the tensors decide."""
    targets = config.get("target_modules")
    if not isinstance(targets, list) or config.get("exclude_modules") or config.get("layers_to_transform") is not None:
        return {}
    endings = tuple(f".{target}.weight" for target in targets)
    return {name.removesuffix(".weight"): None for name in geometry.tensor_shapes() if f".{name}".endswith(endings)}
