"""The floor: the weight matmuls of our passes, and nothing else. Use it on the MLX thread."""

import time
from collections.abc import Callable, Sequence

import mlx.core as mx
import mlx.nn as nn

from kev_kernels.ops import OPS
from kev_mlx.engine.runner import Runner

Product = tuple[nn.Module, int, int]  # a projection, its rows and its input width

READOUT_ROWS_ONLY = ("q_proj", "o_proj", "out_proj", "gate_proj", "up_proj", "down_proj")  # in the last layer


def products(runner: Runner, pass_rows: Sequence[int], readouts: int) -> list[list[Product]]:
    """The matmuls to time, in groups: each layer of each pass, and then those of the read-out rows."""
    layers = runner.backbone.layers
    whole: list[list[tuple[nn.Module, int]]] = [[] for _ in layers]
    cut: list[Product] = []
    for layer, projections in zip(layers, whole, strict=True):
        for name, module in layer.named_modules():
            if isinstance(module, nn.Linear | nn.QuantizedLinear):
                width = module.weight.shape[1] * 32 // getattr(module, "bits", 32)
                if layer is layers[-1] and name.endswith(READOUT_ROWS_ONLY):
                    cut.append((module, readouts, width))
                else:
                    projections.append((module, width))
    return [*([(module, rows, width) for module, width in layer] for rows in pass_rows for layer in whole), cut]


def floor_seconds(runner: Runner, pass_rows: Sequence[int], readouts: int) -> float:
    """Time the matmuls alone. If our route has its own way to multiply, take the faster of that and MLX's."""
    projects = dict.fromkeys([runner.route.project, OPS.project])  # MLX's last, because its threads go on spinning
    return min(_seconds(runner, project, pass_rows, readouts) for project in projects)


def _seconds(runner: Runner, project: Callable[..., list[mx.array]], pass_rows: Sequence[int], readouts: int) -> float:
    groups = products(runner, pass_rows, readouts)
    shapes = {(rows, width) for group in groups for _, rows, width in group}
    inputs = {shape: mx.random.normal(shape).astype(runner.dtype) for shape in shapes}
    mx.eval(inputs)
    began = time.perf_counter()
    running: list[list[mx.array]] = []
    for group in groups:
        # Two layers in flight: the device never waits, and outputs reuse their buffers as they do in a pass.
        outputs = [
            project(inputs[shape], *(module for module, rows, width in group if (rows, width) == shape))
            for shape in dict.fromkeys((rows, width) for _, rows, width in group)
        ]
        mx.async_eval(outputs)
        mx.eval(running)
        running = outputs
    mx.eval(running)
    return time.perf_counter() - began
