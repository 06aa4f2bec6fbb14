"""Kev decision models on MLX.

import kev_mlx
kev = kev_mlx.load("4b")
kev.decide("I was charged twice.", {"billing": {"type": "noul", "instructions": "Is this about billing?"}})
"""

import os
import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from kev_mlx.errors import KevError, RequestError

if TYPE_CHECKING:
    from kev_mlx.kev import Kev
    from kev_mlx.loading import load

__all__ = ["Kev", "KevError", "RequestError", "load"]

# Both must come before MLX's first use. An M5 would otherwise round fp32 matmuls to TF32, and on Linux this
# import puts OpenBLAS ahead of the reference BLAS in MLX's wheel, which is tens of times slower.
os.environ.setdefault("MLX_ENABLE_TF32", "0")
if sys.platform == "linux":
    import_module("scipy_openblas32")


def __getattr__(name: str) -> Any:
    """Import MLX on first use, so that the command line starts quickly."""
    modules = {"Kev": "kev_mlx.kev", "load": "kev_mlx.loading"}
    if name not in modules:
        raise AttributeError(f"module 'kev_mlx' has no attribute {name!r}")
    import_module("kev_mlx.machine").require_mlx()
    return getattr(import_module(modules[name]), name)
