"""Gated DeltaNet over a tree, in MLX operations. Only the delta rule runs once for each wave."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import accumulate

import mlx.core as mx

from kev_kernels.ops.delta_rule import delta_rule
from kev_kernels.ops.elementwise import fused, silu_gated, times_sigmoid
from kev_kernels.ops.waves import lay_out
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.shapes import DeltaShape
from kev_kernels.tree import DeltaState, Tree


class MatrixStore:
    """DeltaNet matrices by name. They are kept in their batches, because taking one out costs a launch."""

    def __init__(self) -> None:
        self._batches: list[mx.array] = []
        self._places: dict[Hashable, tuple[int, int]] = {}

    def add(self, names: Iterable[Hashable], batch: mx.array) -> None:
        self._places.update({name: (len(self._batches), row) for row, name in enumerate(names)})
        self._batches.append(batch)

    def take(self, names: Sequence[Hashable]) -> mx.array:
        places = [self._places[name] for name in names]
        used = {number: self._batches[number] for number, _ in places}
        starts = dict(zip(used, accumulate(map(len, used.values()), initial=0), strict=False))
        joined, rows = mx.concatenate(list(used.values())), [starts[number] + row for number, row in places]
        return joined if rows == list(range(len(joined))) else joined[mx.array(rows)]


def gated_delta(
    tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: DeltaState | None
) -> tuple[mx.array, DeltaState | None]:
    shape, dtype = DeltaShape.of(weights), inputs.qkv.dtype
    layout = lay_out(tree, shape.conv_width)
    cached = [] if past is None else [past.tails.reshape(-1, shape.channels)]
    history = mx.concatenate([inputs.qkv, *cached, mx.zeros((1, shape.channels), dtype)])
    features = _features(history[layout.inputs], weights.conv, shape)
    gates = _gates(inputs.a[layout.rows], inputs.b[layout.rows], layout.real, weights.a_log, weights.dt_bias)
    stops = list(accumulate(len(wave.pieces) * wave.length for wave in layout.waves))
    by_wave = zip(*(mx.split(x, stops[:-1]) for x in (*features, *gates)), strict=True)

    matrices, outputs = MatrixStore(), []
    matrices.add([None], mx.zeros((1, shape.value_heads, shape.value_dim, shape.key_dim)))
    if past:
        matrices.add(tree.prefixes, past.matrices)
    for (pieces, length), arrays in zip(layout.waves, by_wave, strict=True):
        parents = [piece.parent for piece in pieces]
        parents = parents[:1] if len(set(parents)) == 1 else parents
        q, k, v, decay, beta = (mx.unflatten(x, 0, (len(pieces), length)) for x in arrays)
        output, ends = delta_rule(q, k, v, decay, beta, None if parents == [None] else matrices.take(parents), dtype)
        outputs.append(output.flatten(0, 1))
        matrices.add((piece.name for piece in pieces), ends)

    normed = mx.fast.rms_norm(mx.concatenate(outputs)[layout.slots], weights.norm, weights.eps)
    output = silu_gated(normed.flatten(1), inputs.z)
    if not tree.kept:
        return output, None
    return output, DeltaState(matrices.take(tree.kept), history[mx.array(tree.taps(shape.conv_width)[1])])


def _features(inputs: mx.array, conv: mx.array, shape: DeltaShape) -> tuple[mx.array, mx.array, mx.array]:
    """From the convolution's inputs [slots + W - 1, C] to q, k and v, each [slots, heads, width] in fp32."""
    slots, key_dim, keys = len(inputs) - shape.conv_width + 1, shape.key_dim, shape.key_heads * shape.key_dim
    parts = (mx.split(x, [keys, 2 * keys], axis=1) for x in (inputs, mx.contiguous(conv[..., 0].T)))
    q, k, v = (
        _conv_silu([x[tap : tap + slots] for tap in range(shape.conv_width)], [*mx.split(taps, shape.conv_width)])
        for x, taps in zip(*parts, strict=True)
    )
    # The model divides by sqrt(sum + 1e-6). That is an RMS norm with a smaller epsilon, divided by sqrt(Dk).
    q, k = (
        mx.fast.rms_norm(mx.unflatten(x, -1, (-1, key_dim)), mx.array([scale] * key_dim), 1e-6 / key_dim)
        for x, scale in ((q, 1 / key_dim), (k, key_dim**-0.5))
    )
    return q, k, mx.unflatten(v, -1, (-1, shape.value_dim))


@fused
def _conv_silu(shifted: list[mx.array], taps: list[mx.array]) -> mx.array:
    total, *others = (x * tap for x, tap in zip(shifted, taps, strict=True))
    total = sum(others, total)
    return times_sigmoid(total, total)


@fused
def _gates(a: mx.array, b: mx.array, real: mx.array, a_log: mx.array, dt_bias: mx.array) -> tuple[mx.array, mx.array]:
    """The decay and beta. Padding gets 1 and 0, which leave the matrix as it was."""
    log_decay = -mx.exp(a_log) * mx.logaddexp(a + dt_bias, 0)
    return mx.exp(log_decay * real), mx.sigmoid(b.astype(mx.float32)) * real
