"""`kev-mlx serve`: the API and the playground."""

import os
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from kev_mlx.cli.options import MODEL_HELP, Base, Bits, Dtype, Orders
from kev_server.config import HOST, PORT, QUEUE_TOKENS, Access, Address, read_key

KEEP_ALIVE_SECONDS = 900  # of the commands that run in the background


def _seconds(seconds: float | None) -> float | None:
    if seconds is not None and not seconds >= 0:
        raise BadParameter("Give a number of seconds, or inf to stay loaded.")
    return seconds


Models = Annotated[
    list[str] | None,
    Option("--model", "--run", metavar="MODEL", help=f"{MODEL_HELP} Repeatable; the first is the default."),
]
Host = Annotated[str, Option("--host", metavar="ADDRESS", help="Any but loopback needs KEV_API_KEY or --no-key.")]
Port = Annotated[int, Option(min=0, max=65_535, metavar="N", help="0 takes any free port.")]
NoKey = Annotated[bool, Option("--no-key", help="Let other machines connect without a key.")]
Origins = Annotated[
    list[str] | None, Option(metavar="URL", help="A site whose pages may call the server (CORS). Repeatable.")
]
QueueTokens = Annotated[
    int, Option(min=1, metavar="N", help="Tokens that may wait for each model. Further requests get 429.")
]
KeepAlive = Annotated[
    float | None,
    Option(metavar="SECONDS", callback=_seconds, help="Unload a model that is idle for this long. inf means never."),
]


def serve(
    models: Models = None,
    host: Host = HOST,
    port: Port = PORT,
    key_file: Annotated[
        Path | None, Option(metavar="FILE", help="Read the key from this file, in place of KEV_API_KEY.")
    ] = None,
    no_key: NoKey = False,
    allow_origin: Origins = None,
    queue_tokens: QueueTokens = QUEUE_TOKENS,
    keep_alive: KeepAlive = None,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
) -> None:
    """Serve the System One API, OpenAI's Decisions API, and a playground at /.

    With KEV_API_KEY set, callers must send it as a bearer token. SIGHUP, or replacing a served folder, reloads.

    \b
    Examples:
      kev-mlx serve --model 4b
      KEV_API_KEY=secret kev-mlx serve --model 4b --model 0.8b --host 0.0.0.0
    """
    from kev_mlx.settings import Settings

    settings = Settings.from_environment(dtype=dtype, orders=orders)
    address, key = Address(host, port), read_key(key_file) if key_file else os.environ.get("KEV_API_KEY")
    access = Access(address=address, key=key, no_key=no_key, origins=tuple(allow_origin or ()))
    from kev_server.pool import pool_of
    from kev_server.run import run

    run(pool_of(models or (), base, bits, settings, keep_alive), address, access, queue_tokens)
