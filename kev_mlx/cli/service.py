"""`kev-mlx service`: the server as a login service."""

import os
import sys
from typing import Annotated

from typer import Option, Typer

from kev_mlx.cli.options import Base, Bits, Dtype, NoRepeatsGroup, Orders
from kev_mlx.cli.serve import KEEP_ALIVE_SECONDS, Host, KeepAlive, Models, NoKey, Origins, QueueTokens
from kev_mlx.clients import KEY_VARIABLE
from kev_mlx.errors import KevError
from kev_server.config import HOST, PORT, QUEUE_TOKENS, Access, Address, absolute

service = Typer(
    cls=NoRepeatsGroup,
    help="Run the server whenever you are logged in.\n\nExample: kev-mlx service install --model 4b",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@service.command()
def install(
    models: Models = None,
    host: Host = HOST,
    port: Annotated[int, Option(min=1, max=65_535, metavar="N")] = PORT,
    no_key: NoKey = False,
    allow_origin: Origins = None,
    queue_tokens: QueueTokens = QUEUE_TOKENS,
    keep_alive: KeepAlive = KEEP_ALIVE_SECONDS,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
) -> None:
    """Start `kev-mlx serve` with these options, now and at each login. Run it again to change them.

    KEV_API_KEY is stored in a file that only you can read, and is kept until you give another or --no-key.
    The other KEV_ variables are copied as they are now.

    Example: kev-mlx service install --model 4b
    """
    from kev_mlx.loading import default_model, resolve_model
    from kev_mlx.settings import Settings
    from kev_server.launchd import LaunchAgent, require_launchd
    from kev_server.names import name_models

    require_launchd()
    agent, address, origins = LaunchAgent(), Address(host, port), tuple(allow_origin or ())
    key = os.environ.get("KEV_API_KEY") or (None if no_key else agent.key_to_keep())
    Access(address=address, key=key, no_key=no_key, origins=origins)
    settings, named = Settings.from_environment(dtype=dtype, orders=orders), name_models(models or [default_model()])
    for model in named.values():  # here, where progress and errors are seen; launchd would retry for ever in silence
        resolve_model(model, base, settings.dtype, bits)

    options = {"queue-tokens": queue_tokens, "keep-alive": keep_alive, "dtype": dtype, "bits": bits, "orders": orders}
    command = [
        absolute(sys.argv[0]),
        "serve",
        *(f"--model={model}" for model in named.values()),
        *(f"--allow-origin={origin}" for origin in origins),
        *(f"--{name}={value}" for name, value in options.items() if value is not None),
        *([f"--base={absolute(base)}"] if base else []),
        *(["--no-key"] if no_key else []),
    ]
    agent.install(command, address, key)
    print(f"Installed. It is starting on {agent.url}, {'with a' if key else 'with no'} key, and logs to {agent.log}.")


@service.command()
def uninstall() -> None:
    """Stop the service, and remove it and its key. Models and the log stay."""
    from kev_server.launchd import LaunchAgent

    print("Stopped and removed." if LaunchAgent().uninstall() else "The service was not installed.")


@service.command()
def status(
    url: Annotated[
        str | None, Option("--url", metavar="URL", help=f"Default: the service's, else http://{HOST}:{PORT}.")
    ] = None,
) -> None:
    """Show the models, memory and queue of any running server. Exits with 1 unless it is ready.

    Example: kev-mlx service status --url http://mac1.local:8009
    """
    import asyncio

    from kev_server.launchd import LaunchAgent
    from kev_server.status import describe

    agent = LaunchAgent()
    url = url or agent.url or f"http://{HOST}:{PORT}"
    key = agent.key_for(url) or os.environ.get("KEV_API_KEY") or os.environ.get(KEY_VARIABLE)
    try:
        print(asyncio.run(describe(url, key)))
    except KevError as error:
        hint = f" The service is installed, and its log is {agent.log}." if url == agent.url else ""
        raise KevError(f"{str(error).rstrip('.')}.{hint}") from None
