"""Kev's release format and kev-mlx's converted format: find, read, merge, quantize, write."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kev_convert.api import *  # noqa: F403
else:

    def __getattr__(name: str) -> object:
        """Import NumPy and the rest on first use, so that `kev_convert.errors` is quick to import."""
        return getattr(import_module("kev_convert.api"), name)
