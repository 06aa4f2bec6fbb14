"""Makes MLX, on any machine, build the graphs that it would for Metal, and count them instead of running them.

It patches MLX for good, and before anything that compiles a function is imported, so it needs a process of its own.
"""

import io
import re
from collections import Counter
from collections.abc import Callable
from importlib import import_module
from typing import Any

import mlx.core as mx
from mlx.utils import tree_flatten, tree_map

from kev_bench.child import serve

VIEWS = {"AsStrided", "Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
VIEWS |= {"Unflatten", "View"}
BUILT_INS = ("rms_norm", "rope", "scaled_dot_product_attention", "gated_delta_update")

operations: Counter[str] = Counter()  # by MLX's name for each
tally: Counter[str] = Counter()  # copied_bytes, and whatever else its user counts
_select, _assign = mx.array.__getitem__, mx.array.__setitem__


def constant(shape: tuple[int, ...], dtype: mx.Dtype) -> mx.array:
    """An array that takes no memory and no operation to make."""
    return mx.broadcast_to(mx.array(1, dtype), shape)


def pretend_metal() -> None:
    core: Any = mx
    core.compile = lambda function, **_: _one_operation(function)
    for name in BUILT_INS:
        setattr(core.fast, name, _one_operation(getattr(mx.fast, name)))
    core.fast.metal_kernel = lambda *_, **__: _one_operation(_kernel)
    core.metal.is_available = lambda: True
    import_module("mlx_lm")  # it asks for a stream on the default device, which must still be a real one
    core.default_device = lambda: mx.Device(mx.gpu)
    core.eval = core.async_eval = _count

    # Of one array, the first two make a view.
    core.concatenate = _copying(mx.concatenate, lambda result, arrays, *_: result.nbytes * (len(arrays) > 1))
    core.stack = _copying(mx.stack, lambda result, arrays, *_: result.nbytes * (len(arrays) > 1))
    for name in ("take", "repeat", "tile"):
        setattr(core, name, _copying(getattr(mx, name), lambda result, *_: result.nbytes))
    core.array.__setitem__ = _copying(_assign, lambda _, array, index, __: _select(array, index).nbytes)
    core.array.__getitem__ = _copying(_select, _gathered_bytes)


def _gathered_bytes(result: mx.array, array: mx.array, index: Any) -> int:
    """A lone integer or an array as index makes a copy. Arrays of two axes are rows of activations, and not cache."""
    return result.nbytes if array.ndim > 2 and (isinstance(index, int) or _arrays(index)) else 0


def _kernel(*, output_shapes: list[tuple[int, ...]], output_dtypes: list[mx.Dtype], **_: Any) -> list[mx.array]:
    return list(map(constant, output_shapes, output_dtypes))


def _one_operation(function: Callable[..., Any]) -> Callable[..., Any]:
    """Its results keep their shapes, and hang from its arguments by a single node."""

    def call(*arguments: Any, **keywords: Any) -> Any:
        results = function(*arguments, **keywords)
        stand_ins = [constant(tuple(array.shape), array.dtype) for array in _arrays(results)]
        outputs = iter(mx.depends(stand_ins, _arrays([arguments, keywords])))
        return tree_map(lambda _: next(outputs), results)

    return call


def _copying(function: Callable[..., Any], size: Callable[..., int]) -> Callable[..., Any]:
    def call(*arguments: Any, **keywords: Any) -> Any:
        result = function(*arguments, **keywords)
        tally["copied_bytes"] += size(result, *arguments)
        return result

    return call


def _count(*trees: Any) -> None:
    """Only what these arrays need is counted, and only once: they become constants, as evaluation would make them."""
    arrays, graph = _arrays(trees), io.StringIO()
    mx.export_to_dot(graph, *arrays)
    nodes = dict(re.findall(r'(\d+) \[label ="(\w+)', graph.getvalue()))
    operations.update("Kernel" if kind == "Depends" else kind for kind in nodes.values() if kind not in VIEWS)
    for array in arrays:
        _assign(array, ..., constant(tuple(array.shape), array.dtype))


def _arrays(tree: Any) -> list[mx.array]:
    return [leaf for leaf in dict(tree_flatten([tree])).values() if isinstance(leaf, mx.array)]


if __name__ == "__main__":
    import_module("kev_bench.tracing").pretend_metal()  # the copy whose tally `counts` imports
    serve(import_module("kev_bench.counts"))
