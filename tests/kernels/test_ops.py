"""The ops route against the definition: each segment's result is that of its own sequence, run alone in float64."""

from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from kev_kernels import samples
from kev_kernels.cpu import CPU
from kev_kernels.ops import OPS
from kev_kernels.ops.delta_rule import delta_rule
from kev_kernels.ops.elementwise import times_sigmoid
from kev_kernels.ops.waves import lay_out
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.shapes import AttentionShape, DeltaShape
from kev_kernels.tree import DeltaState, KVBlock, Prefix, Segment, Tree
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
    past = DeltaState(*(mx.array(np.stack(part), mx.float32) for part in zip(*states, strict=True))) if states else None

    inputs = DeltaInputs(*mx.split(mx.array(rows, mx.float32), edges[:-1].tolist(), axis=1))
    output, kept = route.gated_delta(tree, inputs, weights, past)

    for segment in tree.segments:
        expected, matrix, tail = define(sequence(tree, segment, rows, cached))
        np.testing.assert_allclose(np.array(output)[tree.rows[segment]], expected[-len(segment.tokens) :], atol=2e-4)
        if segment.keep:
            np.testing.assert_allclose(kept.matrices[tree.kept.index(segment)], matrix, atol=1e-5)
            np.testing.assert_allclose(kept.tails[tree.kept.index(segment)], tail, atol=1e-6)


@pytest.mark.parametrize("gpu_rules", [False, True])
@given(shape=SHAPES)
def test_gated_delta_follows_any_tree(shape, gpu_rules):
    with patch("kev_kernels.ops.waves.on_gpu", lambda: gpu_rules):
        check_delta(shape)


