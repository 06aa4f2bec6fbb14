"""Runs Metal kernels without a Mac, through the product's own launch code. docs/kernels.md says what that proves.

To run a whole model, load it with `route=METAL` and use it inside `running_metal()`.
"""

import os
import platform
from contextlib import contextmanager
from functools import cache
from unittest.mock import patch

import mlx.core as mx
import pytest

from kev_kernels.metal.launch import load_kernel
from tests.support.emulator.build import CLANG, MetalError
from tests.support.emulator.dispatch import emulate

__all__ = ["MetalError", "emulated", "running_metal"]


@contextmanager
def emulated(*, checked=False, edit=None):
    """Every Metal kernel made inside runs on the host, whichever thread calls it.

    `checked` finds races, reads of unwritten memory and accesses out of bounds, at several times the cost.
    `edit` is a pair of old and new text that plants a fault in the kernels' source.
    """
    if (platform.system(), platform.machine()) != ("Linux", "x86_64"):
        pytest.skip("the Metal emulator needs x86-64 Linux")
    if not CLANG:
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("the Metal emulator needs clang++ or clang++-19")
    with _kernels_made(lambda kernel: emulate(kernel, checked), edit):
        yield


@contextmanager
def running_metal(*, checked=False, edit=None):
    """The GPU on a Mac that has SIMD-group matrices, and otherwise the emulator."""
    with _kernels_made(lambda kernel: kernel, edit) if _gpu_has_matrices() else emulated(checked=checked, edit=edit):
        yield


@contextmanager
def _kernels_made(wrap, edit):
    make = mx.fast.metal_kernel

    def metal_kernel(name, input_names, output_names, source, header=""):
        if edit:
            source, header = source.replace(*edit), header.replace(*edit)
        return wrap(make(name, input_names, output_names, source, header))

    load_kernel.cache_clear()
    try:
        with patch.object(mx.fast, "metal_kernel", metal_kernel):
            yield
    finally:
        load_kernel.cache_clear()


@cache
def _gpu_has_matrices():
    """Every Apple-silicon GPU has them, but the virtual one of a hosted runner is reported not to."""
    return mx.metal.is_available() and "paravirtual" not in str(mx.device_info()["device_name"]).lower()
