"""A fitted folder: `fit.json`, which names the models and the questions, and `fit.safetensors`."""

import hashlib
import json
from collections.abc import Hashable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from pydantic import ConfigDict, TypeAdapter
from safetensors.numpy import load, save

from kev_convert import Converted, resolve
from kev_convert.console import say
from kev_convert.digests import json_sha256
from kev_convert.files import new_folder, require_vacant, write_json
from kev_convert.formats.reading import damaged, read_versioned, require, validated
from kev_convert.store.origin import FIT
from kev_kernels.tree import Floats
from kev_mlx.errors import CheckpointError
from kev_mlx.fitted.readouts import Chain
from kev_mlx.protocol.render import RenderedQuestion

FORMAT_VERSION = 1
TENSORS = "fit.safetensors"


class ModelReference(NamedTuple):
    source: str  # as `load` takes it; a path that starts with a dot is relative to the fitted folder
    fingerprint: str  # of its weights, at any precision
    bits: int | None
    temperature: float
    pooled_depths: tuple[int, ...]


class FittedQuestion(NamedTuple):
    question: RenderedQuestion  # its options are in the order in which the model reads them
    chain: Chain


class Fit(NamedTuple):
    parent: ModelReference
    larger: ModelReference | None
    date_facts: bool
    questions: list[FittedQuestion]
    fitted_on: str = ""  # digests of the rows that it and its larger model have learned from


def question_key(question: RenderedQuestion) -> Hashable:
    """A key for the question, which ignores the order of a choice's options but not of a score's levels."""
    options = zip(question.keys, question.options, strict=True)
    return question.type, question.instruction, frozenset(options)


def require_replaceable(out: Path) -> None:
    """`out` must be new, empty, or an earlier fit with nothing else in it."""
    if not (out.is_dir() and {path.name for path in out.iterdir()} - {".DS_Store"} == {FIT, TENSORS}):
        require_vacant(out)


def write_fit(fit: Fit, out: Path, sources: Iterable[Path] = ()) -> None:
    tensors: dict[str, Floats] = {}
    description = _described(fit, tensors)
    data = save(tensors)
    require_replaceable(out)
    with new_folder(out, sources, replace=True) as folder:
        (folder / TENSORS).write_bytes(data)
        write_json(folder / FIT, {"format_version": FORMAT_VERSION, "sha256": _sha256(data)} | description)


def read_fit(folder: Path) -> tuple[Fit, str]:
    """The fit, and a fingerprint of it that is the same wherever it and its models lie."""
    path = folder / FIT
    saved = read_versioned(path, FORMAT_VERSION, "fit again")
    del saved["format_version"]
    data = require(folder / TENSORS).read_bytes()
    if saved.pop("sha256", None) != _sha256(data):
        raise damaged(folder / TENSORS, f"its SHA-256 is not the one in {FIT}: it was changed, or is of another fit")
    tensors = load(data)
    restored = json.loads(json.dumps(saved), object_hook=lambda item: tensors.get(str(item.get("tensor")), item))
    fit = validated(TypeAdapter(Fit, config=ConfigDict(arbitrary_types_allowed=True)), restored, path)
    if not all(_is_whole(fitted, fit) for fitted in fit.questions):
        raise damaged(path, "a question's options and its stages do not match")
    models = [model and model._replace(source="") for model in (fit.parent, fit.larger)]
    return fit, json_sha256([models, saved["questions"], _sha256(data)])


def parent_fingerprint(model: Converted) -> str:
    """A digest of the model's weights and of any local calibration in its head. It is the same at any precision."""
    return _sha256(
        model.lineage.encode() + b"".join(tensor.tobytes() for _, tensor in sorted(model.head_tensors.items()))
    )


def resolve_reference(
    folder: Path, reference: ModelReference, base: Path | None, dtype: str | None, bits: int | None
) -> Converted:
    """The model that the fit in `folder` names. Other weights under that name are refused."""
    source, advice = reference.source, f'If it has moved, change its "source" in {folder / FIT}. Otherwise fit again.'
    if source.startswith("."):
        source = str(folder / source)
    try:
        converted = resolve(source, base=base, dtype=dtype, bits=bits or reference.bits)
    except CheckpointError as error:
        moved = Path(source).is_absolute() and not Path(source).exists()
        raise CheckpointError(f"{folder} needs {source}. {f'It is not there. {advice}' if moved else error}") from None
    if parent_fingerprint(converted) != reference.fingerprint:
        raise CheckpointError(f"{source} is not the model that {folder} was fitted on: its weights differ. {advice}")
    if converted.manifest.bits != reference.bits:
        say(f"{folder} was fitted at another --bits, so its figures and its tolerance may not hold. Fit again.")
    return converted


def _is_whole(fitted: FittedQuestion, fit: Fit) -> bool:
    question, (shortcut, parent, larger) = fitted
    readouts = shortcut and shortcut.readout, parent and parent.correction, larger and larger.correction
    counts = {len(question.keys), len(question.options), *(len(readout.bias) for readout in readouts if readout)}
    last = (fit.larger and larger) if larger else parent
    return len(counts) == 1 and last is not None and last.threshold == 0


def _described(value: Any, tensors: dict[str, Floats]) -> Any:
    """The value as JSON. Each array is stored once in `tensors`, and replaced by its name there."""
    if isinstance(value, np.ndarray):
        name = hashlib.sha256(repr(value.shape).encode() + value.tobytes()).hexdigest()[:16]
        tensors[name] = value.copy(order="C")
        return {"tensor": name}
    if hasattr(value, "_asdict"):
        return {field: _described(item, tensors) for field, item in value._asdict().items()}
    return [_described(item, tensors) for item in value] if isinstance(value, list) else value


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
