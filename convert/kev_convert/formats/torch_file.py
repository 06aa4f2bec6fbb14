"""`torch.save` files without torch: plain data and dense tensors, and nothing that runs code."""

import io
import pickle
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from kev_convert.errors import CheckpointError
from kev_convert.formats.reading import damaged, require
from kev_convert.formats.tensors import Array

_LEGACY_TYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}
_FLOAT8 = ["float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"]
_DTYPES: dict[str, np.dtype[Any]] = {
    **{f"torch.{name}": np.dtype(name) for name in [*_LEGACY_TYPES.values(), "uint16", "uint32", "uint64"]},
    **{f"torch.{name}": np.dtype(getattr(ml_dtypes, name)) for name in _FLOAT8},
    # Types that numpy lacks can only be bookkeeping, so their bits are enough.
    **{f"torch.{name}": np.dtype("u1") for name in ["bits8", "bits1x8", "bits2x4", "bits4x2", "float4_e2m1fn_x2"]},
    "torch.bits16": np.dtype("u2"),
    "torch.complex32": np.dtype("u4"),
}
_STORAGES = {
    **{f"torch{device}.{old}Storage": f"torch.{new}" for old, new in _LEGACY_TYPES.items() for device in ["", ".cuda"]},
    "torch.storage.UntypedStorage": "torch.uint8",
}
# A pickle passes these as arguments and never calls them, so each is read as its name.
_LABELS = {
    *_DTYPES,
    *_STORAGES,
    *(name.replace("Storage", "Tensor") for name in _STORAGES),
    *(f"torch.{sign}int{bits}" for sign in ["", "u"] for bits in range(1, 8)),
    "torch.Tensor",
    "torch.nn.parameter.Parameter",
}


def _tensor(storage: Array, offset: int, shape: Any, strides: Any, *rest: Any) -> Array:
    size = storage.itemsize  # numpy refuses a view that reaches outside the storage
    view: Array = np.ndarray(shape, storage.dtype, storage.view(np.uint8), offset * size, [s * size for s in strides])
    lazy = rest[2] if len(rest) > 2 and rest[2] else {}  # torch negates and conjugates by setting a flag
    view = view.conj() if lazy.get("conj") else view
    return -view if lazy.get("neg") else view


def _typed_tensor(storage: Array, *arguments: Any) -> Array:
    return _tensor(storage.view(_DTYPES[arguments[5]]), *arguments[:5], *arguments[6:])


_BUILDERS: dict[str, Callable[..., Any]] = {
    "collections.OrderedDict": OrderedDict,
    "collections.Counter": Counter,
    "builtins.set": set,
    "builtins.complex": complex,
    "builtins.bytearray": lambda data=b"": bytearray(memoryview(data)),
    "_codecs.encode": lambda text, _: text.encode("latin1"),
    "torch.Size": tuple,
    "torch.device": lambda *parts: ":".join(map(str, parts)),
    "torch.serialization._get_layout": str,
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _typed_tensor,
    "torch._utils._rebuild_parameter": lambda data, *_: data,
    "torch._utils._rebuild_parameter_with_state": lambda data, *_: data,
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda data, *_: data,
    "torch._tensor._rebuild_from_type_v2": lambda build, _, arguments, __: build(*arguments),
}


