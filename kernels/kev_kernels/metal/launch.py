"""Runs the `.metal` files of this folder, and holds their index tables."""

from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import ArrayLike

SIMD = 32
DEVICE_SIZE = 8  # MLX puts a smaller input in `constant` space, and so compiles another variant of the kernel


def launch(
    name: str,
    inputs: Mapping[str, mx.array],
    outputs: Mapping[str, tuple[tuple[int, ...], mx.Dtype]],
    template: Mapping[str, int | mx.Dtype],
    grid: tuple[int, int, int],
    threadgroup: tuple[int, int, int],
) -> list[mx.array]:
    """Run a kernel. MLX compiles each set of template values, so they hold a model's sizes, never a request's."""
    results: list[mx.array] = load_kernel(name, tuple(inputs), tuple(outputs))(
        inputs=list(inputs.values()),
        template=list(template.items()),
        grid=grid,
        threadgroup=threadgroup,
        output_shapes=[shape for shape, _ in outputs.values()],
        output_dtypes=[dtype for _, dtype in outputs.values()],
    )
    return results


@cache
def load_kernel(name: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> Any:
    header, source = (Path(__file__).with_name(f"{file}.metal").read_text("utf-8") for file in ("common", name))
    return mx.fast.metal_kernel(f"kev_{name}", list(inputs), list(outputs), source, header)


def table(entries: ArrayLike) -> mx.array:
    """Flat int32, padded so that it always lies in device memory."""
    flat = np.asarray(entries, np.int32).ravel()
    return mx.array(np.pad(flat, (0, DEVICE_SIZE - flat.size)) if flat.size < DEVICE_SIZE else flat)
