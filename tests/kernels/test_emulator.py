"""The emulator itself: right on kernels that are known to work on Macs, and loud about planted faults."""

import re
from pathlib import Path
from unittest.mock import patch

import mlx.core as mx
import numpy as np
import pytest

import kev_kernels.metal
from tests.support import emulator
from tests.support.emulator import MetalError, emulated
from tests.support.emulator.dispatch import exported

MLX_KERNELS = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
HEADS = {"Dk": 128, "Dv": 128, "Hk": 1, "Hv": 2}


@pytest.fixture(scope="module")
def recurrence():
    """mlx-lm's module, the arguments of a 19-token recurrence, and MLX's own result."""
    from mlx_lm.models import gated_delta

    normal = np.random.default_rng(0).standard_normal
    q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in normal((2, 1, 19, 1, 128)))
    decay, beta = 1 / (1 + np.exp(-normal((2, 1, 19, 2)) - 1))
    arrays = [mx.array(x, mx.float32) for x in (q, k, normal((1, 19, 2, 128)), decay, beta, normal((1, 2, 128, 128)))]
    return gated_delta, arrays, mx.fast.gated_delta_update(*arrays)


def assert_close(found, wanted):
    for ours, theirs in zip(found, wanted, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("packed", [False, True])
def test_mlx_lms_kernels(recurrence, packed, monkeypatch):
    module, arrays, wanted = recurrence
    with emulated(checked=True):
        with patch.object(mx.metal, "is_available", lambda: True):
            monkeypatch.setattr(module, "_gated_delta_kernel", module._make_gated_delta_kernel())
            monkeypatch.setattr(module, "_gated_delta_kernel_packed", module._make_gated_delta_packed_kernel())
        assert_close(module._gated_delta_kernel_impl(*arrays, allow_packed=packed), wanted)


def test_mlxs_chunked_kernel_pins_the_matrix_layout(recurrence):
    """It places elements by lane, so it is right only if the emulator's matrices are laid out as Apple's are."""
    _, arrays, wanted = recurrence
    text = (MLX_KERNELS / "gated_delta_update.h").read_text("utf-8")
    macros = text[text.index("#define AT") : text.index("template <")]
    body = re.search(r"gated_delta_fused_chunk\(.*?\) \{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE)[1]
    # What it uses beyond our kernels. It moves its state transposed, and only so.
    header = """
        #define MLX_MTL_PRAGMA_UNROLL
        #define simdgroup_load(M, FROM, STRIDE, ...) FOR_PAIR AT(M, e) = (FROM)[(fn + e) * STRIDE + fm]
        #define simdgroup_store(M, TO, STRIDE, ...) FOR_PAIR (TO)[(fn + e) * STRIDE + fm] = AT(M, e)
        #define FOR_PAIR for (int e = 0; e < 2; ++e)
    """
    # The lint's dialect cannot assign a structure that a function returns.
    body, macros = (
        re.sub(r"= make_filled_simdgroup_matrix<float, 8>\(0.f\)", "= zero_tile", part) for part in (body, macros)
    )
    names = ["q", "k", "v", "g", "beta", "state_in", "T"]
    with emulated(checked=True):
        source = "simdgroup_float8x8 zero_tile; zero_tile.elements = 0.0f;\n" + body
        found = mx.fast.metal_kernel("chunked", names, ["y", "state_out"], source, header + macros)(
            inputs=[*arrays, 19],
            template=[("InT", mx.float32), *HEADS.items(), ("C", 8)],
            grid=(32, 16, 2),
            threadgroup=(32, 4, 1),
            output_shapes=[x.shape for x in wanted],
            output_dtypes=[mx.float32] * 2,
        )
    assert_close(found, wanted)


def run(source, header="", *, threads=64, inputs=("x", "small")):
    """Two threadgroups. `i` is a thread's place in the grid and `t` its place in its threadgroup."""
    prologue = "const uint i = thread_position_in_grid.x, t = thread_index_in_threadgroup;\n"
    with emulated(checked=True):
        (out,) = mx.fast.metal_kernel("planted", list(inputs), ["out"], prologue + source, header)(
            inputs=[mx.arange(3.0 if name == "small" else 128.0) for name in inputs],
            grid=(2 * threads, 1, 1),
            threadgroup=(threads, 1, 1),
            output_shapes=[(2 * threads,)],
            output_dtypes=[mx.float32],
        )
    return out


def reversal(barrier):
    return f"threadgroup float s[64]; s[t] = x[i];\n{barrier};\nout[i] = s[63 - t];"


BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup)"


def test_a_sound_kernel_passes():
    assert run(reversal(BARRIER)).tolist() == [*range(63, -1, -1), *range(127, 63, -1)]


def test_an_uninitialised_local_gives_a_wrong_result():
    assert mx.isnan(run("float total; out[i] = total + x[i];")).all()


RUN_TIME_FAULTS = {
    "barrier for no memory": (reversal("threadgroup_barrier(mem_flags::mem_none)"), "race"),
    "barrier for device memory": (reversal("threadgroup_barrier(mem_flags::mem_device)"), "race"),
    "barrier for one SIMD-group": (reversal("simdgroup_barrier(mem_flags::mem_threadgroup)"), "unwritten element"),
    "divergent barrier": (f"if (t < 32) {BARRIER};\nout[i] = 0;", "divergence"),
    "divergent collective": ("out[i] = t % 2 ? simd_sum(x[i]) : 0.0f;", "divergence"),
    "write after reads": (
        f"threadgroup float s[1]; if (!t) s[0] = 1; {BARRIER}; out[i] = s[0] + simd_sum(1.0f);\nif (t == 63) s[0] = 2;",
        "written after another thread's read",
    ),
    "two threadgroups, one cell": ("out[t] = x[i];", "race"),
    "read past an input": ("out[i] = x[i + 1];", "out of bounds: byte 512 of x"),
    "write before an output": ("out[int(i) - 1] = 0;", "out of bounds: byte -4 of out"),
    "past a private array": ("float p[2] = {0, 1}; out[i] = p[t % 3];", "out of bounds"),
    "past threadgroup memory": ("threadgroup float s[64]; (s + 1)[t] = 0; out[i] = 0;", "out of bounds"),
    "unwritten output": ("if (i) out[i] = 0;", "1 unwritten elements in out"),
    "misaligned vector": ("float2 v = *(const device float2*)(x + 1); out[i] = v.x;", "misaligned"),
    "int overflow": ("out[i] = float(int(i) * 1000000000);", "integer overflow"),
    "33 KB": ("threadgroup float s[33 * 256]; s[t] = 0; out[i] = s[t];", "32 KB"),
}


@pytest.mark.parametrize("name", RUN_TIME_FAULTS)
def test_planted_run_time_faults(name):
    source, fault = RUN_TIME_FAULTS[name]
    with pytest.raises(MetalError, match=fault):
        run(source)


REJECTED = {
    "double wide = 0;": "does not compile",
    "bfloat narrow = x[i];": "no viable conversion",
    "max(int(i), t);": "ambiguous",
    "int kernel = 0;": "does not compile",
    "x[i] = 0;": "read-only",
    "expf(x[i]);": "undeclared",
    "std::size_t n;": "undeclared",
    "const device float* p = small;": "changes address space|cannot initialize",
    "threadgroup float* p = (threadgroup float*)out;": "address space",
    "static int calls = 0;": "static local",
    "float varying[t + 1];": "not a constant expression",
    "float v = 0; float* p = &v;": "needs an address space",
    "long long n;": "long long",
    "goto end; end:": "goto",
    "auto twice = [](float v) { return 2 * v; };": "lambdas",
}


@pytest.mark.parametrize("source", REJECTED)
def test_what_metal_rejects_is_rejected(source):
    with pytest.raises(MetalError, match=REJECTED[source]):
        run(source + " out[i] = 0;")


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"header": "int counter = 0;\n"}, "program scope"),
        ({"header": "int down(int n) {\n  return n ? down(n - 1) : 0;\n}\n"}, "recursion"),
        ({"inputs": [f"x{index}" for index in range(31)]}, "31 buffers"),
        ({"threads": 512}, "more threads"),
    ],
)
def test_limits(options, fault):
    with pytest.raises(MetalError, match=fault):
        run("out[i] = 0;", **options)


