"""The backbone and the head as one differentiable module, and its loss."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import mlx.core as mx
import mlx.nn as nn
import numpy as np
from mlx.utils import tree_flatten
from numpy.typing import NDArray

from kev_mlx.models import Backbone, PointerHead
from kev_mlx.models.layers import Hidden, Layer, PassContext
from kev_mlx.models.prompts import option_counts, prompt_tree
from kev_mlx.protocol.encoder import Prompt


class Network(nn.Module):
    def __init__(self, backbone: Backbone, head: PointerHead) -> None:
        super().__init__()
        self.backbone, self.head = backbone, head

    def __call__(self, prompts: Sequence[Prompt], dtype: mx.Dtype, seed: int = 0, recompute: bool = False) -> mx.array:
        """Every option's logit, end to end.

        `seed` decides the dropout. With `recompute`, a backward pass keeps only each layer's input.
        """
        output = self.backbone(prompt_tree(prompts), dtype, run_layer=partial(_run_layer, seed, recompute))
        return self.head(output.readouts, option_counts(prompts))

    def trained(self) -> dict[str, mx.array]:
        return dict(tree_flatten(self.trainable_parameters()))


def _run_layer(seed: int, recompute: bool, layer: Layer, hidden: Hidden, context: PassContext) -> tuple[Hidden, None]:
    def run(parameters: dict[str, Any], *inputs: mx.array) -> list[mx.array]:
        mx.random.seed(seed + layer.number)  # a recomputation must drop the same inputs as the first run did
        layer.update(parameters)
        return list(layer(Hidden(*inputs), context)[0])

    return Hidden(*(mx.checkpoint(run) if recompute else run)(layer.trainable_parameters(), *hidden)), None


def cross_entropy(logits: mx.array, counts: Sequence[int], targets: NDArray[np.float32]) -> mx.array:
    """The loss, summed over the questions. Each one's `targets` add up to its weight in the sum."""
    stops = np.cumsum(counts)[:, None]
    places = stops - np.array(counts)[:, None] + np.arange(max(counts))  # [questions, most options]
    padded = mx.where(mx.array(places < stops), logits[mx.array(np.minimum(places, stops - 1))], -mx.inf)
    normalisers = mx.logsumexp(padded, axis=1)[mx.array(np.repeat(np.arange(len(counts)), counts))]
    return (mx.array(targets) * (normalisers - logits)).sum()
