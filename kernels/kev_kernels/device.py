"""The device that MLX runs on. MLX is imported on first use, so this module is quick to import."""

import platform
import re
from functools import cache

# How the CPU allocator, the Metal allocator and a failed Metal command buffer word it.
OUT_OF_MEMORY = ("malloc]", "Insufficient Memory", "OutOfMemory")
DARWIN_OF_MACOS_26_2 = (25, 2)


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
    return _has_matrix_units() and not why_accelerators_idle()


def why_accelerators_idle() -> str | None:
    """On a chip that has matrix units, what keeps MLX from using them. MLX itself says nothing."""
    from importlib.metadata import distributions

    if not _has_matrix_units():
        return None
    # Not `platform.mac_ver`: macOS 26 tells a Python that was built for an earlier one that it is 16.0.
    if tuple(map(int, platform.release().split("."))) < DARWIN_OF_MACOS_26_2:
        return "they need macOS 26.2 or later"
    for package in distributions(name="mlx-metal"):
        if (built_for := re.search(r"macosx_(\d+)", package.read_text("WHEEL") or "")) and int(built_for[1]) < 26:
            return f"this MLX was built for macOS {built_for[1]}. Reinstall the mlx-metal package"
    return None


def _has_matrix_units() -> bool:
    """MLX's rule, from the GPU's name: generation 17 (an M5 is applegpu_g17g), or 18 for a phone's chip ("p")."""
    import mlx.core as mx

    found = re.fullmatch(r"applegpu_g(\d+)(\w)", str(mx.device_info().get("architecture")))
    return found is not None and int(found[1]) >= (18 if found[2] == "p" else 17)
