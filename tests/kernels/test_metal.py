"""Each Metal kernel against its twin on the ops route, with race and bounds checks."""

import gc
import weakref
from collections import Counter

import mlx.core as mx
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kev_kernels.metal import METAL, attention, delta, norms
from kev_kernels.ops import OPS
from kev_kernels.samples import TOLERANCES, attention_call, call_on, prefix, relative_error, request, segment
from kev_kernels.shapes import KERNELS, AttentionShape, DeltaShape, NormShape, RopeShape
from kev_kernels.tree import Tree
from tests.support import reference
from tests.support.emulator import MetalError, running_metal

F32, F16, BF16 = mx.float32, mx.float16, mx.bfloat16
DELTA, ATTENTION = DeltaShape(1, 2, 128, 128, 4), AttentionShape(4, 1, 256)
NORM, ROPE = NormShape(1024), RopeShape(256, 64, True)


def forked_trunks():
    """Two states that share a preamble. Only the second and the last trunk are kept."""
    preamble = segment(9)
    left, right = segment(2, preamble, keep=True), segment(1, preamble)
    end = segment(1, right, keep=True)
    return [preamble, left, segment(3, left), right, segment(4, preamble), end, segment(5, end), segment(2, left)]


def shared_blocks():
    """Prefixes whose keys are not one run of rows."""
    first = prefix(33, 2)
    second = type(first)((first.blocks[0], *prefix(5).blocks), None)
    return [*request([], [3], first), *request([1], [2], second), *request([], [1], first)]


def shared_beginnings():
    """Questions that begin alike, two levels deep, after a kept state and after a cached one."""
    segments = []
    for state in (segment(11, keep=True), prefix(6)):
        first, second = segment(3, state), segment(9, state)
        deeper = segment(1, second)
        segments += [first, second, segment(4, state), segment(2, first), segment(1, first), deeper]
        segments += [segment(3, second), segment(2, deeper), segment(8, deeper)]
    return [segments[0].parent, *segments]


def distant_readouts():
    """Between two siblings with read-outs lie keys that neither sees."""
    return [segment(3), segment(100, keep=True), segment(2)]


TREES = {
    "one token": lambda: [segment(1)],
    "one, two and three tokens": lambda: request([1, 2, 3], [1, 2, 3]),
    "around a chunk": lambda: request([7, 8, 9], [7, 8, 9]),
    "around a key tile": lambda: request([31], [32]) + request([33], [1]),
    "unequal branches": lambda: request([5], [1, 35, 2, 17]),
    "trunks alone": lambda: request([4, 13], []),
    "branches of a cached prefix": lambda: request([], [2, 9], prefix(37)),
    "forked trunks": forked_trunks,
    "shared blocks": shared_blocks,
    "shared beginnings": shared_beginnings,
    "distant read-outs": distant_readouts,
}


def mixed_tree():
    return Tree([*forked_trunks(), *shared_blocks(), *request([17], [1, 9])])


def calls_on(tree, shape, dtype):
    yield call_on(tree, shape, dtype)
    if isinstance(shape, AttentionShape) and tree.readout_mask.groups:
        yield attention_call(tree, tree.readout_mask, shape, dtype)


def assert_agrees(tree, shape, dtype=F32):
    with running_metal(checked=True):
        for call in calls_on(tree, shape, dtype):
            assert relative_error(call, METAL) <= (1e-5 if dtype == F32 else TOLERANCES[dtype])


@pytest.fixture
def launches(monkeypatch):
    names = Counter()

    def counted(launch):
        return lambda name, **options: names.update([name]) or launch(name, **options)

    for module in (delta, attention, norms):
        monkeypatch.setattr(module, "launch", counted(module.launch))
    return names


@pytest.mark.parametrize("shape", [DELTA, ATTENTION], ids=["delta", "attention"])
@pytest.mark.parametrize("tree", TREES)
def test_awkward_trees(tree, shape):
    assert_agrees(Tree(TREES[tree]()), shape)


@pytest.mark.parametrize(
    ("shape", "dtype"),
    [
        (DeltaShape(2, 2, 128, 128, 4), F16),
        (DeltaShape(2, 6, 128, 128, 4), BF16),
        (DeltaShape(2, 10, 24, 40, 2), F32),
        (AttentionShape(8, 2, 256), F16),
        (AttentionShape(6, 1, 256), BF16),
        (AttentionShape(4, 2, 128), F16),
        (AttentionShape(14, 2, 64), F16),
        (AttentionShape(3, 3, 96), F32),
        (AttentionShape(19, 1, 32), F32),
        (NORM, F16),
        (NormShape(2560), BF16),
        (NormShape(900), F32),
        (NormShape(24), F32),
        (ROPE, F16),
        (RopeShape(128, 128, True), BF16),
        (RopeShape(64, 64, False), F16),
        (RopeShape(40, 10, True), F32),
    ],
    ids=str,
)
def test_shapes_and_types(shape, dtype, launches):
    assert_agrees(mixed_tree(), shape, dtype)
    assert launches


