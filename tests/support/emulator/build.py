"""Lints and compiles kernels with clang, and keeps the results on disk."""

import ctypes
import hashlib
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from tests.support.emulator.lint import text_faults
from tests.support.emulator.translate import translate

HERE = Path(__file__).parent
CACHE = HERE / "__pycache__" / "builds"
CLANG = shutil.which("clang++-19") or shutil.which("clang++")

SHARED = ["-x", "c++", "-std=c++17", "-shared", "-fPIC", "-mf16c", "-fno-exceptions", "-fno-strict-aliasing"]
KERNEL = ["-include", str(HERE / "metal.h"), "-nostdinc", "-flax-vector-conversions=none", "-fno-math-errno"]
PLAIN = ["-O2", "-fno-unroll-loops"]
CHECKED = [
    "-O1",
    "-fsanitize=thread,array-bounds,alignment,signed-integer-overflow",
    "-fno-sanitize-link-runtime",
    "-fno-sanitize-thread-func-entry-exit",
    *("-mllvm", "-tsan-instrument-read-before-write"),
    "-ftrivial-auto-var-init=pattern",
]
ADDRESS_SPACES = [
    *("-x", "clcpp", "-cl-std=clc++2021", "-cl-no-stdinc", "-fsyntax-only"),
    *("-Xclang", "-cl-ext=-all,+cl_khr_fp16"),
]


class MetalError(RuntimeError):
    """Metal would not compile this kernel, or it did something whose result Metal leaves undefined."""


@cache
def runtime():
    flags = [*SHARED, "-O3", "-fno-semantic-interposition", f"-I{HERE}"]
    return ctypes.CDLL(_library((HERE / "runtime.cpp").read_text("utf-8"), flags), ctypes.RTLD_GLOBAL)


@cache
def compile_kernel(source, checked):
    """The entry point of the text that MLX would hand to Metal."""
    if faults := text_faults(source):
        raise MetalError("; ".join(faults))
    runtime()
    flags = [*SHARED, *KERNEL, "-nostdlib++", *(CHECKED if checked else PLAIN)]
    return ctypes.CDLL(_library(translate(source), flags, lint=[*ADDRESS_SPACES, *KERNEL])).emu_entry


def _library(text, flags, lint=None):
    path = CACHE / f"{hashlib.sha256(repr((text, flags, lint, _toolchain())).encode()).hexdigest()[:32]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:  # other test processes may be building the same file
            built = Path(folder, path.name)
            _clang(text, [*flags, "-o", str(built)])
            if lint:
                _clang(text, lint)
            built.replace(path)
    return os.fspath(path)


def _clang(text, flags):
    result = subprocess.run([CLANG, *flags, "-"], input=text, capture_output=True, encoding="utf-8")
    if result.returncode:
        raise MetalError(f"does not compile:\n{result.stderr}")


@cache
def _toolchain():
    return [Path(CLANG).resolve(), *(header.read_bytes() for header in sorted(HERE.glob("*.h")))]
