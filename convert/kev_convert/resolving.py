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
from kev_convert.formats.head import HEAD, read_head
from kev_convert.formats.manifest import MANIFEST, read_manifest
from kev_convert.formats.precision import Precision
from kev_convert.store.budget import require_disk, require_memory
from kev_convert.store.cache import PUBLISHED, CacheEntry, CacheKey, clear_interrupted, locked, read_entry, write_record
from kev_convert.store.origin import Origin, locate, open_origin, refuse_fitted, stamp
from kev_convert.store.releases import release_name


def resolve(
    model: str | Path, *, base: Path | None = None, dtype: str | None = None, bits: int | None = None
) -> Converted:
    """A short name, Hub id[@revision], release folder or converted folder, as a converted model that fits here.

    It is converted into KEV_MLX_HOME if need be. Once it is there, the network is not touched.
    """
    key = cache_key(model := os.fspath(model), base)
    converted = _find(key, dtype, bits)
    if converted is None:
        with locked(key.entry(PUBLISHED)):
            converted = _find(key, dtype, bits) or _convert_into_cache(model, key, dtype, bits)
    require_memory(model, converted.geometry, converted.manifest.precision)
    _warn_if_rounded(converted)
    return replace(converted, manifest=replace(converted.manifest, source=model))


def find_converted(
    model: str, *, base: Path | None = None, dtype: str | None = None, bits: int | None = None
) -> Converted | None:
    """What `resolve` would return, if that needs no download and no conversion."""
    return _find(cache_key(model, base), dtype, bits)


