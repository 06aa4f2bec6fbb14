"""A converted folder: an mlx-lm model plus the head, the tokenizer and `kev.json`."""

import hashlib
import json
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Self, cast

import numpy as np
from tokenizers import Tokenizer

from kev_convert.backbone import check_shapes, shard_names
from kev_convert.digests import json_sha256, sha256
from kev_convert.embedding import EmbeddingFile
from kev_convert.errors import CheckpointError, ModelChangedError
from kev_convert.formats.config import CONFIG, load_geometry
from kev_convert.formats.head import checked_head
from kev_convert.formats.manifest import MANIFEST, Check, Manifest, read_manifest, write_manifest
from kev_convert.formats.reading import damaged, require
from kev_convert.formats.tensors import ALL, Array, StoredTensor, open_tensors
from kev_convert.formats.tokenizer import TOKENIZER, read_tokenizer
from kev_convert.geometry import EMBEDDING, Geometry
from kev_convert.store.origin import Origin

if TYPE_CHECKING:
    import mlx.core as mx

HEAD_TENSORS = "head.safetensors"


def mlx_lm_prefix(geometry: Geometry) -> str:
    return "language_model.model." if geometry.architecture == "qwen3_5" else "model."


def file_digests(folder: Path) -> dict[str, str]:
    """The SHA-256 of each file that decides a converted model's answers, except `kev.json`, which records them."""
    names = CONFIG, HEAD_TENSORS, TOKENIZER, *shard_names(Origin(folder))
    return {name: sha256(require(folder / name)) for name in names}


@dataclass(frozen=True)
class Converted:
    folder: Path
    geometry: Geometry
    manifest: Manifest
    stored: dict[str, StoredTensor] = field(repr=False, compare=False)
    head_tensors: dict[str, Array] = field(repr=False, compare=False)
    digests: dict[str, str] = field(repr=False)  # of its files, when it was opened

    @classmethod
    def open(cls, folder: Path) -> Self:
        """Check that every file is there and whole. A large file is hashed only if it is new or has changed."""
        folder = folder.resolve()  # a link may be moved to another model later
        manifest, digests, geometry = read_manifest(folder), file_digests(folder), load_geometry(folder)
        tensors = open_tensors(folder / name for name in shard_names(Origin(folder)))
        stored = {name.removeprefix(mlx_lm_prefix(geometry)): tensor for name, tensor in tensors.items()}
        plan = manifest.precision.plan(geometry)
        check_shapes(stored, {name: spec.shape for name, spec in plan.items()}, folder)
        for name, spec in plan.items():
            if stored[name].dtype != spec.dtype:
                raise damaged(stored[name].path, f"{name} is {stored[name].dtype}, and kev.json implies {spec.dtype}")
        head = {name: tensor.read() for name, tensor in open_tensors([folder / HEAD_TENSORS]).items()}
        head = checked_head(head, geometry.hidden_size, folder / HEAD_TENSORS)
        for name in sorted({*manifest.sha256, *digests}) if manifest.sha256 else ():
            if manifest.sha256.get(name) != digests.get(name):
                reason = f"its SHA-256 is not the one in {MANIFEST}: it was changed, or is from another model"
                raise damaged(require(folder / name), reason)
        return cls(folder, geometry, manifest, stored, head, digests)

    @property
    def fingerprint(self) -> str:
        """Identifies the weights, head, tokenizer, config and calibration by content, wherever the folder lies."""
        return json_sha256([self.digests, self.manifest.temperature])

    @cached_property
    def lineage(self) -> str:
        """Identifies the checkpoint and base that this came from, at any precision and calibration.

        The norms stand for the backbone: they are stored exactly at every precision, and training moves them.
        """
        provenance = self.manifest.provenance
        digest = hashlib.sha256(json.dumps([provenance.adapter_sha256, provenance.lora_scale]).encode())
        for name in ("q.weight", "q.bias", "k.weight", "k.bias"):
            digest.update(self.head_tensors[name].tobytes())
        for name in sorted(name for name in self.stored if name.endswith("norm.weight")):
            digest.update(self.read(name).tobytes())
        return digest.hexdigest()

    def require_unchanged(self) -> None:
        """Call this after reading from the folder: it raises unless all that was read is of this one model."""
        try:
            unchanged = Converted.open(self.folder).digests == self.digests
        except (CheckpointError, OSError):
            unchanged = False
        if not unchanged:
            raise ModelChangedError(f"{self.folder} changed while it was being read. Try again when it is whole.")

    def files(self) -> list[Path]:
        """The paths whose permissions a copy must not exceed."""
        return [self.folder, self.folder / HEAD_TENSORS]

    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.folder)

    def embedding(self) -> EmbeddingFile:
        return self._embedding

    @cached_property
    def _embedding(self) -> EmbeddingFile:
        tensor = self.stored[EMBEDDING]
        return EmbeddingFile(tensor, self.digests[tensor.path.name])

    def weights(self) -> "dict[str, mx.array]":
        """Every tensor but the embedding table. They are lazy: evaluate them in the thread that asked."""
        import mlx.core as mx

        paths = {tensor.path for tensor in self.stored.values()}
        files = {path: cast("dict[str, mx.array]", mx.load(str(path))) for path in paths}
        return {name: files[tensor.path][tensor.name] for name, tensor in self.stored.items() if name != EMBEDDING}

    def read(self, name: str, rows: slice = ALL) -> Array:
        """Rows of an unquantized tensor, in fp32."""
        return self.stored[name].read(rows).astype(np.float32, copy=False)

    def record_check(self, check: Check) -> None:
        write_manifest(self.folder, replace(read_manifest(self.folder), check=check))
