"""Makes MLX, on any machine, build the graphs that it would for Metal, and collect them instead of running them.

It patches MLX for good, and before anything that compiles a function is imported, so it needs a process of its own.
"""

from collections.abc import Callable
from copy import copy
from functools import partial
from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from kev_bench.graphs import Graph, Launch, opaque, placeholder

BUILT_INS = ("rms_norm", "rope", "scaled_dot_product_attention", "gated_delta_update")

evaluated: list[mx.array] = []  # every array that was to be evaluated, with its graph


def pretend_metal() -> None:
    core: Any = mx
    core.compile = lambda function, **_: partial(_call_compiled, function)
    core.custom_function = _WithoutGradient  # `Graph` cannot export this or the next
    core.contiguous = partial(_call_kernel, "contiguous", mx.contiguous)
    for name in BUILT_INS:
        setattr(core.fast, name, partial(_call_kernel, name, getattr(mx.fast, name)))
    core.fast.metal_kernel = lambda name, *_, **__: partial(_call_kernel, name, _kernel_outputs)
    core.metal.is_available = lambda: True
    import_module("mlx_lm")  # it asks for a stream on the default device, which must still be a real one
    core.default_device = lambda: mx.Device(mx.gpu)
    core.eval = core.async_eval = _collect


class _WithoutGradient(partial[Any]):
    def vjp(self, _: object) -> None:
        pass


def _collect(*trees: Any) -> None:
    for array in _arrays(trees):
        evaluated.append(copy(array))
        array[...] = placeholder(array.shape, array.dtype)


def _kernel_outputs(*, output_shapes: list[list[int]], output_dtypes: list[mx.Dtype], **_: Any) -> list[mx.array]:
    return list(map(placeholder, output_shapes, output_dtypes))


def _call_kernel(name: str, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    """Record the call as one launch, which reads each input and writes each output once."""
    inputs, results = _arrays([arguments, keywords]), function(*arguments, **keywords)
    outputs = _arrays(results)
    launch = Launch(name, sum(array.nbytes for array in {id(x): x for x in inputs + outputs}.values()))
    return _with_arrays(results, opaque(outputs, inputs, [launch]))


def _call_compiled(function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    def flat(*arrays: mx.array) -> list[mx.array]:
        positional, named = _with_arrays([arguments, keywords], list(arrays))
        return _arrays(function(*positional, **named))

    inputs, results = _arrays([arguments, keywords]), function(*arguments, **keywords)
    return _with_arrays(results, opaque(_arrays(results), inputs, Graph(flat, inputs).fused_launches()))


def _arrays(tree: Any) -> list[mx.array]:
    return [leaf for leaf in dict(tree_flatten([tree])).values() if isinstance(leaf, mx.array)]


def _with_arrays(tree: Any, arrays: list[mx.array]) -> Any:
    replacements = iter(arrays)
    return tree_map(lambda leaf: next(replacements) if isinstance(leaf, mx.array) else leaf, tree)
