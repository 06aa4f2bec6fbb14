"""Kev decision models on MLX.

import kev_mlx
kev = kev_mlx.load("4b")
kev.decide("I was charged twice.", {"billing": {"type": "noul", "instructions": "Is this about billing?"}})
"""

from importlib import import_module

import lazy_loader

from kev_mlx.machine import prepare_for_mlx, require_mlx

# `__init__.pyi` lists the names. Each is imported on first use, so that the command line starts quickly.
_import_name, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

prepare_for_mlx()


def __getattr__(name: str) -> object:
    if name == "__version__":
        return import_module("importlib.metadata").version("kev-mlx")
    if name in __all__ and not name.endswith("Error"):
        require_mlx()
    return _import_name(name)
