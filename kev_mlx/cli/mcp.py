"""`kev-mlx mcp`: Kev as tools for an agent."""

import os
from importlib.util import find_spec
from typing import Annotated

from typer import Option

from kev_mlx.cli.options import Base, Bits, Dtype, Model, Orders
from kev_mlx.cli.serve import KEEP_ALIVE_SECONDS, KeepAlive
from kev_mlx.clients import KEY_VARIABLE
from kev_mlx.errors import KevError


def mcp(
    model: Model = None,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
    keep_alive: KeepAlive = None,
    url: Annotated[
        str | None, Option("--url", metavar="URL", help=f"Ask a running server, with the key in {KEY_VARIABLE}.")
    ] = None,
    url_model: Annotated[str | None, Option(metavar="NAME", help="The model to ask that server for.")] = None,
) -> None:
    """Serve the Model Context Protocol on standard input and output.

    The model is loaded by the first call, and by default unloaded after 15 idle minutes.

    \b
    Examples:
      kev-mlx mcp --model 4b
      kev-mlx mcp --url http://127.0.0.1:8009
    """
    local = {"model": model, "base": base, "dtype": dtype, "bits": bits, "orders": orders, "keep-alive": keep_alive}
    if url and (given := [name for name, value in local.items() if value is not None]):
        raise KevError(f"--{given[0]} is for a local model and cannot go with --url: a server has its own settings.")
    if url_model and not url:
        raise KevError("--url-model needs --url.")
    if not find_spec("mcp"):
        raise KevError("This needs the mcp extra. In a clone of kev-mlx, run: uv tool install '.[mcp]'")
    from kev_server.launchd import LaunchAgent
    from kev_server.mcp.server import serve_local, serve_remote

    if url:
        return serve_remote(url, LaunchAgent().key_for(url) or os.environ.get(KEY_VARIABLE), url_model)
    from kev_mlx.settings import Settings
    from kev_server.pool import pool_of

    settings = Settings.from_environment(dtype=dtype, orders=orders)
    seconds = KEEP_ALIVE_SECONDS if keep_alive is None else keep_alive
    return serve_local(pool_of([model] if model else [], base, bits, settings, seconds))
