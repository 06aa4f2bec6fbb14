"""Stands in for `mx.fast.metal_kernel`: MLX writes the Metal text, and the host runs it at once."""

import ctypes
import threading

import mlx.core as mx
import numpy as np

from tests.support.emulator.build import MetalError, compile_kernel, runtime
from tests.support.emulator.translate import buffers

MARGIN = 4096  # around each buffer, so that a near miss lands in no other
BITS = {2: mx.uint16, 4: mx.uint32}
_one_at_a_time = threading.Lock()


class Buffer(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("data", ctypes.c_void_p),
        ("bytes", ctypes.c_long),
        ("element_bytes", ctypes.c_int),
        ("output", ctypes.c_bool),
    )


def exported(kernel, inputs, **options):
    """The Metal text, grid and threadgroup size of a call. Off a Mac, only an export may call a Metal kernel."""
    records = []
    mx.export_function(records.append, lambda *arrays: kernel(inputs=list(arrays), **options), *inputs)
    (arguments,) = (record["arguments"] for record in records if record.get("name") == "CustomKernel")
    return arguments[1], arguments[3:6], arguments[6:9]


def emulate(kernel, checked):
    def call(*, inputs, output_shapes, output_dtypes, **options):
        inputs = [x if isinstance(x, mx.array) else mx.array(x) for x in inputs]
        mx.eval(inputs)
        source, grid, size = exported(
            kernel, inputs, output_shapes=output_shapes, output_dtypes=output_dtypes, **options
        )
        arrays = [_allocate(x.shape, x.dtype) for x in inputs]
        for array, x in zip(arrays, inputs, strict=True):
            array[...] = np.asarray(x.view(BITS[x.dtype.size]))
        outputs = [_allocate(shape, dtype) for shape, dtype in zip(output_shapes, output_dtypes, strict=True)]
        table = [
            Buffer(name.encode(), array.ctypes.data, array.nbytes, array.itemsize, index >= len(inputs))
            for index, ((_, name), array) in enumerate(zip(buffers(source), arrays + outputs, strict=True))
        ]
        with _one_at_a_time:
            dispatch = runtime().emu_dispatch
            dispatch.restype = ctypes.c_char_p
            fault = dispatch(
                compile_kernel(source, checked),
                (Buffer * len(table))(*table),
                len(table),
                (ctypes.c_uint * 3)(*grid),
                (ctypes.c_uint * 3)(*map(min, size, grid)),
                ctypes.c_bool(checked),
            )
        if fault:
            raise MetalError(fault.decode())
        return [mx.array(bits).view(dtype) for bits, dtype in zip(outputs, output_dtypes, strict=True)]

    return call


def _allocate(shape, dtype):
    """All bits set, which is NaN in each floating-point type."""
    memory = np.full(int(np.prod(shape)) * dtype.size + 2 * MARGIN, 0xFF, np.uint8)
    return memory[MARGIN:-MARGIN].view(f"u{dtype.size}").reshape(shape)
