"""The released checkpoints, by short name."""

from dataclasses import dataclass
from pathlib import Path

from kev_convert.geometry import Architecture, Geometry, LayerType
from kev_kernels.shapes import DeltaShape

DEMO = "demo"
DEMO_FOLDER = Path(__file__).parents[1] / "demo"
NOT_KEV = "The demo model is not Kev: it is a toy for trying the interface, and its answers should not be relied on."


@dataclass(frozen=True)
class Release:
    repo: str
    revision: str | None
    base: str
    geometry: Geometry


def _hybrid(layers: int, hidden: int, mlp: int, query_heads: int, kv_heads: int, value_heads: int) -> Geometry:
    period: tuple[LayerType, ...] = ("linear_attention", "linear_attention", "linear_attention", "full_attention")
    delta = DeltaShape(key_heads=16, value_heads=value_heads, key_dim=128, value_dim=128, conv_width=4)
    types = period * (layers // 4)
    return Geometry("qwen3_5", types, 248_320, hidden, mlp, query_heads, kv_heads, 256, 64, 1e7, 1e-6, delta)


def _dense(architecture: Architecture, layers: int, hidden: int, mlp: int, query_heads: int, kv_heads: int) -> Geometry:
    size = 128 if architecture == "qwen3" else hidden // query_heads
    period: tuple[LayerType, ...] = ("full_attention",)
    return Geometry(architecture, period * layers, 151_936, hidden, mlp, query_heads, kv_heads, size, size, 1e6, 1e-6)


RELEASES = {
    "0.8b": Release(
        "jaredpalmer/kev-0.8b",
        "9a45d25eb2ab761841196625383fa1dff0e56c1e",
        "Qwen/Qwen3.5-0.8B-Base",
        _hybrid(24, 1024, 3584, 8, 2, 16),
    ),
    "4b": Release(
        "jaredpalmer/kev-4b",
        "139fdd94f1b6a6ad80cc15e08fcb99cac885a101",
        "Qwen/Qwen3.5-4B-Base",
        _hybrid(32, 2560, 9216, 16, 4, 32),
    ),
    "9b": Release(
        "jaredpalmer/kev-9b",
        "b5d8c18e44c60888d138b65cb6507ff0a5a448a0",
        "Qwen/Qwen3.5-9B-Base",
        _hybrid(32, 4096, 12288, 16, 4, 32),
    ),
    "27b": Release(
        "jaredpalmer/kev-27b",
        "28be62e9c5ae0471bda2b7c636a55224b4f4b887",
        "Qwen/Qwen3.8-27B",
        _hybrid(64, 5120, 17408, 24, 4, 48),
    ),
    "0.6b": Release(
        "jaredpalmer/kev-0.6b",
        "dece6dba8d43f0f7ded45e9f5b9df12474d90843",
        "Qwen/Qwen3-0.6B-Base",
        _dense("qwen3", 28, 1024, 3072, 16, 8),
    ),
    "4b-qwen3": Release("jaredpalmer/kev-4b", "qwen3", "Qwen/Qwen3-4B-Base", _dense("qwen3", 36, 2560, 9728, 32, 8)),
    "8b": Release("jaredpalmer/kev-8b", None, "Qwen/Qwen3-8B-Base", _dense("qwen3", 36, 4096, 12288, 32, 8)),
    "0.5b": Release("jaredpalmer/kev-0.5b", None, "Qwen/Qwen2.5-0.5B", _dense("qwen2", 24, 896, 4864, 14, 2)),
}


def release_name(model: str) -> str | None:
    """The short name of the release that "4b", "Kev-4B" or "jaredpalmer/kev-4b[@revision]" names."""
    name, _, revision = model.lower().partition("@")
    name = name.removeprefix("jaredpalmer/").removeprefix("kev-")
    if name not in RELEASES:
        return None
    return "4b-qwen3" if (name, revision) == ("4b", "qwen3") else name
