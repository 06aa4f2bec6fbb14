import io
import re
import shutil

import mlx.core as mx
import pytest

from kev_bench.counts import count
from kev_bench.graphs import VIEWS, Graph, Launch, cost, opaque, placeholder
from kev_convert import RELEASES

ROWS, WIDTH = 10, 8
ELEMENTS = ROWS * WIDTH


def rows(dtype=mx.float32):
    return placeholder((ROWS, WIDTH), dtype)


def test_views_are_free_and_a_concatenation_is_a_launch_for_each_input():
    assert cost([mx.concatenate([rows(), rows().T.T, rows()[:5]])]) == (
        {"Concatenate": 3},
        {"Concatenate": 8 * 200},
    )


def test_a_matmul_moves_no_bytes_and_a_broadcast_operand_is_read_once():
    result = rows() @ placeholder((WIDTH, WIDTH), mx.float32) * placeholder((WIDTH,), mx.float32)
    assert cost([result]) == ({"Matmul": 1, "Multiply": 1}, {"Multiply": 4 * (2 * ELEMENTS + WIDTH)})


def test_an_operation_that_is_written_twice_is_launched_twice():
    x = rows()
    assert cost([mx.exp(x), mx.exp(x)])[0] == {"Exp": 2}


def add_and_norm(residual, update):
    residual = residual + update
    [normed] = opaque([residual], [residual], [Launch("rms_norm", 2 * residual.nbytes)])
    return [residual, normed.astype(update.dtype)]


def test_a_compiled_function_is_as_many_launches_as_fusion_leaves():
    launches = Graph(add_and_norm, [rows(), rows(mx.float16)]).fused_launches()
    assert sorted(launch.moved_bytes / ELEMENTS for launch in launches) == [6, 8, 10]


def long_chain(x, y):
    for _ in range(12):
        x = mx.sin(mx.exp(x))
    return [x + y]


@pytest.mark.skipif(not (mx.metal.is_available() or shutil.which("g++")), reason="MLX fuses nothing without a compiler")
@pytest.mark.parametrize(
    "function",
    [
        long_chain,
        lambda x, y: [(x * mx.sigmoid(y.astype(mx.float32))).astype(y.dtype)],
        lambda x, y: [(z := mx.exp(x + y)) / z.sum(-1, keepdims=True) * 2],
        lambda x, y: [z := x + y, mx.exp(z) + 1],
    ],
)
def test_fusion_is_counted_as_mlx_does_it(function):
    inputs, drawing = [mx.ones((ROWS, WIDTH)), mx.ones((ROWS, WIDTH), mx.float16)], io.StringIO()
    mx.eval(inputs)
    mx.enable_compile()
    mx.export_to_dot(drawing, *mx.compile(function)(*inputs))
    kinds = dict(re.findall(r'(\d+) \[label ="(\w+)', drawing.getvalue())).values()
    assert len(Graph(function, inputs).fused_launches()) == sum(kind not in VIEWS for kind in kinds)


def test_counts_at_the_real_dimensions():
    counts = count(RELEASES["0.8b"].geometry, ["standard", "uneven"])
    ours, on_ops, theirs = counts["standard"].values()
    assert (ours.passes, ours.rows, ours.padded_rows, ours.matmuls) == (1, 352, 2, 186)  # whole tiles of rows
    assert (theirs.passes, theirs.rows, theirs.matmuls) == (2, 350, 2 * 186 - 5)  # the state's last layer stops early
    assert 186 < ours.launches_before_answer <= ours.launches < min(on_ops.launches, theirs.launches / 2)
    assert ours.launches_before_answer <= 400 and ours.moved_bytes <= 1036e6
    assert 1500 < theirs.launches == theirs.launches_before_answer < 1800

    matrices, keys_and_values = 18 * 16 * 128 * 128 * 4, 6 * 2 * 2 * 256 * 230 * 2
    copied = sum(theirs.moved_bytes_by_kind[kind] for kind in ("Concatenate", "SliceUpdate"))
    assert copied > 5 * (matrices + keys_and_values) and ours.moved_bytes < theirs.moved_bytes

    ours, on_ops, theirs = counts["uneven"].values()
    assert ours.padded_rows == 2 < theirs.padded_rows == theirs.rows - 350
    assert on_ops.launches <= 1500