class _Reader(pickle.Unpickler):
    def __init__(self, archive: zipfile.ZipFile) -> None:
        pickles = [name for name in archive.namelist() if name.endswith("/data.pkl")]
        if len(pickles) != 1:
            raise ValueError("it holds no data.pkl")
        self.archive, self.top = archive, pickles[0].removesuffix("/data.pkl")
        self.storages: dict[str, bytes] = {}
        if f"{self.top}/byteorder" in archive.namelist() and archive.read(f"{self.top}/byteorder") != b"little":
            raise CheckpointError(f"{archive.filename} is big-endian. Save it again on a little-endian machine.")
        super().__init__(io.BytesIO(archive.read(pickles[0])))

    def find_class(self, module: str, name: str) -> Any:
        full_name = f"{module.replace('__builtin__', 'builtins')}.{name}"
        if full_name in _LABELS:
            return full_name
        if full_name in _BUILDERS:
            # A throwaway wrapper, because a pickle can set attributes on whatever it is given.
            return lambda *arguments: _BUILDERS[full_name](*arguments)
        raise CheckpointError(
            f"{self.archive.filename} names {full_name!r}, which is not on the allow-list and could run code. "
            "Save it again with only tensors and plain Python data."
        )

    def persistent_load(self, pid: Any) -> Array:
        _, kind, key, _device, _count = pid
        if key not in self.storages:
            self.storages[key] = self.archive.read(f"{self.top}/data/{key}")
        return np.frombuffer(self.storages[key], _DTYPES[_STORAGES[kind]])


def read_torch_file(path: Path) -> Any:
    """The saved object, with numpy arrays for tensors and strings for torch's types and devices."""
    try:
        with zipfile.ZipFile(require(path)) as archive:
            return _Reader(archive).load()
    except (CheckpointError, PermissionError):
        raise
    except Exception as error:  # a broken pickle can raise nearly anything
        raise damaged(path, f"not a readable torch.save archive: {error}") from None


def write_torch_file(path: Path, value: object) -> None:
    """Write what `torch.load(weights_only=True)` opens. Numpy arrays become tensors."""
    storages: list[bytes] = []
    program = pickle.PROTO + b"\x02" + _pickled(value, storages) + pickle.STOP
    entries = {"data.pkl": program, "byteorder": b"little", "version": b"3\n"}
    entries |= {f"data/{key}": data for key, data in enumerate(storages)}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in entries.items():
            archive.writestr(zipfile.ZipInfo(f"{path.stem}/{name}"), data)


def _pickled(value: object, storages: list[bytes]) -> bytes:
    """Opcodes that leave `value` on the stack. `pickle` itself will not name a global that it cannot import."""

    def each(items: Any) -> bytes:
        return b"".join(_pickled(item, storages) for item in items)

    if isinstance(value, np.ndarray):
        return _pickled_tensor(value, storages)
    if isinstance(value, Mapping):
        return pickle.EMPTY_DICT + pickle.MARK + b"".join(map(each, value.items())) + pickle.SETITEMS
    if isinstance(value, list):
        return pickle.EMPTY_LIST + pickle.MARK + each(value) + pickle.APPENDS
    if isinstance(value, tuple):
        return pickle.MARK + each(value) + pickle.TUPLE
    if isinstance(value, np.generic):
        value = value.item()
    if value is not None and type(value) not in (bool, int, float, complex, str, bytes, bytearray, set):
        value = str(value)
    return pickle.dumps(value, 2)[2:-1]


def _pickled_tensor(array: Array, storages: list[bytes]) -> bytes:
    def named(full_name: str) -> bytes:
        return pickle.GLOBAL + "\n".join([*full_name.rsplit(".", 1), ""]).encode()

    def plain(*values: object) -> bytes:
        return b"".join(_pickled(value, storages) for value in values)

    if array.dtype.name not in _LEGACY_TYPES.values():
        array = array.astype(np.float64)
    array = array.copy(order="C")
    kind = next(name for name, dtype in _STORAGES.items() if dtype == f"torch.{array.dtype.name}")
    storage = pickle.MARK + plain("storage") + named(kind) + plain(str(len(storages)), "cpu", array.size) + pickle.TUPLE
    storages.append(array.tobytes())
    view = plain(0, array.shape, tuple(stride // array.itemsize for stride in array.strides), False)
    hooks = named("collections.OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = pickle.MARK + storage + pickle.BINPERSID + view + hooks + pickle.TUPLE
    return named("torch._utils._rebuild_tensor_v2") + arguments + pickle.REDUCE
