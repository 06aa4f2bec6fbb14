"""The calls that do something only on a Mac: their order and their arguments."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import mlx.core as mx
import pytest
from mlx.utils import tree_flatten
from typer.testing import CliRunner

from kev_kernels import device
from kev_kernels.ops import OPS
from kev_mlx import gpu_memory
from kev_mlx.cli import app
from kev_mlx.engine.runner import Runner
from tests.support import golden

WORKING_SET = 10**10
REFRESH = "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS"
VARIABLES_AS_MLX_STARTS = """
import json, os, sys

def report(event, arguments):
    if event == "import" and arguments[0] == "mlx":
        print(json.dumps({name: value for name, value in os.environ.items() if name.startswith("MLX_")}), flush=True)
        os._exit(0)

sys.addaudithook(report)
import kev_mlx
kev_mlx.load("demo")
"""


@pytest.mark.parametrize("given", [{}, {REFRESH: "0"}])
def test_the_variables_are_set_before_mlx_is_imported_and_the_users_own_win(given):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("MLX_")} | given
    found = subprocess.check_output([sys.executable, "-c", VARIABLES_AS_MLX_STARTS], env=environment)
    assert json.loads(found) == {"MLX_ENABLE_TF32": "0", REFRESH: "1000"} | given


@pytest.fixture
def calls(monkeypatch):
    """MLX's memory calls and the runner's passes, in order, on a machine that says it is a Mac."""
    calls, run = [], Runner.run

    def record(name):
        return lambda *arguments: calls.append((name, *arguments, mx.get_active_memory()))

    def record_pass(runner, segments, **options):
        result = run(runner, segments, **options)
        calls.append(("pass", len(result._tree.tokens), result._tree.mask.cached_keys, options.get("depth")))
        return result

    for name in ("set_cache_limit", "clear_cache", "set_wired_limit"):
        monkeypatch.setattr(mx, name, record(name))
    monkeypatch.setattr(Runner, "run", record_pass)
    monkeypatch.setattr(gpu_memory, "working_set_bytes", lambda: WORKING_SET)
    monkeypatch.setattr("kev_mlx.engine.runner.on_gpu", lambda: True)
    return calls


def test_the_weights_are_read_then_wired_alone_and_then_the_kernels_are_built(calls):
    before = mx.get_active_memory()
    kev = golden.load(route=OPS)
    weights = sum(x.nbytes for _, x in tree_flatten(kev.engine.runner.backbone.parameters()))
    (cap, pool, in_use), (clear, _), (wire, limit, active), *passes = calls
    assert (cap, clear, wire) == ("set_cache_limit", "clear_cache", "set_wired_limit")
    assert pool == min(max(in_use, 2**26), 2**30)
    assert weights <= active <= before + 2 * weights
    assert limit == active + 2**24

    assert {name for name, *_ in passes} == {"pass"}
    rows = [count for _, count, _, _ in passes]
    assert min(rows) <= 8, "the vector kernels"
    assert {count % 64 == 0 for count in rows if count >= 128} == {True, False} and 128 in rows, "whole tiles and not"
    assert max(cached for _, _, cached, _ in passes) > 2048, "a long prefix"
    assert None in [depth for *_, depth in passes], "every layer's weights"
    assert len(kev.engine.cache) == kev.engine.stats.passes == 0


def test_closing_a_model_lowers_the_wired_limit(calls, monkeypatch):
    monkeypatch.setattr("kev_mlx.engine.runner.on_gpu", lambda: False)
    golden.load(route=OPS).close()
    loaded, closed = (limit for name, limit, *_ in calls if name == "set_wired_limit")
    assert closed < loaded


def test_the_wired_limit_never_passes_the_working_set_which_mlx_would_refuse(calls, monkeypatch):
    monkeypatch.setattr(gpu_memory, "working_set_bytes", lambda: 1000)
    gpu_memory.wire_weights()
    assert calls[-1][:2] == ("set_wired_limit", 1000)


@pytest.mark.parametrize(
    ("architecture", "darwin", "wheel", "used", "warning"),
    [
        ("applegpu_g17s", "25.2.0", 26, True, None),
        ("applegpu_g17g", "25.3.0", 14, False, "built for macOS 14"),
        ("applegpu_g17g", "25.1.0", 26, False, "need macOS 26.2"),
        ("applegpu_g16s", "24.5.0", 15, False, None),
        ("applegpu_g17p", "25.3.0", 26, False, None),
        ("applegpu_g17p", "25.3.0", 15, False, None),
    ],
)
def test_doctor_says_when_an_m5s_accelerators_are_idle(architecture, darwin, wheel, used, warning, monkeypatch):
    package = SimpleNamespace(read_text=lambda name: f"Tag: py3-none-macosx_{wheel}_0_arm64")
    monkeypatch.setenv("KEV_MLX_ROUTE", "ops")
    monkeypatch.setattr(mx, "device_info", lambda: {"device_name": "Apple", "architecture": architecture})
    monkeypatch.setattr("platform.release", lambda: darwin)
    monkeypatch.setattr("platform.mac_ver", lambda: ("16.0", (), ""))  # macOS 26, to a Python built for an earlier one
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: [package])
    assert device.has_neural_accelerators.__wrapped__() == used
    report = CliRunner().invoke(app, ["doctor"], catch_exceptions=False).stdout
    assert warning in report if warning else "accelerators" not in report
