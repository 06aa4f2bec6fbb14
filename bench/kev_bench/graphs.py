"""What an unevaluated MLX graph would cost on Metal: its kernel launches, and the bytes that they read and write."""

import io
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx

VIEWS = {"AsStrided", "Broadcast", "ExpandDims", "Flatten", "Reshape", "Slice", "Split", "Squeeze", "Transpose"}
VIEWS |= {"Unflatten", "View", "Depends"}
MATMULS = {"Matmul", "AddMM", "QuantizedMatmul"}
# What `mx.compile` fuses, and the longest chain of them in one kernel (mlx/compile.cpp).
FUSABLE = {"Abs", "Add", "AsType", "Broadcast", "Cos", "Divide", "Equal", "Erf", "Exp", "Expm1", "Greater"}
FUSABLE |= {"GreaterEqual", "Less", "LessEqual", "Log", "Log1p", "LogAddExp", "LogicalAnd", "LogicalNot", "LogicalOr"}
FUSABLE |= {"Maximum", "Minimum", "Multiply", "Negative", "NotEqual", "Power", "Select", "Sigmoid", "Sin", "Sqrt"}
FUSABLE |= {"Square", "Subtract", "Tanh"}
FUSION_DEPTH = 11


class Launch(NamedTuple):
    kind: str
    moved_bytes: int  # read and written; 0 for a matmul


class Operation(NamedTuple):
    kind: str  # MLX's name for the operation
    inputs: list[str]
    outputs: list[str]


_opaque_calls: list[list[Launch]] = []


def placeholder(shape: Sequence[int], dtype: mx.Dtype) -> mx.array:
    """An array of ones that takes no memory and no launch to make."""
    return mx.as_strided(mx.array([1], dtype), shape, [0] * len(shape))


def opaque(outputs: Sequence[mx.array], inputs: Sequence[mx.array], launches: list[Launch]) -> list[mx.array]:
    """Placeholders for `outputs` that depend on `inputs` through one node, which stands for `launches`."""
    _opaque_calls.append(launches)
    number = placeholder([len(_opaque_calls)], mx.uint8)  # a graph shows shapes, but not values
    results: list[mx.array] = mx.depends([placeholder(x.shape, x.dtype) for x in outputs], [*inputs, number])
    return results


class Graph:
    """The operations of a function, in order, with the size of every array."""

    def __init__(self, function: Callable[..., Sequence[mx.array]], inputs: Sequence[mx.array]) -> None:
        self.nodes: list[Operation] = []
        self._results: set[str] = set()
        self._bytes: dict[str, int] = {}
        mx.export_function(self._record, function, *inputs)

    def _record(self, entry: dict[str, Any]) -> None:
        inputs, outputs = entry.get("inputs", []), entry.get("outputs", [])
        for name, shape, dtype in (*inputs, *outputs):
            self._bytes.setdefault(name, math.prod(shape) * dtype.size)
        if entry["type"] == "outputs":
            self._results = {name for name, *_ in outputs}
        if entry["type"] == "primitive":
            node = Operation(entry["name"], [name for name, *_ in inputs], [name for name, *_ in outputs])
            self.nodes.append(node)
            if node.kind == "Broadcast":  # reading it reads only what it repeats
                self._bytes[node.outputs[0]] = self._bytes[node.inputs[0]]

    def launches(self, node: Operation) -> list[Launch]:
        read, written = ([self._bytes[name] for name in names] for names in (node.inputs, node.outputs))
        match node.kind:
            case "Depends":
                return _opaque_calls[read[-1] - 1]
            case "Concatenate":
                return [Launch(node.kind, 2 * size) for size in read]
            case "Gather" | "GatherAxis":
                return [Launch(node.kind, 2 * sum(written))]
            case "Scatter" | "ScatterAxis" | "SliceUpdate":  # in place
                return [Launch(node.kind, 2 * read[-1])]
        return [] if node.kind in VIEWS else [Launch(node.kind, (node.kind not in MATMULS) * sum(read + written))]

    def fused_launches(self) -> list[Launch]:
        """The launches under `mx.compile`, where an element-wise operation joins the kernel of all its readers."""
        readers: dict[str, list[tuple[int, int]]] = defaultdict(list)  # each one's kernel, and its depth there
        kernels: dict[int, list[Operation]] = defaultdict(list)
        launches = []
        for index, node in reversed(list(enumerate(self.nodes))):
            reading = readers[node.outputs[0]]
            kernel, depth = max(reading, default=(-1, 0))
            if node.kind == "Broadcast":  # it is copied into every kernel that reads it
                readers[node.inputs[0]] += [(kernel, depth + 1) for kernel, depth in reading]
                for kernel in {kernel for kernel, _ in reading} - {-1}:
                    kernels[kernel].append(node)
                continue
            if node.kind not in FUSABLE:
                kernel = -1
                launches += self.launches(node)
            else:
                if kernel < 0 or depth >= FUSION_DEPTH or any(other != kernel for other, _ in reading):
                    kernel, depth = index, 0
                kernels[kernel].append(node)
            for name in node.inputs:
                readers[name].append((kernel, depth + 1))
        for last, *others in kernels.values():
            made = {node.outputs[0] for node in (last, *others)}
            read = {name for node in (last, *others) for name in node.inputs} - made
            written = {last.outputs[0]} | (made & self._results)
            launches.append(Launch("Compiled", sum(self._bytes[name] for name in read | written)))
        return launches


def cost(arrays: Sequence[mx.array]) -> tuple[Counter[str], Counter[str]]:
    """The launches and the bytes moved to evaluate these arrays, each by kind."""
    launches: Counter[str] = Counter()
    moved: Counter[str] = Counter()
    if not arrays:
        return launches, moved
    graph = Graph(lambda _: list(arrays), [mx.array(0)])
    for node in graph.nodes:
        for kind, moved_bytes in graph.launches(node):
            launches[kind] += node.kind == "Depends"
            moved[kind] += moved_bytes
    # An export merges identical operations, which evaluation does not. A drawing keeps them, but has no shapes.
    drawing = io.StringIO()
    mx.export_to_dot(drawing, *arrays)
    operands = Counter(re.findall(r'" -> (\d+)', drawing.getvalue()))
    for node_id, kind in dict(re.findall(r'(\d+) \[label ="(\w+)', drawing.getvalue())).items():
        if kind not in VIEWS:
            launches[kind] += operands[node_id] if kind == "Concatenate" else 1
    return +launches, +moved
