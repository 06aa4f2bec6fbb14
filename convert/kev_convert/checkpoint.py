"""A checkpoint in upstream's release layout: opened without merging, or written."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from tokenizers import Tokenizer

from kev_convert.backbone import StoredBackbone, shard_names, write_backbone
from kev_convert.digests import sha256
from kev_convert.errors import CheckpointError
from kev_convert.files import new_folder, write_json
from kev_convert.formats.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, Adapter, read_adapter, write_adapter
from kev_convert.formats.config import CONFIG
from kev_convert.formats.head import HEAD, Head, checked_head, pointer_tensors, read_head, write_head
from kev_convert.formats.manifest import MANIFEST
from kev_convert.formats.reading import require
from kev_convert.formats.tensors import ALL, Array, Weights
from kev_convert.formats.tokenizer import TOKENIZER, read_tokenizer, write_tokenizer
from kev_convert.store.origin import HubId, Origin, locate, open_origin


class Checkpoint:
    """Opening one fetches only its small files. `backbone.read` gives a tensor unmerged, and `read` merged."""

    def __init__(self, origin: Origin, base: Path | None = None, lora_scale: float = 1.0) -> None:
        self.origin, self.folder, self.base, self.lora_scale = origin, origin.folder, base, lora_scale
        head = read_release_head(origin)
        if head.weights == "lora":
            origin.fetch(ADAPTER_CONFIG)
        self.is_lora = ADAPTER_CONFIG in origin.names()
        if head.weights != ("lora" if self.is_lora else "full"):
            raise CheckpointError(
                f"{HEAD} of {origin} says weights = {head.weights!r}, but "
                f"{ADAPTER_CONFIG} is {'there' if self.is_lora else 'missing'}. Copy the checkpoint again, whole."
            )
        if not self.is_lora and lora_scale != 1:
            raise CheckpointError("KEV_LORA_SCALE is set, but this checkpoint has full weights. Unset it.")
        self.backbone = StoredBackbone(self._base_origin(head) if self.is_lora else origin)
        self.geometry = self.backbone.geometry
        self.head = replace(head, tensors=checked_head(head.tensors, self.geometry.hidden_size, origin.folder / HEAD))

    @cached_property
    def adapter(self) -> Adapter | None:
        if not self.is_lora:
            return None
        adapter = read_adapter(self.origin.fetch(ADAPTER_CONFIG, ADAPTER_WEIGHTS), self.geometry)
        return replace(adapter, scale=adapter.scale * self.lora_scale)

    def tokenizer(self) -> Tokenizer:
        if (self.origin.fetch(TOKENIZER) / TOKENIZER).exists():
            tokenizer = read_tokenizer(self.folder)
        else:
            base = self.backbone if self.is_lora else StoredBackbone(self._base_origin(self.head))
            tokenizer = base.tokenizer()
        if (size := max(tokenizer.get_vocab().values(), default=0) + 1) > self.geometry.vocab_size:
            raise CheckpointError(
                f"The {TOKENIZER} of {self.folder} has {size:,} tokens, but {CONFIG} in "
                f"{self.backbone.origin.folder} has room for {self.geometry.vocab_size:,}. Is this the right base?"
            )
        return tokenizer

    def read(self, name: str, rows: slice = ALL) -> Array:
        adapter, weight = self.adapter, self.backbone.read(name, rows)
        return adapter.merged(name, rows, weight) if adapter else weight

    def require_unchanged(self) -> None:
        """Call this after reading: it raises if the checkpoint or its base was written to meanwhile."""
        self.origin.require_unchanged()
        self.backbone.origin.require_unchanged()

    def digests(self) -> tuple[str, str | None]:
        """The SHA-256 of `head.pt`, and of the adapter if there is one."""
        return sha256(self.folder / HEAD), sha256(self.folder / ADAPTER_WEIGHTS) if self.adapter else None

    def files(self) -> list[Path]:
        """The paths whose permissions a copy must not exceed."""
        return [self.folder, self.folder / HEAD]

    def _base_origin(self, head: Head) -> Origin:
        if self.base is not None:
            return open_origin(self.base.expanduser().resolve())
        try:
            location = locate(head.base)
            return open_origin(HubId(location.repo, head.base_revision) if isinstance(location, HubId) else location)
        except CheckpointError as error:
            raise CheckpointError(
                f"This checkpoint needs its base, {head.base}; if you have a copy, pass it as --base DIR. {error}"
            ) from None


def read_release_head(origin: Origin) -> Head:
    if MANIFEST in origin.names() and HEAD not in origin.names():
        raise CheckpointError(f"{origin} is a converted model. Name the checkpoint that it was converted from.")
    if not (path := origin.fetch(HEAD) / HEAD).exists():
        raise CheckpointError(f"{origin} is not a whole Kev model: it has neither {HEAD} nor {MANIFEST}.")
    return read_head(path)


def trained_digests(folder: Path) -> dict[str, str]:
    """A digest of each part of a release that training changes, by file name. Calibrating changes none of them."""
    head = b"".join(tensor.tobytes() for _, tensor in sorted(pointer_tensors(read_head(folder / HEAD).tensors).items()))
    weights = [ADAPTER_WEIGHTS] if (folder / ADAPTER_CONFIG).exists() else shard_names(Origin(folder))
    return {HEAD: hashlib.sha256(head).hexdigest()} | {name: sha256(require(folder / name)) for name in weights}


def open_checkpoint(model: str, *, base: Path | None = None) -> Checkpoint:
    """A release by short name, Hub id[@revision] or folder. `base` is a local copy of its base."""
    return Checkpoint(open_origin(locate(model)), base)


def write_release(
    out: Path,
    head: Head,
    tokenizer: Tokenizer,
    weights: Adapter | Weights,
    notes: Mapping[str, object] | None = None,
    sources: Iterable[Path] = (),
) -> None:
    """Write an adapter or full bf16 weights as upstream does. `notes` maps the names of more files to their JSON.

    The folder is no more readable than `sources`.
    """
    with new_folder(out, sources) as folder:
        if isinstance(weights, Adapter):
            write_adapter(folder, weights, head.base)
            head = replace(head, weights="lora", lora=weights.rank)
        else:
            write_backbone(folder, weights)
            head = replace(head, weights="full", weights_dtype="bf16", lora=0)
        write_head(folder / HEAD, head)
        write_tokenizer(folder, tokenizer)
        for name, value in (notes or {}).items():
            write_json(folder / name, value)
