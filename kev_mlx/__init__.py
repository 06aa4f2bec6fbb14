"""Kev decision models on MLX.

import kev_mlx
kev = kev_mlx.load("4b")
kev.decide("I was charged twice.", {"billing": {"type": "noul", "instructions": "Is this about billing?"}})
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from kev_mlx.errors import KevError, RequestError
from kev_mlx.machine import prepare_for_mlx, require_mlx

if TYPE_CHECKING:
    from kev_mlx.kev import Kev
    from kev_mlx.loading import load

__all__ = ["Kev", "KevError", "RequestError", "load"]

prepare_for_mlx()


def __getattr__(name: str) -> Any:
    """Import MLX on first use, so that the command line starts quickly."""
    modules = {"Kev": "kev_mlx.kev", "load": "kev_mlx.loading"}
    if name not in modules:
        raise AttributeError(f"module 'kev_mlx' has no attribute {name!r}")
    require_mlx()
    return getattr(import_module(modules[name]), name)
