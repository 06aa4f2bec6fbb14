"""A converted folder: an mlx-lm model plus the head, the tokenizer and `kev.json`."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self, cast

import numpy as np
from tokenizers import Tokenizer

from kev_convert.backbone import EMBEDDING, check_shapes, shard_names
from kev_convert.files import damaged, require
from kev_convert.formats.config import load_geometry
from kev_convert.formats.head import checked_head
from kev_convert.formats.manifest import Check, Manifest, read_manifest, write_manifest
from kev_convert.formats.tensors import ALL, Array, StoredTensor, open_tensors
from kev_convert.formats.tokenizer import TOKENIZER, read_tokenizer
from kev_convert.geometry import Geometry
from kev_convert.store.origin import Origin

if TYPE_CHECKING:
    import mlx.core as mx

HEAD_TENSORS = "head.safetensors"


def mlx_lm_prefix(geometry: Geometry) -> str:
    return "language_model.model." if geometry.architecture == "qwen3_5" else "model."


@dataclass(frozen=True)
class Converted:
    folder: Path
    geometry: Geometry
    manifest: Manifest
    stored: dict[str, StoredTensor] = field(repr=False, compare=False)
    head_tensors: dict[str, Array] = field(repr=False, compare=False)

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Check that every file is there and whole. Of the backbone, only the headers are read."""
        manifest, geometry = read_manifest(folder), load_geometry(folder)
        tensors = open_tensors(folder / name for name in shard_names(Origin(folder)))
        stored = {name.removeprefix(mlx_lm_prefix(geometry)): tensor for name, tensor in tensors.items()}
        plan = manifest.precision.plan(geometry)
        check_shapes(stored, {name: spec.shape for name, spec in plan.items()}, folder)
        for name, spec in plan.items():
            if stored[name].dtype != spec.dtype:
                raise damaged(stored[name].path, f"{name} is {stored[name].dtype}, and kev.json implies {spec.dtype}")
        require(folder / TOKENIZER)
        head = {name: tensor.read() for name, tensor in open_tensors([folder / HEAD_TENSORS]).items()}
        return cls(folder, geometry, manifest, stored, checked_head(head, geometry.hidden_size, folder / HEAD_TENSORS))

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder)

    def head(self) -> "dict[str, mx.array]":
        import mlx.core as mx

        return {name: mx.array(tensor) for name, tensor in self.head_tensors.items()}

    def embedding(self) -> np.memmap[Any, Any]:
        return self.stored[EMBEDDING].map()

    def weights(self) -> "dict[str, mx.array]":
        """Every tensor but the embedding table. They are lazy: evaluate them in the thread that asked."""
        import mlx.core as mx

        paths = {tensor.path for tensor in self.stored.values()}
        files = {path: cast("dict[str, mx.array]", mx.load(str(path))) for path in paths}
        return {name: files[tensor.path][tensor.name] for name, tensor in self.stored.items() if name != EMBEDDING}

    def read(self, name: str, rows: slice = ALL) -> Array:
        """Rows of an unquantized tensor, in fp32."""
        return self.stored[name].read(rows).astype(np.float32, copy=False)

    def record_check(self, check: Check) -> Self:
        write_manifest(self.folder, replace(read_manifest(self.folder), check=check))
        return replace(self, manifest=replace(self.manifest, check=check))
