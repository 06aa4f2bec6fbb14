"""`head.pt`: the pointer head, and what a release says about itself."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from kev_convert.digests import sha256
from kev_convert.errors import CheckpointError
from kev_convert.formats.tensors import Array
from kev_convert.formats.torch_file import read_torch_file, write_torch_file
from kev_convert.geometry import Shapes

HEAD = "head.pt"
# Begins the names of a local calibration's tensors. They lie among the head's, so that code which cannot apply them,
# such as upstream Kev, refuses the model.
LOCAL = "local."
DEMO_BASE = "none: a toy trained from random weights, not Kev"  # the base of the demo and of all made from it
_FIELDS: dict[str, type | tuple[type, ...]] = {
    "base": str,
    "base_revision": str,
    "lora": int,
    "temperature": (int, float),
    "weights": str,
    "weights_dtype": str,
}
# Any other entry that is switched on is refused, so that a method which upstream or a fork adds is never ignored.
_BOOKKEEPING = {
    *("args", "holdout", "suite_sha256", "init_source", "temperature_fit", "snapshot", "interpolation"),
    *("epoch", "step", "optimizer_step", "optimizer_steps", "bookkeeping"),
}
_OUR_METHOD = {"lora_placement": "full", "head_type": "linear", "query_readout": "decide", "option_readout": "close"}
_SWITCHED_OFF = {"option_isolation": False, "special_embeddings": False}
# These released heads are known to use our method, whatever else they note.
_RELEASED_SHA256 = {
    "f400bd12802b2b105ae45d6b03774a158a3db4fccff42413734ddca2e5c920b6",  # 0.8b
    "dd633435998ecc751ac538717a3742e32149500fabf7d7276287dbf0693f347c",  # 4b
    "8e1dab2c8e3664f6fee843e0257d57946c25e0210c61901ea77e71761f4244e1",  # 9b
    "7968f17b03479c1ef9d1c0f3ab8a15e31ecb441cf40691b07ee945ab554d45ad",  # 27b
    "ce6cd9ffc54db41c179b65a33d60973dc8280c29e886218eb3ec07dc28d6f28b",  # 0.6b
    "39f4343ccccc65e583bbfff0de0e11bfedb849fcfaaf94b50ac4f2b73bc79c65",  # 0.8b@54f4f877
    "d8f796da36ff7bd7c0fb9496b452139bb7851af4fc82b07b500b682d3f721d6a",  # 4b@485ace87
}


@dataclass(frozen=True)
class Head:
    tensors: dict[str, Array]  # fp32, as in `head_shapes`; q reads DECIDE and k the options
    base: str
    base_revision: str | None = None
    lora: int = 0
    temperature: float = 1.0
    weights: str = "lora"
    weights_dtype: str = "fp32"
    notes: dict[str, Any] = field(default_factory=dict)  # bookkeeping: args, temperature_fit, init_source, ...

    @property
    def head_dim(self) -> int:
        return len(self.tensors["q.bias"])


def head_shapes(head_dim: int, hidden_size: int) -> Shapes:
    matrix, bias = (head_dim, hidden_size), (head_dim,)
    return {"q.weight": matrix, "q.bias": bias, "k.weight": matrix, "k.bias": bias}


def pointer_tensors(tensors: Mapping[str, Array]) -> dict[str, Array]:
    """A head without its local calibration."""
    return {name: tensor for name, tensor in tensors.items() if not name.startswith(LOCAL)}


def checked_temperature(temperature: float, where: object) -> float:
    if not 0 < temperature < math.inf:
        raise CheckpointError(f"The temperature of {where} is {temperature}; it must be a positive number.")
    return float(temperature)


def checked_head(tensors: Mapping[str, Any], hidden_size: int, path: Path) -> dict[str, Array]:
    """The tensors in fp32, if they are finite and fit a backbone of this width."""
    expected = head_shapes(np.size(tensors.get("q.bias", ())), hidden_size)
    if count := np.size(tensors.get(f"{LOCAL}skills", ())):
        row = (hidden_size,)
        local = {"mean": row, "spread": row, "neighbours": (count, *row), "skills": (count,), "curve": (2,)}
        expected |= {LOCAL + name: shape for name, shape in local.items()}
    if set(tensors) != set(expected):
        raise CheckpointError(f"The head in {path} holds {list(tensors)}; it must hold {list(expected)}.")
    for name, shape in expected.items():
        if np.shape(tensors[name]) != shape:
            raise CheckpointError(
                f"{name} in {path} has the shape {np.shape(tensors[name])}, but a backbone of hidden size "
                f"{hidden_size} needs {shape}. Is this the base that the checkpoint was trained on?"
            )
        if not np.isfinite(tensors[name]).all():
            raise CheckpointError(f"{name} in {path} holds values that are not finite; its training diverged.")
    return {name: np.array(tensors[name], np.float32, order="C") for name in expected}


def read_head(path: Path) -> Head:
    saved = read_torch_file(path)
    for key in ("head", "base"):
        if not isinstance(saved, dict) or not saved.get(key):
            raise CheckpointError(f"{path} has no {key!r} entry, so it is not a Kev head.")
    tensors = saved["head"]
    if not isinstance(tensors, dict) or not all(isinstance(tensor, np.ndarray) for tensor in tensors.values()):
        raise CheckpointError(f"The 'head' entry of {path} is not a dict of tensors.")
    values = {key: _scalar(saved.get(key)) for key in (*_FIELDS, *_SWITCHED_OFF, "head_dim")}
    if (unknown := _unknown_methods(saved)) and sha256(path) not in _RELEASED_SHA256:
        raise CheckpointError(
            f"{path} sets {unknown[0]} = {reprlib.repr(saved[unknown[0]])}, which kev-mlx does not support. "
            "Run it with the code that trained it. An entry that changes no answer can be named in a list called "
            "'bookkeeping'."
        )
    fields = {key: values[key] for key in _FIELDS if values[key] is not None}
    for key, value in fields.items():
        if not isinstance(value, _FIELDS[key]):
            raise CheckpointError(f"{key} in {path} has the wrong type: {value!r}.")
    fields["temperature"] = checked_temperature(fields.get("temperature", 1.0), path)
    if values["head_dim"] is not None and np.shape(tensors.get("q.bias", ())) != (values["head_dim"],):
        raise CheckpointError(f"head_dim in {path} is {values['head_dim']!r}, which is not the length of its q.bias.")
    notes = {key: value for key, value in saved.items() if key != "head" and key not in values}
    return Head(dict(tensors), notes=notes, **fields)


def write_head(path: Path, head: Head) -> None:
    tensors = {name: np.asarray(tensor, np.float32) for name, tensor in head.tensors.items()}
    fields = {key: getattr(head, key) for key in (*_FIELDS, "head_dim")}
    entries: dict[str, Any] = {"holdout": []} | head.notes | _SWITCHED_OFF
    if unknown := _unknown_methods(entries | {"bookkeeping": []}):
        entries["bookkeeping"] = unknown  # so that `read_head` accepts these notes
    write_torch_file(path, entries | fields | {"head": tensors})


def _unknown_methods(entries: Mapping[str, Any]) -> list[str]:
    """The entries that are switched on, and are neither bookkeeping nor the method that we compute."""
    declared = entries.get("bookkeeping")
    known = {*_FIELDS, "head", "head_dim", *_BOOKKEEPING}
    known |= set(map(str, declared if isinstance(declared, list) else ())) - {*_OUR_METHOD, *_SWITCHED_OFF}
    values = {key: _scalar(value) for key, value in entries.items() if key not in known}
    return [
        key
        for key, value in values.items()
        if isinstance(value, np.ndarray) or (value and value != _OUR_METHOD.get(key))
    ]


def _scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.ndarray) and value.size == 1 else value