@settings(max_examples=12)
@given(st.lists(st.tuples(st.integers(1, 19), st.integers(0, 99), st.booleans()), min_size=1, max_size=7))
def test_any_tree(drawn):
    parents, segments = [None, prefix(3), prefix(2, 1)], []
    for length, parent, keep in drawn:
        segments.append(segment(length, parents[-1 - parent % len(parents)], keep=keep))
        parents.append(segments[-1])
    assert_agrees(Tree(segments), DELTA)
    assert_agrees(Tree(segments), ATTENTION)


@pytest.mark.parametrize(("shape", "dtype"), [(AttentionShape(2, 1, 128), F32), (AttentionShape(4, 2, 32), F16)])
def test_a_long_context_is_split_across_threadgroups(shape, dtype, launches):
    # The last request has fewer key tiles than there are parts.
    assert_agrees(Tree([*request([2], [1, 3], prefix(3100)), *request([3], [1])]), shape, dtype)
    assert launches == {"attention": 2, "attention_merge": 2}


@pytest.mark.parametrize("rates", [(-20, -20), (-3, 9)], ids=["no decay", "weak and total decay"])
def test_one_token_repeated(rates):
    """Identical keys are the worst case for the triangular solve. The float64 definition is the judge."""
    call = call_on(Tree(request([41], [])), DELTA, F32)
    inputs = type(call.inputs)(*(mx.repeat(x[:1], 41, axis=0) for x in call.inputs))
    inputs, weights = inputs._replace(b=inputs.b + 6), call.weights._replace(a_log=mx.array(rates, F32))
    with running_metal(checked=True):
        output, kept = METAL.gated_delta(call.tree, inputs, weights, None)
    wanted = reference.gated_delta(*(np.array(x, np.float64) for x in inputs), weights)
    for found, expected in zip((output, kept.matrices[0], kept.tails[0]), wanted, strict=True):
        np.testing.assert_allclose(found, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("size", [1e-3, 1, 1e3])
def test_fixed_point_features_cost_less_than_one_rounding_to_fp16(size):
    """At any size of input. The kept matrix is fp32, so its error is that of the features alone."""
    call = call_on(Tree(request([41], [])), DELTA, F16)
    call = call._replace(weights=call.weights._replace(conv=call.weights.conv * size))
    with running_metal(checked=True):
        found, wanted = (call.run(route)[1] for route in (METAL, OPS))
    assert mx.linalg.norm(found - wanted) < mx.linalg.norm(wanted.astype(F16) - wanted)


@pytest.mark.parametrize("channel", [5, 128 + 5, 256 + 5], ids=["q", "k", "v"])
@pytest.mark.parametrize("value", [mx.inf, -mx.inf, mx.nan])
def test_fixed_point_features_do_not_hide_an_overflow(channel, value):
    call = call_on(Tree(request([9], [])), DELTA, F16)
    call.inputs.qkv[8, channel] = value
    with running_metal(checked=True):
        assert not mx.isfinite(call.run(METAL)[0][8]).all()


def test_rotation_is_right_at_the_end_of_a_long_state():
    """The float64 definition is the judge. An fp32 angle of 65,000 is itself only good to about 0.005."""
    call = call_on(Tree([segment(8)]), RopeShape(64, 16, False), F32)
    positions = np.arange(65_000, 65_008, dtype=np.int32)
    with running_metal(checked=True):
        [found] = call._replace(positions=mx.array(positions)).run(METAL)
    x = np.array(call.heads, np.float64)
    turned = (x[..., :8] + 1j * x[..., 8:16]) * np.exp(1j * positions[:, None, None] * 1e7 ** (-np.arange(8) / 8))
    np.testing.assert_allclose(found, np.concatenate([turned.real, turned.imag, x[..., 16:64]], -1), atol=0.01)


def test_attention_holds_with_equal_keys_and_with_huge_scores():
    call = call_on(Tree(request([40], [3, 4])), ATTENTION, F32)
    with running_metal(checked=True):
        assert relative_error(call._replace(keys=mx.repeat(call.keys[:1], 47, axis=0)), METAL) < 1e-5
        assert relative_error(call._replace(queries=call.queries * 1e4), METAL) < 1e-4


def test_infinities_stay_within_their_request():
    tree = Tree(request([5], [3, 4]) + request([6], [2]))
    spoilt, clean = mx.arange(20)[:, None] < 12, slice(12, 20)
    recurrence, reading = call_on(tree, DELTA, F32), call_on(tree, ATTENTION, F32)
    inputs = type(recurrence.inputs)(*(mx.where(spoilt, mx.inf, x) for x in recurrence.inputs))
    keys, values = (mx.where(spoilt[..., None], mx.inf, x) for x in reading[2:])
    with running_metal(checked=True):
        for call, changes in ((recurrence, {"inputs": inputs}), (reading, {"keys": keys, "values": values})):
            output = call._replace(**changes).run(METAL)[0]
            assert not mx.isfinite(output[:12]).any(), "an overflow must show, so that its request is repeated"
            assert mx.array_equal(output[clean], call.run(METAL)[0][clean])


@pytest.mark.parametrize(
    "shape", [DeltaShape(1, 1, 12, 8, 4), DeltaShape(1, 1, 8, 20, 4), AttentionShape(2, 1, 48)], ids=str
)
def test_other_head_sizes_go_to_the_ops_route(shape, launches):
    assert relative_error(call_on(mixed_tree(), shape, F32), METAL) == 0
    assert not launches


def test_a_layer_is_a_few_launches_and_nothing_else():
    tree, records = Tree(request([222, 8], [24] * 5)), []
    recurrence, reading = call_on(tree, DELTA, F16), call_on(tree, ATTENTION, F16)
    mx.eval(recurrence.inputs, recurrence.weights[:4], reading[1:])

    def layers(queries):
        return [*recurrence.run(METAL), *reading._replace(queries=queries).run(METAL)]

    mx.export_function(records.append, layers, reading.queries)
    names = [record["name"] for record in records if record["type"] == "primitive"]
    assert [name for name in names if name != "Slice"] == ["CustomKernel"] * 5  # a slice of whole rows is a view


def test_tables_are_built_once_and_do_not_outlive_their_tree():
    tree = mixed_tree()
    assert delta._plan(tree, 4) is delta._plan(tree, 4)
    assert attention._plan(tree.mask, 2) is attention._plan(tree.mask, 2)
    watched = [weakref.ref(x) for x in (tree, tree.mask, tree.prefixes[0])]
    del tree
    gc.collect()
    assert [ref() for ref in watched] == [None] * 3


@pytest.mark.parametrize(
    ("shape", "old", "new"),
    [
        (DELTA, "window[t + tap]", "window[t + W - 1 - tap]"),
        (DELTA, "T(window[t])", "T(window[t - 1])"),
        (DELTA, " + dt_bias[head]", ""),
        (DELTA, "level < 3", "level < 2"),
        (DELTA, "state[d] * decay", "state[d]"),
        (DELTA, "origin != 0", "origin > 1"),
        (DELTA, "/ float(DV) + eps", "+ eps"),
        (ATTENTION, "own ? own_first[r] - key : 0", "0"),
        (ATTENTION, "output[r][d] *= rescale;", ""),
        (ATTENTION, "other < SLICES", "other < SLICES - 1"),
        (NORM, "total += partial[i]", "total = partial[i]"),
        (ROPE, "low * sine + high", "-low * sine + high"),
        (ROPE, "size_t(head_width)", "D"),
    ],
    ids=lambda value: KERNELS.get(type(value), value),
)
def test_broken_arithmetic_is_noticed(shape, old, new):
    with running_metal(checked=True, edit=(old, new)):
        assert relative_error(call_on(mixed_tree(), shape, F32), METAL) > 1e-3


@pytest.mark.skipif(mx.metal.is_available(), reason="a GPU does not report races")
@pytest.mark.parametrize(
    ("shape", "old", "new", "fault"),
    [
        (DELTA, "threadgroup_barrier(mem_flags::mem_threadgroup);", "", "unwritten element|race"),
        (ATTENTION, "threadgroup_barrier(mem_flags::mem_threadgroup);  // the previous", "//", "race"),
        (ATTENTION, "min(j * 8 + row, limit)", "(j * 8 + row)", "out of bounds"),
        (NORM, "threadgroup_barrier(mem_flags::mem_threadgroup);", "", "unwritten element|race"),
    ],
    ids=["prepare's barrier", "attention's first barrier", "attention's clamp", "the norm's barrier"],
)
def test_each_guard_is_needed(shape, old, new, fault):
    with running_metal(checked=True, edit=(old, new)), pytest.raises(MetalError, match=fault):
        call_on(mixed_tree(), shape, F32).run(METAL)