@pytest.mark.parametrize(("ci", "outcome"), [("true", pytest.fail.Exception), ("", pytest.skip.Exception)])
def test_a_missing_compiler_fails_in_ci_and_skips_elsewhere(ci, outcome, monkeypatch):
    with emulated():
        monkeypatch.setenv("CI", ci)
        monkeypatch.setattr(emulator, "CLANG", None)
        with pytest.raises(outcome, match="clang"), emulated():
            pass


def test_the_export_record_holds_what_the_emulator_reads():
    """Its layout is not a documented interface of MLX."""
    kernel = mx.fast.metal_kernel("pinned", ["big", "small", "scalar"], ["out"], "out[0] = 1;")
    options = {"grid": (7, 5, 3), "threadgroup": (4, 2, 1), "output_shapes": [(1,)], "output_dtypes": [mx.float16]}
    source, grid, size = exported(kernel, [mx.zeros(8), mx.zeros(7), mx.array(1)], **options)
    assert (grid, size) == ([7, 5, 3], [4, 2, 1])
    for part in ("const device float* big", "const constant float* small", "int32_t& scalar", "out[0] = 1;"):
        assert part in source


def test_the_emulator_offers_only_what_mlxs_own_kernels_call():
    shim = Path(emulator.__file__).with_name("metal.h").read_text("utf-8")
    offered = set(re.findall(r"^inline \w+ (\w+)\(", shim, re.MULTILINE))
    theirs = "".join(path.read_text("utf-8") for path in MLX_KERNELS.rglob("*.h"))
    assert len(offered) > 10
    assert {name for name in offered if not re.search(rf"\b{name}\(", theirs)} == set()


def test_our_names_are_free_in_the_prelude_that_mlx_puts_before_them():
    common = Path(kev_kernels.metal.__file__).with_name("common.metal").read_text("utf-8")
    ours = set(re.findall(r"^(?:#define|METAL_FUNC \w+|static constant constexpr int) (\w+)", common, re.MULTILINE))
    headers = ["utils.h", *re.findall(r'kernels/(\w+\.h)"', (MLX_KERNELS / "utils.h").read_text("utf-8"))]
    prelude = "".join((MLX_KERNELS / name).read_text("utf-8") for name in headers)
    assert {"UNROLL", "CHUNK", "tile_row"} <= ours
    assert not ours & set(re.findall(r"\w+", prelude))
