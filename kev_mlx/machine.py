"""Whether MLX can run on this machine, and what must be set before it starts."""

import os
import platform
import subprocess
import sys
from importlib import import_module

from kev_mlx.errors import KevError

MLX_VARIABLES = {
    "MLX_ENABLE_TF32": "0",  # or an M5 rounds fp32 matmuls to TF32
    # macOS takes wired memory back from a GPU that has idled for about two seconds, unless MLX keeps asking for it.
    "MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS": "1000",
}


def prepare_for_mlx() -> None:
    """Call this before MLX is first used. A variable that the user has set is left alone."""
    for name, value in MLX_VARIABLES.items():
        os.environ.setdefault(name, value)
    if sys.platform == "linux":  # puts OpenBLAS ahead of the BLAS in MLX's wheel, which is tens of times slower
        import_module("scipy_openblas32")


def require_mlx() -> None:
    system = platform.system()
    if system not in ("Darwin", "Linux"):
        raise KevError(f"kev-mlx does not run on {system}. Use a Mac with Apple Silicon, or Linux (WSL will do).")
    if system == "Linux" or platform.machine() == "arm64":
        return
    translated = subprocess.run(["/usr/sbin/sysctl", "-in", "sysctl.proc_translated"], capture_output=True, text=True)
    if translated.stdout.strip() == "1":
        raise KevError(
            "This Python is an Intel build running under Rosetta, and MLX needs a native one. Reinstall with an arm64 "
            "Python, for example: uv sync --python cpython-3.13-macos-aarch64-none"
        )
    raise KevError("This is an Intel Mac, and MLX needs Apple Silicon. Run kev-mlx on an M-series Mac or on Linux.")
