"""Kev over HTTP. `run.py` is the process, `app.py` the routes, `answering.py` one request's way."""

import lazy_loader

# The app is imported on first use, so that the commands which only call a server need no MLX.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
