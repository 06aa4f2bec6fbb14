"""Kev's release format and kev-mlx's converted format: find, read, merge, quantize, write."""

import lazy_loader

# `__init__.pyi` lists the names. Each is imported on first use, so that `kev_convert.errors` is quick to import.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