def rules_that_begin_alike(count=40):
    """A state in two pieces, a preamble, four shared beginnings, and questions of every length under all of them."""
    trunks = samples.request([222, 8], [])
    preamble = samples.segment(40, trunks[-1])
    parents = [trunks[-1], preamble, *(samples.segment(16 + n, preamble) for n in range(4))]
    questions = [samples.segment(3 + n * 7 % 20, parents[n * len(parents) // count]) for n in range(count)]
    return Tree([*trunks, *parents[1:], *questions])


def test_a_gpu_takes_a_deep_tree_in_a_wave_for_each_level_and_few_attention_calls(monkeypatch):
    monkeypatch.setattr("kev_kernels.ops.waves.on_gpu", lambda: True)
    monkeypatch.setitem(OPS.attention.__globals__, "on_gpu", lambda: True)
    tree, calls, built_in = rules_that_begin_alike(), [], mx.fast.scaled_dot_product_attention
    assert len(lay_out(tree, 4).waves) <= 4 + 3
    assert max(len(wave.pieces) for wave in lay_out(Tree(samples.request([9], [2] * 99)), 4).waves) == 32

    call = samples.call_on(tree, AttentionShape(2, 1, 16), mx.float32)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", lambda *a, **k: calls.append(a) or built_in(*a, **k))
    np.testing.assert_allclose(call.run(OPS)[0], call.run(CPU)[0], atol=1e-5)
    assert len(calls) <= 2 < len(tree.mask.groups)


@pytest.mark.parametrize("gpu_rules", [False, True])
def test_attention_over_long_prefixes_that_share_their_first_block(gpu_rules, monkeypatch):
    monkeypatch.setitem(OPS.attention.__globals__, "on_gpu", lambda: gpu_rules)
    first = samples.prefix(2100, 30)
    second = Prefix((first.blocks[0], KVBlock.empty(2200)), None)
    tree = Tree([*samples.request([3], [4, 5], first), *samples.request([], [2, 70], second), samples.segment(6)])
    assert samples.relative_error(samples.call_on(tree, AttentionShape(2, 1, 16), mx.float32), CPU) < 1e-5


@pytest.mark.parametrize(("accelerators", "sizes", "waits"), [(True, [1024], 0), (False, [248] * 4 + [32], 5)])
def test_an_m5_gets_a_whole_chunk_of_queries_on_a_long_state(accelerators, sizes, waits, monkeypatch):
    """Its fused kernel needs 512 queries. Any other GPU holds the scores, so their number is bounded."""
    calls, evaluations = [], []
    monkeypatch.setitem(OPS.attention.__globals__, "on_gpu", lambda: True)
    monkeypatch.setitem(OPS.attention.__globals__, "has_neural_accelerators", lambda: accelerators)
    monkeypatch.setattr(mx.fast, "scaled_dot_product_attention", lambda q, *_, mask, **__: calls.append((q, mask)) or q)
    monkeypatch.setattr(mx, "eval", evaluations.append)
    mask, keys = Tree(samples.request([1024], [], samples.prefix(32768))).mask, mx.zeros((33792, 4, 256), mx.float16)
    OPS.attention(mask, mx.zeros((1024, 16, 256), mx.float16), keys, keys)
    assert [(q.shape[2], mask) for q, mask in calls] == [(size, "causal") for size in sizes]
    assert len(evaluations) == waits


@pytest.mark.parametrize("accelerators", [False, True])
@pytest.mark.parametrize("dtype", [mx.float32, mx.float16, mx.bfloat16])
def test_only_bf16_on_an_m5_reaches_the_built_in_delta_rule_in_16_bits(dtype, accelerators, monkeypatch):
    seen, built_in = [], mx.fast.gated_delta_update
    monkeypatch.setattr("kev_kernels.ops.delta_rule.on_gpu", lambda: True)
    monkeypatch.setattr("kev_kernels.ops.delta_rule.has_neural_accelerators", lambda: accelerators)
    monkeypatch.setattr(mx.fast, "gated_delta_update", lambda *a: seen.append([x.dtype for x in a[:5]]) or built_in(*a))
    call = samples.call_on(Tree(samples.request([3], [])), DeltaShape(16, 16, 128, 128, 4), dtype)
    assert samples.relative_error(call, OPS) <= samples.TOLERANCES[dtype]
    assert seen[0] == [dtype if accelerators and dtype == mx.bfloat16 else mx.float32] * 3 + [mx.float32] * 2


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
    blocks = [KVBlock(*(mx.array(x[None, :, part], mx.float32) for part in (0, 1))) for x in stored]
    cached = {Prefix((blocks[0],), None): stored[0], Prefix(tuple(blocks), None): np.concatenate(stored)}
    tree = grow(shape, cached)
    queries, own = random.normal(size=(len(tree.tokens), 6, 64)), random.normal(size=(len(tree.tokens), 2, 2, 64))
    everything = np.concatenate([*(stored[blocks.index(block)] for block in tree.blocks), own])
    wanted, mask = (tree.readout_rows, tree.readout_mask) if readouts_only else (slice(None), tree.mask)

    with patch.dict(OPS.attention.__globals__, on_gpu=lambda: gpu_rules):
        arrays = (mx.array(x, mx.float32) for x in (queries[wanted], everything[:, 0], everything[:, 1]))
        output = OPS.attention(mask, *arrays)

    expected = []
    for segment, rows in tree.rows.items():
        seen = sequence(tree, segment, own, cached)
        expected.append(reference.attention(queries[rows], seen[:, 0], seen[:, 1]))
        assert tree.positions[rows].tolist() == list(range(len(seen) - len(rows), len(seen)))
    np.testing.assert_allclose(output, np.concatenate(expected)[wanted], atol=1e-5)


def test_gradients_are_the_same_with_a_gpus_waves_and_compiled_chains(monkeypatch):
    def gradients(gpu_rules, questions):
        for module in ("elementwise", "waves"):
            monkeypatch.setattr(f"kev_kernels.ops.{module}.on_gpu", lambda: gpu_rules)
        tree = Tree(samples.request([21, 2], questions, samples.prefix(3)))
        call = samples.call_on(tree, DeltaShape(1, 2, 8, 8, 4), mx.float32)

        def loss(inputs, weights):
            changed = call._replace(inputs=DeltaInputs(*inputs), weights=DeltaWeights(*weights, *call.weights[4:]))
            return changed.run(OPS)[0].square().sum()

        return [x for part in mx.grad(loss, (0, 1))([*call.inputs], [*call.weights[:4]]) for x in part]

    for questions in ([1, 9, 30], [5]):  # the second reuses what was compiled for the first
        for found, expected in zip(gradients(True, questions), gradients(False, questions), strict=True):
            np.testing.assert_allclose(found, expected, atol=1e-4 * mx.abs(expected).max().item())
