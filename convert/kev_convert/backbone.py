"""A backbone stored in Hugging Face's layout, translated to and from ours.

In ours, names have no prefix, the convolution is [channels, width, 1], and zero-centred norms have their 1 added.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

from kev_convert.digests import sha256
from kev_convert.embedding import EmbeddingFile
from kev_convert.errors import CheckpointError
from kev_convert.files import write_json
from kev_convert.formats.config import CONFIG, geometry_config, load_geometry
from kev_convert.formats.manifest import MANIFEST
from kev_convert.formats.reading import damaged, read_json
from kev_convert.formats.tensors import (
    ALL,
    BFLOAT16,
    INDEX,
    Array,
    StoredTensor,
    TensorSpec,
    Weights,
    open_tensors,
    row_blocks,
    write_shards,
)
from kev_convert.formats.tokenizer import TOKENIZER, TOKENIZER_CONFIG, repair_tokenizer
from kev_convert.geometry import EMBEDDING, Geometry, Shapes
from kev_convert.store.origin import Origin, locate, open_origin

_PREFIXES = ("model.language_model.", "model.")


@dataclass(frozen=True)
class ArrayWeights:
    """Weights that are already in memory."""

    geometry: Geometry
    tensors: Mapping[str, Array]

    def read(self, name: str, rows: slice = ALL) -> Array:
        return np.asarray(self.tensors[name][rows], np.float32)


class StoredBackbone:
    """A base, or the weights of a full checkpoint. Shards are downloaded when they are first read."""

    def __init__(self, origin: Origin) -> None:
        self.origin = origin
        folder = origin.fetch(CONFIG)
        config = read_json(folder / CONFIG)
        if MANIFEST in origin.names() or config.get("quantization") or config.get("quantization_config"):
            raise CheckpointError(f"{folder} is already converted or quantized. The original weights are needed.")
        self.geometry = load_geometry(folder)
        self.shards = shard_names(origin)

    @cached_property
    def stored(self) -> dict[str, StoredTensor]:
        folder = self.origin.fetch(*self.shards)
        everything = open_tensors(folder / name for name in self.shards)
        if f"language_model.model.{EMBEDDING}" in everything:
            raise CheckpointError(f"{folder} is already converted for mlx-lm. The original weights are needed.")
        stored = {ours: tensor for name, tensor in everything.items() if (ours := _our_name(name))}
        check_shapes(stored, stored_shapes(self.geometry), folder)
        return stored

    def read(self, name: str, rows: slice = ALL) -> Array:
        values = self.stored[name].read(rows).astype(np.float32, copy=False)
        return _swap_convolution(values + 1 if _zero_centred(self.geometry, name) else values)

    def embedding(self) -> EmbeddingFile:
        tensor = self.stored[EMBEDDING]
        return EmbeddingFile(tensor, sha256(tensor.path))

    def tokenizer(self) -> Tokenizer:
        return repair_tokenizer(self.origin.fetch(TOKENIZER, TOKENIZER_CONFIG))


def open_base(base: str | Path) -> StoredBackbone:
    """A bare base model: a folder or a Hub id[@revision]."""
    return StoredBackbone(open_origin(base.resolve() if isinstance(base, Path) else locate(base)))


def shard_names(origin: Origin) -> list[str]:
    """The files that hold the text backbone. A shard with only vision, MTP or LM-head tensors is left out."""
    if INDEX in origin.names():
        path = origin.fetch(INDEX) / INDEX
        weight_map = read_json(path).get("weight_map")
        if not isinstance(weight_map, dict) or any(Path(str(file)).name != file for file in weight_map.values()):
            raise damaged(path, "its weight_map does not name files of this folder")
        names = {file for name, file in weight_map.items() if _our_name(name.removeprefix("language_model."))}
    else:
        names = {name for name in origin.names() if name.startswith("model") and name.endswith(".safetensors")}
    if not names:
        origin.fetch("model.safetensors")  # raises if the cause is an unfinished download
        raise CheckpointError(f"{origin} has no model*.safetensors. Is it the whole model?")
    return sorted(names)


def check_shapes(stored: Mapping[str, StoredTensor], expected: Shapes, folder: Path) -> None:
    for name, shape in expected.items():
        if name not in stored:
            raise CheckpointError(
                f"{folder} lacks the tensor {name}, which its {CONFIG} calls for. Is a shard missing?"
            )
        if (tensor := stored[name]).shape != shape:
            raise CheckpointError(
                f"{tensor.name} in {tensor.path} has the shape {tensor.shape}, but {CONFIG} calls for {shape}. "
                "These files are not of one model."
            )
    for name, tensor in stored.items():
        if name not in expected:
            raise CheckpointError(f"{tensor.path} holds {tensor.name}, which has no place in the model of {CONFIG}.")


def write_backbone(folder: Path, weights: Weights, *, as_base: bool = False) -> None:
    """Write bf16 shards and their config, named as in a full checkpoint or as in a base."""
    geometry, config = weights.geometry, geometry_config(weights.geometry) | {"dtype": "bfloat16"}
    prefix = "model." if as_base else ""
    if geometry.architecture == "qwen3_5":
        config["model_type"] = "qwen3_5_text"
        if as_base:
            prefix, config = "model.language_model.", {"model_type": "qwen3_5", "text_config": config}

    def stored(name: str, rows: slice) -> Array:
        values = weights.read(name, rows)
        return _swap_convolution(values - 1 if _zero_centred(geometry, name) else values)

    shapes = stored_shapes(geometry)
    plan = {prefix + name: TensorSpec(BFLOAT16, shape) for name, shape in shapes.items()}
    blocks = ((prefix + name, stored(name, rows)) for name, shape in shapes.items() for rows in row_blocks(shape))
    write_shards(folder, plan, blocks)
    write_json(folder / CONFIG, config)


def _our_name(stored_name: str) -> str | None:
    name = next((stored_name.removeprefix(p) for p in _PREFIXES if stored_name.startswith(p)), stored_name)
    return name if name.startswith(("embed_tokens.", "layers.", "norm.")) and not name.endswith("inv_freq") else None


def stored_shapes(geometry: Geometry) -> Shapes:
    return {name: (shape[0], *shape[:0:-1]) for name, shape in geometry.tensor_shapes().items()}


def _swap_convolution(values: Array) -> Array:
    return np.ascontiguousarray(values.swapaxes(1, 2)) if values.ndim == 3 else values


def _zero_centred(geometry: Geometry, name: str) -> bool:
    is_norm = name.endswith("norm.weight") and not name.endswith("linear_attn.norm.weight")
    return is_norm and geometry.architecture == "qwen3_5"
