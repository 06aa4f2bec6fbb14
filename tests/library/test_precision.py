import mlx.core as mx
import numpy as np
import pytest
from mlx.utils import tree_flatten, tree_map

from kev_kernels.ops import OPS
from kev_mlx.engine import on_mlx_thread
from kev_mlx.errors import ModelError
from kev_mlx.models import DiskEmbedding
from kev_mlx.models.linear import Linear, QuantizedLinear
from tests.support import golden

TICKET = golden.cases("qwen35-lora")["mixed-three-types"]["request"]
TRIGGER = "9"


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("bits", [None, 8])
def test_every_matmul_has_16_bit_operands_and_all_else_is_fp32(name, dtype, bits, monkeypatch):
    kev, operands = golden.load(name, dtype=dtype, bits=bits, route=OPS), set()
    for kind in (Linear, QuantizedLinear):

        def spy(layer, x, call=kind.__call__):
            operands.update(array.dtype for array in (x, *layer.parameters().values()))
            return call(layer, x)

        monkeypatch.setattr(kind, "__call__", spy)
    for _ in range(2):  # new, then cached
        kev.decide("7" * 40, TICKET["questions"])
    assert operands - {mx.uint32} == {getattr(mx, dtype)}
    others = [array for key, array in tree_flatten(kev.engine.runner.backbone.parameters()) if "proj" not in key]
    states = [point.node.recurrent.matrices for point in kev.engine.cache.points() if point.node.recurrent]
    assert {array.dtype for array in others + states} == {mx.float32}


@pytest.mark.parametrize("name", golden.CHECKPOINTS)
@pytest.mark.parametrize(("dtype", "bits", "tolerance"), [("float32", None, 1e-4), ("float16", 8, 0.01)])
def test_the_lines_that_only_a_gpu_runs_give_the_same_answers(name, dtype, bits, tolerance, monkeypatch):
    """The warm-up, compiled chains and MLX's own 16-bit and quantized matmuls, forced on whatever this device is."""
    requests = [TICKET | {"state": "7" * 40}, TICKET, TICKET | {"state": "7" * 45}]
    plain = golden.load(name, dtype=dtype, bits=bits)
    expected = [golden.probabilities(plain, request)[0] for request in requests]
    for module in ("kev_kernels.ops.elementwise", "kev_mlx.models.linear", "kev_mlx.engine.runner"):
        monkeypatch.setattr(f"{module}.on_gpu", lambda: True)
    forced = golden.load(name, dtype=dtype, bits=bits, route=OPS)
    found = [golden.probabilities(forced, request)[0] for request in requests]
    np.testing.assert_allclose(found, expected, atol=tolerance)


def overflowing(name, dtype, **settings):
    """A model whose first MLP passes fp16's limit on one token, and on no other."""
    kev = golden.load(name, dtype=dtype, **settings)
    backbone, [token] = kev.engine.runner.backbone, kev.encoder.tokenize(TRIGGER)
    table = np.array(backbone.embed_tokens.table, np.float32)
    table[token] = 0
    table[token, 0] = 1000
    backbone.embed_tokens = DiskEmbedding(table)

    def scale():
        layer = backbone.layers[0]
        layer.update(tree_map(mx.array, layer.parameters()))  # other loaded models share the arrays
        layer.post_attention_layernorm.weight[0] = 1
        for projection in (layer.mlp.gate_proj, layer.mlp.up_proj):
            projection.weight[0] = 0
            projection.weight[0, 0] = 36
        layer.mlp.down_proj.weight[:, 0] = 2**-14
        mx.eval(layer.parameters())

    on_mlx_thread(scale)
    return kev


@pytest.mark.parametrize("name", ["qwen35-lora", "qwen3-lora"])
@pytest.mark.parametrize("pass_tokens", [64, 1024])
def test_overflow_is_repeated_in_fp32_and_spoils_nothing(name, pass_tokens):
    """With small passes the overflow is in the first chunk, which has no read-out to show it."""
    kev, exact = overflowing(name, "float16", pass_tokens=pass_tokens), overflowing(name, "float16", cache_mb=0)
    exact.engine.runner.dtype = mx.float32
    bad, good = TICKET | {"state": "1" + TRIGGER + "7" * 150}, TICKET | {"state": "7" * 50}
    expected = golden.probabilities(exact, good, bad)

    golden.probabilities(kev, TICKET)
    assert kev.engine.stats.overflow_retries == 0
    found = golden.probabilities(kev, good, bad)
    assert kev.engine.stats.overflow_retries == 1
    np.testing.assert_allclose(found[1], expected[1], atol=1e-4)
    np.testing.assert_allclose(found[0], expected[0], atol=0.01)
    np.testing.assert_allclose(golden.probabilities(kev, good, bad), expected, atol=0.01)  # from the cache, in fp16


def test_weights_that_overflow_even_fp32_give_an_error_and_no_answer():
    kev = golden.load()
    embedding = kev.engine.runner.backbone.embed_tokens
    embedding.table = np.full(embedding.table.shape, np.inf)
    with pytest.raises(ModelError, match="overflowed even in float32"):
        kev.decide("7" * 50, TICKET["questions"])
    assert len(kev.engine.cache) == 0
