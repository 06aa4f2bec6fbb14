"""The ops route against the definition: each segment's result is that of its own sequence, run alone in float64."""

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kev_kernels.ops import OPS
from kev_kernels.ops.delta_rule import delta_rule
from kev_kernels.ops.elementwise import times_sigmoid
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.tree import Block, Prefix, Recurrent, Segment, Tree
from tests.support import reference

LENGTHS = st.sampled_from([1, 2, 3, 9, 17, 31, 32, 33, 65])
# Each segment: its length, its parent (nothing, one of two prefixes or an earlier segment) and whether it is kept.
SHAPES = st.lists(st.tuples(LENGTHS, st.integers(0, 20), st.booleans()), min_size=1, max_size=6)


def grow(shape, prefixes):
    nodes = [None, *prefixes]
    for length, parent, keep in shape:
        readouts = sorted({length // 2, length - 1})
        nodes.append(Segment(np.zeros(length, np.int32), nodes[parent % len(nodes)], readouts, keep))
    return Tree(nodes[1 + len(prefixes) :])


def sequence(tree, node, rows, cached):
    """The inputs of every token from the start of a sequence to the end of `node`."""
    if node is None:
        return rows[:0]
    if isinstance(node, Prefix):
        return cached[node]
    return np.concatenate([sequence(tree, node.parent, rows, cached), rows[tree.rows[node]]])


def check_delta(shape, key_heads=2, value_heads=4, key_dim=8, value_dim=16, repeated=False, route=OPS):
    random = np.random.default_rng(0)
    channels = 2 * key_heads * key_dim + value_heads * value_dim
    edges = np.cumsum([channels, value_heads * value_dim, value_heads, value_heads])
    sizes = [(channels, 4, 1), value_heads, value_heads, value_dim]
    conv, a_log, dt_bias, norm = (mx.array(random.normal(size=size), mx.float32) for size in sizes)
    weights = DeltaWeights(conv, a_log - 6 * repeated, dt_bias, norm, key_heads, 1e-6)

    def define(rows):
        return reference.gated_delta(*np.split(rows, edges[:-1], axis=1), weights)

    cached = {Prefix((), None): random.normal(size=(length, edges[-1])) for length in (2, 9)}
    tree = grow(shape, cached)
    rows = random.normal(size=(len(tree.tokens), edges[-1]))
    rows = np.broadcast_to(rows[0], rows.shape) if repeated else rows
    states = [define(cached[prefix])[1:] for prefix in tree.prefixes]
    past = Recurrent(*(mx.array(np.stack(part), mx.float32) for part in zip(*states, strict=True))) if states else None

    inputs = DeltaInputs(*mx.split(mx.array(rows, mx.float32), edges[:-1].tolist(), axis=1))
    output, kept = route.gated_delta(tree, inputs, weights, past)

    for segment in tree.segments:
        expected, matrix, tail = define(sequence(tree, segment, rows, cached))
        np.testing.assert_allclose(np.array(output)[tree.rows[segment]], expected[-len(segment.tokens) :], atol=2e-4)
        if segment.keep:
            np.testing.assert_allclose(kept.matrices[tree.kept.index(segment)], matrix, atol=1e-5)
            np.testing.assert_allclose(kept.tails[tree.kept.index(segment)], tail, atol=1e-6)


@given(SHAPES)
def test_gated_delta_follows_any_tree(shape):
    check_delta(shape)


def test_gated_delta_on_segments_longer_than_a_wave():
    check_delta([(513, 1, True), (257, 3, False), (256, 3, True)])


def test_gated_delta_is_stable_on_one_token_repeated():
    check_delta([(97, 0, True), (33, 3, False)], repeated=True)


@pytest.mark.parametrize("log_decay", [-30, -87, -95, -200])  # the last three: tiny, subnormal and zero in fp32
def test_the_gradient_holds_where_a_token_erases_the_matrix(log_decay):
    random = np.random.default_rng(0)
    q, k, v, weights = (mx.array(random.normal(size=(1, 64, 2, 8)) / 3, mx.float32) for _ in range(4))
    beta, logs = (mx.array(random.uniform(0, top, (1, 64, 2)), mx.float32) for top in (1, 0.1))
    logs = -logs
    logs[:, 5::9] = log_decay

    def by_token(q, k, v, decay, beta, _):
        matrix, outputs = mx.zeros((1, 2, 8, 8)), []
        for t in range(64):
            matrix, key = matrix * decay[:, t, :, None, None], k[:, t, :, :, None]
            matrix += beta[:, t, :, None, None] * (v[:, t, :, :, None] - matrix @ key) @ key.mT
            outputs.append((matrix @ q[:, t, :, :, None])[..., 0])
        return mx.stack(outputs, axis=1), matrix

    def gradients(rule):
        def loss(q, k, v, logs, beta):
            return (rule(q, k, v, mx.exp(logs), beta, None)[0] * weights).sum()

        return mx.grad(loss, range(5))(q, k, v, logs, beta)

    for found, expected in zip(gradients(delta_rule), gradients(by_token), strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize("gpu_rules", [False, True])
def test_the_sigmoid_and_its_gradient_hold_far_from_zero(gpu_rules, monkeypatch):
    monkeypatch.setattr("kev_kernels.ops.elementwise.on_gpu", lambda: gpu_rules)
    gates = np.array([-200, -89, -20, -1, 0, 1, 20, 89, 200], np.float64)
    sigmoid = 1 / (1 + np.exp(-gates))
    [value], [slope] = mx.vjp(lambda gate: times_sigmoid(mx.array(3.0), gate), [mx.array(gates)], [mx.ones(len(gates))])
    np.testing.assert_allclose(value, 3 * sigmoid, atol=1e-6)
    np.testing.assert_allclose(slope, 3 * sigmoid * (1 - sigmoid), atol=1e-6)


def test_gated_delta_on_the_built_in_that_a_gpu_uses(monkeypatch):
    monkeypatch.setattr("kev_kernels.ops.delta_rule.on_gpu", lambda: True)
    monkeypatch.setattr("kev_kernels.ops.delta_rule._chunked", None)
    check_delta([(5, 0, True), (3, 3, False), (4, 3, False), (3, 2, True), (3, 1, False)], 16, 32, 128, 128)


@pytest.mark.parametrize("gpu_rules", [False, True])
@pytest.mark.parametrize("readouts_only", [False, True])
@given(shape=SHAPES)
def test_attention_follows_any_tree(shape, readouts_only, gpu_rules):
    random = np.random.default_rng(0)
    stored = [random.normal(size=(length, 2, 2, 64)) for length in (7, 4)]  # keys and values
    blocks = [Block(*(mx.array(x[None, :, part], mx.float32) for part in (0, 1))) for x in stored]
    cached = {Prefix((blocks[0],), None): stored[0], Prefix(tuple(blocks), None): np.concatenate(stored)}
    tree = grow(shape, cached)
    queries, own = random.normal(size=(len(tree.tokens), 6, 64)), random.normal(size=(len(tree.tokens), 2, 2, 64))
    everything = np.concatenate([*(stored[blocks.index(block)] for block in tree.blocks), own])
    wanted, reach = (tree.readout_rows, tree.readout_reach) if readouts_only else (slice(None), tree.reach)

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(OPS.attention.__globals__, "on_gpu", lambda: gpu_rules)
        arrays = (mx.array(x, mx.float32) for x in (queries[wanted], everything[:, 0], everything[:, 1]))
        output = OPS.attention(reach, *arrays)

    expected = []
    for segment, rows in tree.rows.items():
        seen = sequence(tree, segment, own, cached)
        expected.append(reference.attention(queries[rows], seen[:, 0], seen[:, 1]))
        assert tree.positions[rows].tolist() == list(range(len(seen) - len(rows), len(seen)))
    np.testing.assert_allclose(output, np.concatenate(expected)[wanted], atol=1e-5)
