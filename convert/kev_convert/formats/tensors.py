"""Safetensors files, read and written by offset, so that no more than a block of rows is ever in memory."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from kev_convert.errors import CheckpointError
from kev_convert.files import write_json
from kev_convert.formats.reading import damaged, require
from kev_convert.geometry import Geometry

Array = NDArray[Any]
Blocks = Iterable[tuple[str, Array]]  # (tensor name, its next rows)

ALL = slice(None)
INDEX = "model.safetensors.index.json"
BLOCK_VALUES = 1 << 22
SHARD_BYTES = 5 * 10**9
FLOAT32, BFLOAT16, UINT32 = np.dtype(np.float32), np.dtype(ml_dtypes.bfloat16), np.dtype(np.uint32)
_DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype(np.float64),
    "F32": FLOAT32,
    "F16": np.dtype(np.float16),
    "BF16": BFLOAT16,
    "U32": UINT32,
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


class Weights(Protocol):
    """Anything that gives a backbone's tensors, or some of their rows, in our names and layout and in fp32."""

    @property
    def geometry(self) -> Geometry: ...

    def read(self, name: str, rows: slice = ALL) -> Array: ...


class TensorSpec(NamedTuple):
    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)


@dataclass(frozen=True)
class StoredTensor:
    path: Path
    name: str
    code: str
    shape: tuple[int, ...]
    offset: int

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.code not in _DTYPES:
            raise CheckpointError(f"{self.name} in {self.path} has the type {self.code}; only 16 bits or more will do.")
        return _DTYPES[self.code]

    def read(self, rows: slice = ALL) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        width = math.prod(self.shape[1:])
        offset = self.offset + start * width * self.dtype.itemsize
        values = np.fromfile(self.path, self.dtype, (stop - start) * width, offset=offset)
        if values.size != (stop - start) * width:
            raise damaged(self.path, f"it ends within {self.name}")
        return values.reshape(stop - start, *self.shape[1:])


def row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    step = max(1, BLOCK_VALUES // math.prod(shape[1:]))
    return (slice(start, min(start + step, shape[0])) for start in range(0, shape[0], step))


def open_tensors(paths: Iterable[Path]) -> dict[str, StoredTensor]:
    """Where each tensor of these files lies. Only the headers are read."""
    tensors: dict[str, StoredTensor] = {}
    for path in paths:
        try:
            safe_open(require(path), "numpy")  # checks the header against the file's length
        except SafetensorError as error:
            raise damaged(path, f"truncated, or not a safetensors file: {error}") from None
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(length))
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if name in tensors:
                raise CheckpointError(f"{name} is in both {tensors[name].path} and {path}. Remove the stale file.")
            offset = 8 + length + entry["data_offsets"][0]
            tensors[name] = StoredTensor(path, name, entry["dtype"], tuple(entry["shape"]), offset)
    return tensors


def write_tensors(path: Path, tensors: Mapping[str, Array]) -> None:
    _write_files(
        {path: {name: TensorSpec(array.dtype, array.shape) for name, array in tensors.items()}}, tensors.items()
    )


def write_shards(folder: Path, plan: Mapping[str, TensorSpec], blocks: Blocks) -> None:
    """Write `model*.safetensors` and their index. The blocks of different tensors may come interleaved."""
    shards: list[dict[str, TensorSpec]] = [{}]
    for name, spec in plan.items():
        if shards[-1] and sum(other.nbytes for other in shards[-1].values()) + spec.nbytes > SHARD_BYTES:
            shards.append({})
        shards[-1][name] = spec
    count = len(shards)
    names = [f"model-{i + 1:05}-of-{count:05}.safetensors" if count > 1 else "model.safetensors" for i in range(count)]
    files = {folder / name: shard for name, shard in zip(names, shards, strict=True)}
    _write_files(files, blocks)
    weight_map = {name: path.name for path, shard in files.items() for name in shard}
    total = sum(spec.nbytes for spec in plan.values())
    write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})


def _write_files(files: Mapping[Path, Mapping[str, TensorSpec]], blocks: Blocks) -> None:
    places: dict[str, tuple[BinaryIO, np.dtype[Any], int]] = {}  # the file, the type, and where the tensor ends
    unwritten = {name: spec.nbytes for plan in files.values() for name, spec in plan.items()}
    with ExitStack() as stack:
        for path, plan in files.items():
            file: BinaryIO = stack.enter_context(path.open("wb"))
            end = file.write(_header(plan))
            for name, spec in plan.items():
                end += spec.nbytes
                places[name] = file, spec.dtype, end
        for name, block in blocks:
            file, dtype, end = places[name]
            file.seek(end - unwritten[name])
            unwritten[name] -= file.write(np.ascontiguousarray(block, dtype).view(np.uint8).data)
    assert not any(unwritten.values()), "the blocks do not match the plan"


def _header(plan: Mapping[str, TensorSpec]) -> bytes:
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}  # the one value that every loader accepts
    start = 0
    for name, spec in plan.items():
        header[name] = {"dtype": _CODES[spec.dtype], "shape": spec.shape, "data_offsets": [start, start + spec.nbytes]}
        start += spec.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
