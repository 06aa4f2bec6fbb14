"""Kev's pointer head: a question's DECIDE row points at one of its options' CLOSE rows."""

from collections.abc import Mapping, Sequence
from typing import Self

import mlx.core as mx
import mlx.nn as nn
import numpy as np

from kev_convert.formats.head import pointer_tensors
from kev_kernels.ops import OPS
from kev_kernels.route import Route
from kev_kernels.tree import Floats


class PointerHead(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.q = nn.Linear(hidden, width)
        self.k = nn.Linear(hidden, width)

    @classmethod
    def from_weights(cls, weights: Mapping[str, Floats]) -> Self:
        width, hidden = weights["q.weight"].shape
        head = cls(hidden, width)
        head.load_weights([(name, mx.array(tensor)) for name, tensor in pointer_tensors(weights).items()])
        return head

    def __call__(self, readouts: mx.array, option_counts: Sequence[int], route: Route = OPS) -> mx.array:
        """Every option's logit at temperature 1, end to end. Each question has a row per option, then one more."""
        question = np.repeat(np.arange(len(option_counts)), option_counts)
        decide_rows = np.cumsum(np.add(option_counts, 1)) - 1
        queries = route.project(readouts[mx.array(decide_rows)], self.q)[0][mx.array(question)]
        [keys] = route.project(readouts[mx.array(np.arange(len(question)) + question)], self.k)
        return (queries * keys).sum(-1) * float(keys.shape[-1] ** -0.5)
