"""A copy of a model with another calibration."""

import shutil
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from kev_convert.backbone import shard_names
from kev_convert.checkpoint import read_release_head
from kev_convert.conversion import write_converted
from kev_convert.converted import Converted
from kev_convert.errors import CheckpointError
from kev_convert.files import new_folder, require_vacant
from kev_convert.formats.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from kev_convert.formats.config import CONFIG
from kev_convert.formats.head import HEAD, Head, checked_temperature, pointer_tensors, write_head
from kev_convert.formats.manifest import MANIFEST
from kev_convert.formats.reading import require
from kev_convert.formats.tensors import INDEX, Array
from kev_convert.formats.tokenizer import TOKENIZER, TOKENIZER_CONFIG
from kev_convert.resolving import cache_key, find_converted, resolve
from kev_convert.store.cache import PUBLISHED
from kev_convert.store.origin import HubId, Origin, open_origin


def save_calibrated(
    model: str,
    out: Path,
    temperature: float,
    fit: dict[str, Any],
    *,
    local: Mapping[str, Array] | None = None,
    sources: Sequence[Path] = (),
    base: Path | None = None,
    dtype: str | None = None,
    bits: int | None = None,
) -> None:
    """Copy a model in its own form: a release stays a release, which `train` can open.

    `local` is a local calibration's tensors, which replace any that the model has, and `sources` their data's files.
    `base`, `dtype` and `bits` are those it was loaded with. Weights that differ from the release's by more than
    their type (quantized, or with a scaled adapter) are copied as converted, since the fit belongs to them.
    """
    temperature = checked_temperature(temperature, out)
    require_vacant(out)
    key = cache_key(model, base)
    if not (bits or key.lora_scale != 1 or key.entry(PUBLISHED).exists()):
        origin = _reachable(key.location, find_converted(model, base=base, dtype=dtype))
        if origin and MANIFEST not in origin.names():
            head = read_release_head(origin)
            tensors, notes = {**pointer_tensors(head.tensors), **(local or {})}, head.notes | {"temperature_fit": fit}
            _copy_release(origin, out, replace(head, tensors=tensors, temperature=temperature, notes=notes), sources)
            return
    converted = resolve(model, base=base, dtype=dtype, bits=bits)
    manifest = replace(converted.manifest, temperature=temperature, temperature_fit=fit, check=None)
    tensors = {**pointer_tensors(converted.head_tensors), **(local or {})}
    with new_folder(out, [*converted.files(), *sources]) as folder:
        write_converted(folder, model, replace(converted, manifest=manifest, head_tensors=tensors), manifest.precision)


def _reachable(location: Path | HubId, converted: Converted | None) -> Origin | None:
    """The release's files, at the commit that was converted. None if only its conversion can be had."""
    if converted is None or isinstance(location, Path):
        return open_origin(location)
    try:
        return open_origin(HubId(location.repo, converted.manifest.provenance.commit))
    except CheckpointError:
        return None


def _copy_release(origin: Origin, out: Path, head: Head, sources: Sequence[Path]) -> None:
    names = [ADAPTER_CONFIG, ADAPTER_WEIGHTS] if ADAPTER_CONFIG in origin.names() else [CONFIG, *shard_names(origin)]
    names += origin.names() & {TOKENIZER, TOKENIZER_CONFIG, INDEX, "training_config.json", "training_metrics.json"}
    with new_folder(out, [origin.folder, origin.folder / HEAD, *sources]) as folder:
        for name in names:
            shutil.copyfile(require(origin.fetch(name) / name), folder / name)
        write_head(folder / HEAD, head)
        origin.require_unchanged()
