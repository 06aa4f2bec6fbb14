"""Runs passes on the model. All of the engine's tensors are here, and all on the MLX thread."""

from collections.abc import Sequence
from dataclasses import dataclass

import mlx.core as mx
import numpy as np

from kev_kernels.device import fused
from kev_kernels.route import Route
from kev_kernels.tree import Prefix, Segment, Tree
from kev_mlx.engine.job import Floats
from kev_mlx.models import Backbone, PointerHead

# How the CPU allocator, the Metal allocator and a failed Metal command buffer word it.
OUT_OF_MEMORY = ("malloc]", "Insufficient Memory", "OutOfMemory")


@dataclass
class Runner:
    backbone: Backbone
    head: PointerHead
    dtype: mx.Dtype
    route: Route

    def run(self, segments: Sequence[Segment], wide: bool) -> tuple[Floats, dict[Segment, Prefix]]:
        """The read-out rows and kept prefixes, evaluated. Raises `OverflowError` or `MemoryError`."""
        try:
            dtype = mx.float32 if wide else self.dtype
            hidden, prefixes = self.backbone(Tree(segments), dtype, self.route, eager=True)
            new = [(p.blocks[-1].keys, p.blocks[-1].values, *(p.recurrent or ())) for p in prefixes.values()]
            finite = [_all_finite(*arrays) for arrays in new]
            if not len(hidden):  # a chunk of a state: launch nothing on no rows
                hidden = mx.array(np.empty(hidden.shape, np.float32))
            mx.eval(hidden, new, finite)
        except RuntimeError as error:
            if any(words in str(error) for words in OUT_OF_MEMORY):
                raise MemoryError(str(error)) from None
            raise
        readouts = np.array(hidden)
        if not (all(finite) and np.isfinite(readouts).all()):
            raise OverflowError
        return readouts, prefixes

    def logits(self, readouts: Floats, option_counts: Sequence[int]) -> list[Floats]:
        """Apart from `run`, because a long question's read-outs come from several passes."""
        logits = np.array(self.head(mx.array(readouts), option_counts))
        return np.split(logits, np.cumsum(option_counts[:-1], dtype=int))

    def release_memory(self) -> None:
        mx.clear_cache()


@fused
def _all_finite(*arrays: mx.array) -> mx.array:
    """NaN fails the comparison too. Unfused, `mx.isfinite` makes three times as many passes."""
    return mx.stack([(mx.abs(array) < mx.inf).all() for array in arrays]).all()
