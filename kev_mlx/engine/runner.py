"""Runs passes on the model. All of the engine's tensors are here, and all on the MLX thread."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from typing import Self

import mlx.core as mx
import numpy as np

from kev_kernels.device import OUT_OF_MEMORY, on_gpu
from kev_kernels.ops.elementwise import fused
from kev_kernels.route import Route
from kev_kernels.tree import Floats, KVBlock, Prefix, Segment, Sums, Tree
from kev_mlx.gpu_memory import wire_weights
from kev_mlx.models import Backbone, PointerHead
from kev_mlx.models.layers import Hidden, Layer, LayerState, PassContext
from kev_mlx.models.prefixes import kept_prefixes

# On a GPU a pass is filled up to a multiple of this many rows. A matmul's tiles cost that much anyway, and MLX's
# buffer pool reuses a buffer only for one of nearly the same size.
ROW_STEP = 32
# Tokens of state, then each question's. MLX builds other matmul kernels for a few rows, for whole tiles (128 rows)
# and for a partial one (160), and the last layer's for each small number of read-out rows.
WARM_UP_PASSES = ((4, [4]), (40, [8] * 2), (104, [8] * 3), (96, [8] * 8))
WARM_UP_PREFIX = 4096  # tokens, for which attention has other kernels


@contextmanager
def _raising_memory_error() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if any(words in str(error) for words in OUT_OF_MEMORY):
            raise MemoryError(str(error)) from None
        raise


@dataclass
class PassResult:
    """A pass whose read-outs are ready. Its snapshots are taken on demand, so that answers need not wait for them."""

    readouts: Floats  # [R, H]
    sums: dict[Segment | Prefix, Sums]  # from the start of a sequence to the end of each node of the tree
    _tree: Tree
    _states: list[LayerState]
    _depth: int | None

    @_raising_memory_error()
    def snapshots(self) -> dict[Segment, Prefix]:
        """A prefix for each kept segment, evaluated and checked. Raises `OverflowError` or `MemoryError`."""
        prefixes = kept_prefixes(self._tree, self._states, self._depth, self.sums)
        new = [(p.blocks[-1].keys, p.blocks[-1].values, *(p.recurrent or ())) for p in prefixes.values()]
        # A value that is not finite spoils its row in every later layer, so the last layer's state shows them all.
        finite = [_all_finite(array) for state in self._states[-1:] if prefixes for array in state or ()]
        mx.eval(new, finite)
        if not all(finite):
            raise OverflowError
        return prefixes


@dataclass
class Runner:
    backbone: Backbone
    head: PointerHead
    dtype: mx.Dtype
    route: Route

    @classmethod
    def start(cls, backbone: Backbone, head: Mapping[str, Floats], dtype: mx.Dtype, route: Route) -> Self:
        """Read the weights, wire them, and build the GPU kernels that requests will need."""
        runner = cls(backbone, PointerHead.from_weights(head), dtype, route)
        mx.eval(backbone.parameters(), runner.head.parameters())
        wire_weights()
        if on_gpu():
            with suppress(OverflowError, MemoryError):  # a request that meets these is retried
                runner._warm_up()
        return runner

    @_raising_memory_error()
    def run(
        self,
        segments: Sequence[Segment],
        *,
        use_fp32: bool = False,
        depth: int | None = None,
        pooled_depths: Collection[int] = (),
    ) -> PassResult:
        """One pass, through the first `depth` layers or all. Raises `OverflowError` or `MemoryError`.

        `pooled_depths` are numbers of layers (0 for the embeddings) at which `PassResult.sums` are wanted.
        """
        tree, dtype = Tree([*segments, *_filler(segments)]), mx.float32 if use_fp32 else self.dtype
        if not all(prefix.serves(depth) for prefix in tree.prefixes):
            raise ValueError("A pass cannot continue a prefix of fewer layers than its own.")
        output = self.backbone(
            tree, dtype, self.route, depth=depth, hidden_after=pooled_depths, run_layer=_run_and_launch
        )
        pooled = {count: _membership(tree) @ hidden for count, hidden in output.hidden.items()}
        # A chunk of a state has no read-outs. Evaluating those would launch kernels on no rows.
        rows = output.readouts if len(output.readouts) else mx.array(np.empty(output.readouts.shape, np.float32))
        mx.eval(rows, pooled)
        readouts, own_sums = np.array(rows), {count: np.array(sums) for count, sums in pooled.items()}
        if not all(np.isfinite(array).all() for array in (readouts, *own_sums.values())):
            raise OverflowError
        return PassResult(readouts, _running_sums(tree, own_sums), tree, output.states, depth)

    @_raising_memory_error()
    def logits(self, readouts: Floats, option_counts: Sequence[int]) -> list[Floats]:
        """Each question's logits. Separate from `run`, since a long question's read-outs span several passes."""
        logits = self.head(mx.array(readouts), option_counts, self.route)
        mx.eval(logits)  # numpy would evaluate it too, but could not pass on an error
        return np.split(np.array(logits), np.cumsum(option_counts[:-1], dtype=int))

    def _warm_up(self) -> None:
        """Run a few passes, so that MLX builds each GPU kernel before a request has to wait for it."""

        def answer(start: Prefix | None, state: int, questions: Sequence[int], depth: int | None) -> Prefix:
            trunk = Segment(np.arange(state, dtype=np.int32), start, keep=True)
            branches = [Segment(np.arange(size, dtype=np.int32), trunk, [0, 1, size - 1]) for size in questions]
            result = self.run([trunk, *branches], depth=depth)
            self.logits(result.readouts, [2] * len(questions))
            return result.snapshots()[trunk]

        # The first pass touches every weight. Later layers need no new kernel, so the others stop early.
        depth = 2 * (self.backbone.geometry.layer_types.index("full_attention") + 1)
        prefix = answer(None, *WARM_UP_PASSES[0], None)
        for state, questions in WARM_UP_PASSES[1:]:
            answer(None, state, questions, depth)
        layers, _, heads, width = prefix.blocks[0].keys.shape
        zeros = mx.zeros((layers, WARM_UP_PREFIX, heads, width), self.dtype)
        answer(replace(prefix, blocks=(KVBlock(zeros, zeros),)), *WARM_UP_PASSES[0], depth)


def _filler(segments: Sequence[Segment]) -> list[Segment]:
    """Padding up to a multiple of `ROW_STEP`. A pass of fewer rows gets none, since MLX has faster kernels for it."""
    rows = sum(len(segment.tokens) for segment in segments)
    spare = -rows % ROW_STEP if on_gpu() and rows > ROW_STEP else 0
    return [Segment(np.resize(segments[0].tokens, spare))] if spare else []


def _run_and_launch(layer: Layer, hidden: Hidden, context: PassContext) -> tuple[Hidden, LayerState]:
    """Start the device on this layer while Python builds the next."""
    hidden, state = layer(hidden, context)
    if context.readout_rows is None:
        mx.async_eval(hidden, state)
    return hidden, state


def _membership(tree: Tree) -> mx.array:
    """[segments, T]: 1 where a row belongs to a segment and is not the first of its sequence."""
    lengths = [len(segment.tokens) for segment in tree.segments]
    return mx.array(np.repeat(np.eye(len(lengths), dtype=np.float32), lengths, axis=1) * (tree.positions > 0))


def _running_sums(tree: Tree, own_sums: Mapping[int, Floats]) -> dict[Segment | Prefix, Sums]:
    """Add each segment's own sums, [segments, H] by depth, to its parent's. A depth that it lacks is left out."""
    sums: dict[Segment | Prefix, Sums] = {prefix: prefix.sums for prefix in tree.prefixes}
    for index, segment in enumerate(tree.segments):
        before = sums[segment.parent] if segment.parent else dict.fromkeys(own_sums, np.zeros(1, np.float32))
        sums[segment] = {depth: before[depth] + own[index] for depth, own in own_sums.items() if depth in before}
    return sums


@fused
def _all_finite(array: mx.array) -> mx.array:
    """Whether no value is infinite or NaN. `mx.isfinite` would make three times as many passes over the array."""
    return (mx.abs(array) < mx.inf).all()
