"""Whether MLX can run on this machine at all."""

import platform
import subprocess

from kev_mlx.errors import KevError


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
