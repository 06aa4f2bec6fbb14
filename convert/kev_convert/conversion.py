"""Writing a converted folder, a block of rows at a time."""

import json
import shutil
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from kev_convert.backbone import shard_names
from kev_convert.checkpoint import Checkpoint
from kev_convert.console import progress
from kev_convert.converted import HEAD_TENSORS, Converted, file_digests, mlx_lm_prefix
from kev_convert.errors import CheckpointError
from kev_convert.files import write_json
from kev_convert.formats.adapter import ADAPTER_WEIGHTS
from kev_convert.formats.config import CONFIG, geometry_config
from kev_convert.formats.manifest import MANIFEST, Manifest, Provenance, write_manifest
from kev_convert.formats.precision import GROUP_SIZE, Precision, narrowed
from kev_convert.formats.tensors import Blocks, row_blocks, write_shards, write_tensors
from kev_convert.formats.tokenizer import TOKENIZER, write_tokenizer
from kev_convert.store.budget import default_dtype, disk_needed, require_disk
from kev_convert.store.origin import Origin

Source = Checkpoint | Converted


def fetch_converted(origin: Origin) -> Converted:
    return Converted.open(origin.fetch(MANIFEST, CONFIG, TOKENIZER, HEAD_TENSORS, *shard_names(origin)))


def choose_precision(source: Source | None, dtype: str | None, bits: int | None) -> Precision:
    """The precision that was asked for, or else a converted source's own, or else the platform's default."""
    if not isinstance(source, Converted):
        return Precision(dtype or default_dtype(), bits)
    own = source.manifest
    if bits and own.bits and bits != own.bits:
        raise CheckpointError(f"{source.folder} is quantized to {own.bits} bits. Convert {own.source} itself instead.")
    return Precision(dtype or own.dtype, own.bits if bits is None else bits)


def require_space(model: str, source: Source, precision: Precision, out: Path) -> None:
    downloads = []
    if isinstance(source, Checkpoint):
        files = [(source.origin, [ADAPTER_WEIGHTS, TOKENIZER]), (source.backbone.origin, source.backbone.shards)]
        downloads = [(origin.folder, origin.bytes_to_fetch(names)) for origin, names in files]
    require_disk(model, source.geometry, precision, out, downloads)


def write_converted(folder: Path, model: str, source: Source, precision: Precision) -> None:
    """Fill an empty folder. Whatever is small is read, and so checked, before any shard is downloaded."""
    geometry, plan = source.geometry, precision.plan(source.geometry)
    write_tokenizer(folder, source.tokenizer())
    if (source.folder / TOKENIZER).exists():
        shutil.copyfile(source.folder / TOKENIZER, folder / TOKENIZER)  # byte for byte, so that its hash is the same

    blocks: Blocks = precision.blocks(source)
    if isinstance(source, Checkpoint):
        manifest, head = _new_manifest(model, source, precision), source.head.tensors
        source.backbone.read("norm.weight")  # downloads show their own progress, so finish them before ours starts
    else:
        manifest, head = _updated_manifest(source.manifest, precision), source.head_tensors
        if source.manifest.bits:
            blocks = _recast(source, precision)
    write_tensors(folder / HEAD_TENSORS, head)

    prefix = mlx_lm_prefix(geometry)
    with progress(f"Converting {model} to {precision}", disk_needed(geometry, precision)) as advance:

        def named_blocks() -> Blocks:
            for name, block in blocks:
                yield prefix + name, block
                advance(block.nbytes)

        write_shards(folder, {prefix + name: spec for name, spec in plan.items()}, named_blocks())
    config = geometry_config(geometry) | {"dtype": precision.dtype}
    if precision.bits:
        quantization = {"group_size": GROUP_SIZE, "bits": precision.bits, "mode": "affine"}
        config |= {"quantization": quantization, "quantization_config": quantization}
    write_json(folder / CONFIG, config)
    source.require_unchanged()
    write_manifest(folder, replace(manifest, sha256=file_digests(folder)))


def _new_manifest(model: str, source: Checkpoint, precision: Precision) -> Manifest:
    head, adapter, hub, base_hub = source.head, source.adapter, source.origin.hub, source.backbone.origin.hub
    fit, (head_sha256, adapter_sha256) = head.notes.get("temperature_fit"), source.digests()
    return Manifest(
        source=model,
        base=head.base,
        base_revision=head.base_revision,
        lora=adapter.rank if adapter else 0,
        release_date=source.origin.release_date(),
        temperature=head.temperature,
        temperature_fit=json.loads(json.dumps(fit, default=str, skipkeys=True)) if isinstance(fit, dict) else None,
        dtype=precision.dtype,
        bits=precision.bits,
        provenance=Provenance(
            repo=hub.repo if hub else None,
            commit=hub.revision if hub else None,
            base_commit=base_hub.revision if adapter and base_hub else None,
            head_sha256=head_sha256,
            adapter_sha256=adapter_sha256,
            lora_scale=source.lora_scale,
            converter=f"kev-mlx {version('kev-mlx')}",
        ),
    )


def _updated_manifest(old: Manifest, precision: Precision) -> Manifest:
    if precision == old.precision:
        return old
    rounded_to = old.provenance.rounded_to or (old.dtype if old.dtype not in ("float32", precision.dtype) else None)
    provenance = replace(old.provenance, rounded_to=rounded_to)
    return replace(old, dtype=precision.dtype, bits=precision.bits, check=None, provenance=provenance)


def _recast(source: Converted, precision: Precision) -> Blocks:
    """A quantized model in another type: the packed values stay as they are."""
    for name, spec in precision.plan(source.geometry).items():
        for rows in row_blocks(spec.shape):
            yield name, narrowed(name, source.stored[name].read(rows), spec)
