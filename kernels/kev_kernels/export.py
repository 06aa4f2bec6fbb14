"""The text that MLX would give Metal's compiler, so that `xcrun metal` can check it with no GPU."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import mlx.core as mx

from kev_kernels.metal import METAL
from kev_kernels.probe import edge_case_trees
from kev_kernels.samples import TOLERANCES, KernelCall, call_on
from kev_kernels.shapes import KernelShape

MLX_HEADERS = Path(mx.__file__).with_name("include")


def kernel_sources(shapes: Iterable[KernelShape]) -> dict[str, str]:
    """The self-contained text of every variant that a request can reach at these shapes in any type, by name."""
    prelude = _with_includes("mlx/backend/metal/kernels/utils.h", set())  # MLX puts it before every custom kernel
    calls = (call_on(tree, shape, dtype) for shape in shapes for dtype in TOLERANCES for tree in edge_case_trees())
    return {name: prelude + source for call in calls for name, source in variants(call).items()}


def variants(call: KernelCall) -> dict[str, str]:
    """The name and text of each kernel that a call launches. Off a Mac, only an export may call a Metal kernel."""
    records: list[dict[str, Any]] = []
    mx.export_function(records.append, lambda x: [x, *call.run(METAL)], mx.array(0))
    return dict(record["arguments"][:2] for record in records if record.get("name") == "CustomKernel")


def _with_includes(header: str, included: set[str]) -> str:
    if header in included:
        return ""
    included.add(header)
    text = (MLX_HEADERS / header).read_text("utf-8").replace("#pragma once", "")
    return re.sub(r'#include "(.+)"', lambda found: _with_includes(found[1], included), text)
