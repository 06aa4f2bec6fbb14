"""The one forward pass: a request, a batch, a cache hit, a chunk and a training step differ only in their tree."""

from collections.abc import Callable, Mapping
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_unflatten
from numpy.typing import NDArray

from kev_convert.embedding import EmbeddingFile
from kev_convert.geometry import Geometry
from kev_kernels.ops import OPS
from kev_kernels.route import Route
from kev_kernels.tree import Indices, Prefix, Segment, Tree
from kev_mlx.models.layers import Layer, Pass
from kev_mlx.models.linear import QuantizedLinear
from kev_mlx.models.prefixes import kept_prefixes


class DiskEmbedding:
    """A pass only gathers rows of the table, so it can stay on disk."""

    def __init__(self, table: NDArray[Any] | EmbeddingFile) -> None:
        self.table = table

    def __call__(self, tokens: Indices) -> mx.array:
        return mx.array(np.asarray(self.table[tokens], np.float32))


class Backbone(nn.Module):
    def __init__(self, geometry: Geometry, embed_tokens: Callable[[Indices], mx.array]) -> None:
        super().__init__()
        self.geometry = geometry
        self.embed_tokens = embed_tokens  # [T] -> fp32 [T, H]
        self.layers = [Layer(geometry, number) for number in range(len(geometry.layer_types))]
        self.norm = nn.RMSNorm(geometry.hidden_size, geometry.norm_eps)

    def load(self, weights: Mapping[str, mx.array], bits: int | None = None) -> None:
        """Take all the weights. A projection that comes with scales is quantized to `bits`."""
        quantized = []
        for name, module in self.named_modules():
            if bits and (scales := weights.get(f"{name}.scales")) is not None:
                outputs, inputs = module.weight.shape
                quantized.append(
                    (name, QuantizedLinear(inputs, outputs, "bias" in module, inputs // scales.shape[1], bits))
                )
        if quantized:
            self.update_modules(tree_unflatten(quantized))
        self.load_weights(list(weights.items()))

    def __call__(
        self, tree: Tree, dtype: mx.Dtype = mx.float32, route: Route = OPS, eager: bool = False
    ) -> tuple[mx.array, dict[Segment, Prefix]]:
        """The final hidden states at the read-out rows, fp32 [R, H], and a prefix for each kept segment.

        `dtype` is the type of the matmuls' activations. The residual stream, norms and gates are always fp32.
        With `eager`, the device starts on each layer while Python builds the next. A gradient cannot be taken so.
        """
        step = Pass(tree, route, mx.array(tree.positions), mx.array(tree.readout_rows))
        residual, update = self.embed_tokens(tree.tokens), mx.array(0, dtype)
        memories = []
        for layer in self.layers:
            residual, update, memory = layer(residual, update, step)
            memories.append(memory)
            if eager and not layer.is_last:
                mx.async_eval(residual, update, memory)
        return self.norm(residual + update), kept_prefixes(tree, memories)
