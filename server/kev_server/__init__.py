"""Kev over HTTP. `run.py` is the process, `app.py` the routes, `answering.py` one request's way."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kev_server.app import create_app

__all__ = ["create_app"]


def __getattr__(name: str) -> Any:
    """Import the app on first use, so that the commands which only call a server need no MLX."""
    if name != "create_app":
        raise AttributeError(f"module 'kev_server' has no attribute {name!r}")
    from kev_server.app import create_app

    return create_app