def convert(
    model: str | Path,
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
    key = cache_key(model := os.fspath(model), base)
    source: Source | None = _find(key, dtype, bits) or _already_converted(key)
    source = source or _open_if_it_fits(model, key, out, dtype, bits, check_memory)
    precision = choose_precision(source, dtype, bits)
    if check_memory:
        require_memory(model, source.geometry, precision)
    require_space(model, source, precision, out)
    with new_folder(out, source.files()) as folder:
        write_converted(folder, model, source, precision)
    converted = Converted.open(out)
    _warn_if_rounded(converted)
    return converted


def open_source(model: str, *, base: Path | None = None) -> Source:
    """The weights that a conversion starts from. Their `read` gives them merged and in fp32, unless quantized."""
    key = cache_key(model, base)
    return _already_converted(key) or _open(key, open_origin(key.location))


def refresh(entry: CacheEntry) -> None:
    """Convert a cached model again, from what its source holds now. The old one stays until the new one is whole."""
    with locked(entry.folder):
        source = _open(entry.key, open_origin(entry.key.location))
        variant = entry.folder.name
        precision = choose_precision(source, None, None) if variant == PUBLISHED else Precision.parse(variant)
        _store(entry.model, entry.key, source, precision, entry.folder)


def cache_key(model: str, base: Path | None = None) -> CacheKey:
    refuse_fitted(model)
    text = os.environ.get("KEV_LORA_SCALE") or "1"
    try:
        scale = float(text)
    except ValueError:
        scale = math.nan
    if not math.isfinite(scale):
        raise CheckpointError(f"KEV_LORA_SCALE is {text!r}; it must be a number, such as 0.5.")
    return CacheKey(locate(model), Path(base).expanduser().resolve() if base else None, scale)


def _find(key: CacheKey, dtype: str | None, bits: int | None) -> Converted | None:
    original = _already_converted(key)
    precision = choose_precision(original, dtype, bits)
    if original and original.manifest.precision == precision:
        return original
    return _cached(key.entry(precision))


def _already_converted(key: CacheKey) -> Converted | None:
    """The model itself, if it was already converted where it came from and is on this machine."""
    location = key.location
    if not isinstance(location, Path):
        return _cached(key.entry(PUBLISHED))
    return _refuse_lora_scale(key, Converted.open(location)) if (location / MANIFEST).exists() else None


def _refuse_lora_scale(key: CacheKey, converted: Converted) -> Converted:
    if key.lora_scale not in (1, converted.manifest.provenance.lora_scale):
        raise CheckpointError(
            f"KEV_LORA_SCALE is set, but the adapter of {key.location} is already merged. "
            "Unset it, or name the checkpoint that this was converted from."
        )
    return converted


def _cached(folder: Path) -> Converted | None:
    entry = read_entry(folder)
    if entry is None or not entry.is_current:
        return None
    clear_abandoned(folder.parent)
    try:
        converted = Converted.open(folder)
    except CheckpointError as error:
        raise CheckpointError(f"{error} Or run `kev-mlx models --refresh {entry.model}`.") from None
    if not converted.manifest.sha256:
        _check_source_head(entry, converted.manifest.provenance.commit)
    return converted


def _check_source_head(entry: CacheEntry, commit: str | None) -> None:
    """kev-mlx 0.1.0 converted heads whose method it could not follow. Refuse those, if the head is still here."""
    folder = entry.key.location
    if not isinstance(folder, Path):
        if release_name(folder.repo) or not commit:
            return
        from kev_convert.store.hub import cached_folder

        folder = cached_folder(folder.repo, commit)
    if (folder / HEAD).exists():
        read_head(folder / HEAD)


def _open(key: CacheKey, origin: Origin) -> Source:
    if MANIFEST not in origin.names():
        return Checkpoint(origin, key.base, key.lora_scale)
    return _refuse_lora_scale(key, fetch_converted(origin))


def _convert_into_cache(model: str, key: CacheKey, dtype: str | None, bits: int | None) -> Converted:
    source: Source | None = _already_converted(key)
    if source is None:
        source = _open_if_it_fits(model, key, key.entry(PUBLISHED), dtype, bits)
        if isinstance(source, Converted):  # copy it out of the Hub's cache, which users clear
            source = _store(model, key, source, source.manifest.precision, key.entry(PUBLISHED))
            if found := _find(key, dtype, bits):
                return found
    precision = choose_precision(source, dtype, bits)
    require_memory(model, source.geometry, precision)
    return _store(model, key, source, precision, key.entry(precision))


def _open_if_it_fits(
    model: str, key: CacheKey, out: Path, dtype: str | None, bits: int | None, check_memory: bool = True
) -> Source:
    """Opening a converted model on the Hub downloads all of it, so first check from its small files that it fits."""
    origin = open_origin(key.location)
    if MANIFEST in origin.names():
        folder = origin.fetch(MANIFEST, CONFIG)
        own, geometry = read_manifest(folder), load_geometry(folder)
        precision = Precision(dtype or own.dtype, bits or own.bits)
        if check_memory:
            require_memory(model, geometry, precision)
        require_disk(model, geometry, precision, out, [(folder, origin.bytes_to_fetch(shard_names(origin)))])
    return _open(key, origin)


def _store(model: str, key: CacheKey, source: Source, precision: Precision, entry: Path) -> Converted:
    if isinstance(source, Checkpoint):
        stamps = {str(o.folder): o.stamp for o in (source.origin, source.backbone.origin) if o.stamp}
    else:
        stamps = {} if entry.name == PUBLISHED else {str(source.folder): stamp(source.folder)}
    clear_interrupted()
    require_space(model, source, precision, entry)
    with new_folder(entry, source.files(), replace=True) as folder:
        write_converted(folder, model, source, precision)
        write_record(folder, model, key, stamps)
    return Converted.open(entry)


def _warn_if_rounded(converted: Converted) -> None:
    manifest = converted.manifest
    if (rounded_to := manifest.provenance.rounded_to) not in (None, manifest.dtype):
        say(
            f"These {manifest.dtype} weights come from a {rounded_to} copy and keep its rounding. "
            f"For true {manifest.dtype}, convert the original checkpoint, {manifest.source}."
        )
