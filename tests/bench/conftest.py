from dataclasses import replace

import mlx.core as mx
import pytest

from kev_bench.contenders import KevMlx
from kev_bench.model import BenchModel
from kev_bench.scaling import SMALL
from kev_convert import RELEASES


@pytest.fixture(autouse=True)
def no_cpp_builds():
    """On a CPU, each of mlx-lm's compiled functions would cost seconds to build."""
    mx.disable_compile()
    yield
    mx.enable_compile()


@pytest.fixture(autouse=True)
def no_settling(monkeypatch):
    monkeypatch.setattr("kev_bench.measure.SETTLING_SECONDS", 0)


@pytest.fixture(scope="session")
def model():
    return BenchModel.random(SMALL, "float32")


@pytest.fixture(scope="session")
def ours(model):
    return KevMlx(model)


@pytest.fixture
def tiny_releases(monkeypatch):
    """0.8b and 0.6b keep their depth and layout, at a tiny width."""
    hybrid = replace(SMALL, layer_types=RELEASES["0.8b"].geometry.layer_types)
    dense = replace(SMALL, architecture="qwen3", layer_types=("full_attention",) * 28, rotary_dim=64, delta=None)
    for size, geometry in (("0.8b", hybrid), ("0.6b", dense)):
        monkeypatch.setitem(RELEASES, size, replace(RELEASES[size], geometry=geometry))
