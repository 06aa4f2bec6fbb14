"""The device that MLX runs on. MLX is imported on first use, so this module is quick to import."""

import platform
import re
from functools import cache

# How the CPU allocator, the Metal allocator and a failed Metal command buffer word it.
OUT_OF_MEMORY = ("malloc]", "Insufficient Memory", "OutOfMemory")
M5 = 17  # its GPU's generation


def on_gpu() -> bool:
    import mlx.core as mx

    return mx.default_device().type == mx.gpu


def working_set_bytes() -> int | None:
    """How much memory Metal recommends that a process give the GPU. None on any other device."""
    import mlx.core as mx

    size = mx.device_info().get("max_recommended_working_set_size")
    return int(size) if size else None


@cache
def has_neural_accelerators() -> bool:
    """Whether MLX uses the matrix units of an M5 or later."""
    return _chip_generation() >= M5 and not why_accelerators_idle()


def why_accelerators_idle() -> str | None:
    """On a chip that has matrix units, what keeps MLX from using them. MLX itself says nothing."""
    from importlib.metadata import distributions

    if _chip_generation() < M5:
        return None
    if tuple(map(int, platform.mac_ver()[0].split("."))) < (26, 2):
        return "they need macOS 26.2 or later"
    for package in distributions(name="mlx-metal"):
        if (built_for := re.search(r"macosx_(\d+)", package.read_text("WHEEL") or "")) and int(built_for[1]) < 26:
            return f"this MLX was built for macOS {built_for[1]}. Reinstall the mlx-metal package"
    return None


def _chip_generation() -> int:
    """The number in Metal's name for the GPU's architecture, such as applegpu_g17s. 0 for any other device."""
    import mlx.core as mx

    found = re.fullmatch(r"applegpu_g(\d+)\w", str(mx.device_info().get("architecture")))
    return int(found[1]) if found else 0
