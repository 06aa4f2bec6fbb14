"""From any name of a model to a converted one."""

import math
import os
from dataclasses import replace
from pathlib import Path

from kev_convert.backbone import shard_names
from kev_convert.checkpoint import Checkpoint
from kev_convert.console import say
from kev_convert.conversion import Source, choose_precision, fetch_converted, require_space, write_converted
from kev_convert.converted import Converted
from kev_convert.errors import CheckpointError
from kev_convert.files import clear_abandoned, new_folder, require_vacant
from kev_convert.formats.config import CONFIG, load_geometry
from kev_convert.formats.manifest import read_manifest
from kev_convert.precision import Precision
from kev_convert.store.budget import require_disk, require_memory
from kev_convert.store.cache import PUBLISHED, Entry, Identity, clear_interrupted, exclusive, read_entry, write_record
from kev_convert.store.origin import MANIFEST, Origin, locate, open_origin, stamp


def resolve(model: str, *, base: Path | None = None, dtype: str | None = None, bits: int | None = None) -> Converted:
    """A short name, Hub id[@revision], release folder or converted folder, as a converted model that fits here.

    It is converted into KEV_MLX_HOME if need be. Once it is there, the network is not touched.
    """
    identity = identify(model, base)
    converted = _find(identity, dtype, bits)
    if converted is None:
        with exclusive(identity.entry(PUBLISHED)):
            converted = _find(identity, dtype, bits) or _convert_into_cache(model, identity, dtype, bits)
    require_memory(model, converted.geometry, converted.manifest.precision)
    _tell_of_rounding(converted)
    return replace(converted, manifest=replace(converted.manifest, source=model))


def find_converted(
    model: str, *, base: Path | None = None, dtype: str | None = None, bits: int | None = None
) -> Converted | None:
    """What `resolve` would return, if that needs no download and no conversion."""
    return _find(identify(model, base), dtype, bits)


def convert(
    model: str,
    out: Path,
    *,
    base: Path | None = None,
    dtype: str | None = None,
    bits: int | None = None,
    check_memory: bool = True,
) -> Converted:
    """Convert into a new folder, which can be copied to another machine or uploaded to the Hub."""
    require_vacant(out)
    clear_abandoned(out.resolve().parent)
    identity = identify(model, base)
    source: Source | None = _find(identity, dtype, bits) or _original(identity)
    if source is None:
        origin = open_origin(identity.location)
        if MANIFEST in origin.names():
            _require_room_to_fetch(model, origin, out, dtype, bits, check_memory)
        source = _open(identity, origin)
    precision = choose_precision(source, dtype, bits)
    if check_memory:
        require_memory(model, source.geometry, precision)
    require_space(model, source, precision, out)
    with new_folder(out) as folder:
        write_converted(folder, model, source, precision)
    converted = Converted.open(out)
    _tell_of_rounding(converted)
    return converted


def open_source(model: str, *, base: Path | None = None) -> Source:
    """What a conversion of this model reads: its `read` gives the merged weights in fp32, unless it is quantized."""
    identity = identify(model, base)
    return _original(identity) or _open(identity, open_origin(identity.location))


def refresh(entry: Entry) -> None:
    """Convert a cached model again, from what its source holds now. The old one stays until the new one is whole."""
    with exclusive(entry.folder):
        source = _open(entry.identity, open_origin(entry.identity.location))
        if entry.folder.name == PUBLISHED:
            precision = choose_precision(source, None, None)
        else:
            precision = Precision.parse(entry.folder.name)
        _store(entry.model, entry.identity, source, precision, entry.folder)


def identify(model: str, base: Path | None = None) -> Identity:
    text = os.environ.get("KEV_LORA_SCALE") or "1"
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise CheckpointError(f"KEV_LORA_SCALE is {text!r}; it must be a number, such as 0.5.")
    return Identity(locate(model), Path(base).expanduser().resolve() if base else None, scale)


def _find(identity: Identity, dtype: str | None, bits: int | None) -> Converted | None:
    original = _original(identity)
    precision = choose_precision(original, dtype, bits)
    if original and original.manifest.precision == precision:
        return original
    return _cached(identity.entry(precision))


def _original(identity: Identity) -> Converted | None:
    """The model itself, if it was already converted where it came from and is on this machine."""
    location = identity.location
    if not isinstance(location, Path):
        return _cached(identity.entry(PUBLISHED))
    return _unscaled(identity, Converted.open(location)) if (location / MANIFEST).exists() else None


def _unscaled(identity: Identity, converted: Converted) -> Converted:
    if identity.lora_scale not in (1, converted.manifest.provenance.lora_scale):
        raise CheckpointError(
            f"KEV_LORA_SCALE is set, but the adapter of {identity.location} is already merged. "
            "Unset it, or name the checkpoint that this was converted from."
        )
    return converted


def _cached(folder: Path) -> Converted | None:
    entry = read_entry(folder)
    if entry is None or not entry.fresh:
        return None
    try:
        return Converted.open(folder)
    except CheckpointError as error:
        raise CheckpointError(f"{error} Or run `kev-mlx models --refresh {entry.model}`.") from None


def _open(identity: Identity, origin: Origin) -> Source:
    if MANIFEST not in origin.names():
        return Checkpoint(origin, identity.base, identity.lora_scale)
    return _unscaled(identity, fetch_converted(origin))


def _convert_into_cache(model: str, identity: Identity, dtype: str | None, bits: int | None) -> Converted:
    source: Source | None = _original(identity)
    if source is None:
        origin = open_origin(identity.location)
        if MANIFEST in origin.names():
            entry = identity.entry(PUBLISHED)
            _require_room_to_fetch(model, origin, entry, dtype, bits)
            published = _open(identity, origin)
            source = _store(model, identity, published, choose_precision(published, None, None), entry)
            if found := _find(identity, dtype, bits):
                return found
        else:
            source = _open(identity, origin)
    precision = choose_precision(source, dtype, bits)
    require_memory(model, source.geometry, precision)
    return _store(model, identity, source, precision, identity.entry(precision))


def _require_room_to_fetch(
    model: str, origin: Origin, out: Path, dtype: str | None, bits: int | None, check_memory: bool = True
) -> None:
    """Opening a converted model from the Hub downloads all of it, so its small files are asked first."""
    folder = origin.fetch(MANIFEST, CONFIG)
    own, geometry = read_manifest(folder), load_geometry(folder)
    precision = Precision(dtype or own.dtype, bits or own.bits)
    if check_memory:
        require_memory(model, geometry, precision)
    require_disk(model, geometry, precision, out, [(folder, origin.bytes_to_fetch(shard_names(origin)))])


def _store(model: str, identity: Identity, source: Source, precision: Precision, entry: Path) -> Converted:
    if isinstance(source, Checkpoint):
        stamps = {str(o.folder): o.stamp for o in (source.origin, source.backbone.origin) if o.stamp}
    else:
        stamps = {} if entry.name == PUBLISHED else {str(source.folder): stamp(source.folder)}
    clear_interrupted()
    require_space(model, source, precision, entry)
    with new_folder(entry, replace=True) as folder:
        write_converted(folder, model, source, precision)
        write_record(folder, model, identity, stamps)
    return Converted.open(entry)


def _tell_of_rounding(converted: Converted) -> None:
    manifest = converted.manifest
    if (rounded_to := manifest.provenance.rounded_to) not in (None, manifest.dtype):
        say(
            f"These {manifest.dtype} weights come from a {rounded_to} copy and keep its rounding. "
            f"For true {manifest.dtype}, convert the original checkpoint, {manifest.source}."
        )
