"""The CPU route against the definition and against the ops route, on one thread and on several."""

import threading

import mlx.core as mx
import mlx.nn as nn
import numpy as np
import pytest
from hypothesis import given
from threadpoolctl import threadpool_info, threadpool_limits

from kev_kernels import samples
from kev_kernels.cpu import CPU, threads
from kev_kernels.ops import OPS
from kev_kernels.route import Rope
from kev_kernels.shapes import AttentionShape, DeltaShape
from kev_kernels.tree import Tree
from tests.kernels.test_ops import SHAPES, check_delta, grow

DTYPES = [mx.float32, mx.float16, mx.bfloat16]


@pytest.fixture(autouse=True, scope="module", params=[1, 3])
def thread_count(request):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "THREADS", request.param)
        yield request.param


def normal(*shape, dtype=mx.float32):
    return mx.array(np.random.default_rng(shape).standard_normal(shape, np.float32)).astype(dtype)


def assert_same(found, expected):
    assert (found.shape, found.dtype) == (expected.shape, expected.dtype)
    tolerance = samples.TOLERANCES[found.dtype] * mx.abs(expected).max().item()
    np.testing.assert_allclose(found.astype(mx.float32), expected.astype(mx.float32), atol=tolerance)


@given(SHAPES)
def test_gated_delta_follows_any_tree(shape):
    check_delta(shape, route=CPU)


def test_gated_delta_is_stable_on_one_token_repeated():
    check_delta([(97, 0, True), (33, 3, False)], repeated=True, route=CPU)


@pytest.mark.parametrize("readouts_only", [False, True])
@given(shape=SHAPES)
def test_attention_follows_any_tree(shape, readouts_only):
    tree = grow(shape, [samples.prefix(7), samples.prefix(7, 4)])
    mask = tree.readout_mask if readouts_only else tree.mask
    assert samples.relative_error(samples.attention_call(tree, mask, AttentionShape(6, 2, 16), mx.float32), CPU) < 1e-5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [DeltaShape(4, 8, 128, 128, 4), AttentionShape(8, 2, 256)], ids=str)
def test_the_mixers_at_real_widths(shape, dtype):
    tree = Tree([*samples.request([130, 8], [24, 40], samples.prefix(100, 9)), *samples.request([25], [1, 25])])
    assert samples.relative_error(samples.call_on(tree, shape, dtype), CPU) < samples.TOLERANCES[dtype]


@pytest.mark.parametrize("dtype", DTYPES)
def test_row_operations_agree_with_the_ops_route(dtype):
    x, weight, positions = normal(301, 4, 256, dtype=dtype), normal(256), mx.arange(301) * 3 % 200
    gate = 40 * x[::-1]  # far enough from zero for an exponential to overflow
    calls = [
        lambda route: route.add_norm(normal(1204, 256), x.flatten(0, 1), weight, 1e-6),
        lambda route: [route.norm_rope(x, weight[:128], positions, Rope(128, 32, 1e7, 1e-6))],
        lambda route: [route.norm_rope(x, None, positions, Rope(256, 256, 1e6, 1e-6))],
        lambda route: [route.silu_gated(x, gate), route.sigmoid_gated(x, gate)],
    ]
    for call in calls:
        for found, expected in zip(call(CPU), call(OPS), strict=True):
            assert_same(found, expected)


@pytest.mark.parametrize("rows", [1, 70])
@pytest.mark.parametrize("bias", [False, True])
def test_a_projection_is_the_layers_own(rows, bias):
    layers, x = [nn.Linear(512, 1001, bias), nn.Linear(512, 3)], normal(rows, 512)
    layers.append(nn.QuantizedLinear(512, 8, bias))
    for found, layer in zip(CPU.project(x, *layers), layers, strict=True):
        assert_same(found, layer(x))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: CPU.project(x, nn.Linear(8, 8))[0],
        lambda x: CPU.silu_gated(2 * x, x.astype(mx.float16)),
        lambda x: x + CPU.add_norm(normal(3, 8), normal(3, 8), x[0], 1e-6)[1],
    ],
    ids=["of an input", "of an earlier result", "of a weight"],
)
def test_a_gradient_is_an_error_and_not_zeros(operation):
    with pytest.raises(ValueError, match="inside a graph transformation"):
        mx.grad(lambda x: operation(x).sum())(normal(3, 8))


def test_an_error_on_any_thread_reaches_the_caller_and_the_blas_is_left_as_it_was(thread_count):
    together, caller = threading.Barrier(thread_count, timeout=60), threading.current_thread()

    def work(_):
        together.wait()
        if thread_count == 1 or threading.current_thread() is not caller:
            raise MemoryError

    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        with pytest.raises(MemoryError):
            threads.in_parallel(work, range(thread_count))
        assert threadpool_info() == before
