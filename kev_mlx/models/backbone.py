"""The one forward pass: a request, a batch, a cache hit, a chunk and a training step differ only in their tree."""

import operator
from collections.abc import Callable, Collection, Mapping
from typing import NamedTuple, Self

import mlx.core as mx
import mlx.nn as nn
from mlx.utils import tree_unflatten

from kev_convert import Converted, Geometry
from kev_kernels.ops import OPS
from kev_kernels.route import Route
from kev_kernels.tree import Indices, Tree
from kev_mlx.models.embedding import DiskEmbedding
from kev_mlx.models.layers import Hidden, Layer, LayerState, PassContext
from kev_mlx.models.linear import QuantizedLinear


class BackboneOutput(NamedTuple):
    readouts: mx.array  # [R, H], fp32: the read-out rows after the final norm
    hidden: dict[int, mx.array]  # by each of `hidden_after`: [T, H], fp32, with no norm
    states: list[LayerState]  # one for each layer that ran


LayerRunner = Callable[[Layer, Hidden, PassContext], tuple[Hidden, LayerState]]


class Backbone(nn.Module):
    def __init__(
        self,
        geometry: Geometry,
        embed_tokens: Callable[[Indices], mx.array],
        weights: Mapping[str, mx.array] | None = None,
        bits: int | None = None,
    ) -> None:
        """A projection whose weights come with scales is quantized to `bits`. Nothing is evaluated yet."""
        super().__init__()
        self.geometry = geometry
        self.embed_tokens = embed_tokens  # [T] -> fp32 [T, H]
        self.layers = [Layer(geometry, number) for number in range(len(geometry.layer_types))]
        self.norm = nn.RMSNorm(geometry.hidden_size, geometry.norm_eps)
        if weights is None:
            return
        for name, module in self.named_modules():
            if bits and (scales := weights.get(f"{name}.scales")) is not None:
                outputs, inputs = module.weight.shape
                quantized = QuantizedLinear(inputs, outputs, "bias" in module, inputs // scales.shape[1], bits)
                self.update_modules(tree_unflatten([(name, quantized)]))
        self.load_weights(list(weights.items()))

    @classmethod
    def from_converted(cls, model: Converted, weights: Mapping[str, mx.array] | None = None) -> Self:
        """`weights` are the model's own, if they are in memory already."""
        return cls(model.geometry, DiskEmbedding(model.embedding()), weights or model.weights(), model.manifest.bits)

    def __call__(
        self,
        tree: Tree,
        dtype: mx.Dtype = mx.float32,
        route: Route = OPS,
        *,
        depth: int | None = None,
        hidden_after: Collection[int] = (),
        run_layer: LayerRunner = operator.call,
    ) -> BackboneOutput:
        """Run the first `depth` layers, or all. `hidden_after` asks for every row after those numbers of layers.

        `dtype` is the type of the matmuls' activations; the residual stream, norms and gates are always fp32.
        `run_layer` calls each layer, so a caller can load, checkpoint or evaluate the layers one at a time.
        """
        layers, readout_rows = self.layers[:depth], mx.array(tree.readout_rows)
        embedded = self.embed_tokens(tree.tokens)
        hidden = Hidden(embedded, mx.zeros(embedded.shape, dtype))
        context = PassContext(tree, route, mx.array(tree.positions))
        wanted, states = {0: embedded} if 0 in hidden_after else {}, []
        for count, layer in enumerate(layers, 1):
            if count == len(layers) and count not in hidden_after:
                context = context._replace(readout_rows=readout_rows)  # nothing reads the other rows
            hidden, state = run_layer(layer, hidden, context)
            states.append(state)
            if count in hidden_after:
                wanted[count] = hidden.residual + hidden.update
        final = hidden.residual + hidden.update
        return BackboneOutput(self.norm(final[readout_rows] if context.readout_rows is None else final), wanted, states)
