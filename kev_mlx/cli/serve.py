"""`kev-mlx serve`: the System One API and the playground."""

import os
from typing import Annotated

from typer import Option

from kev_mlx.cli.options import MODEL_HELP, Base, Bits, Dtype, Orders


def serve(
    models: Annotated[
        list[str] | None,
        Option("--model", "--run", metavar="MODEL", help=f"{MODEL_HELP} Repeatable; the first is the default."),
    ] = None,
    host: Annotated[
        str, Option("--host", metavar="ADDRESS", help="Any but loopback needs KEV_API_KEY or --no-key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65_535, metavar="N", help="0 takes any free port.")] = 8009,
    no_key: Annotated[bool, Option("--no-key", help="Let other machines connect without a key.")] = False,
    allow_origin: Annotated[
        list[str] | None, Option(metavar="URL", help="A site whose pages may call the server (CORS). Repeatable.")
    ] = None,
    queue_tokens: Annotated[
        int, Option(min=1, metavar="N", help="Tokens that may wait for each model. Further requests get 429.")
    ] = 262_144,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
    orders: Orders = None,
) -> None:
    """Serve the System One API, and a playground at /.

    With KEV_API_KEY set, callers must send it as a bearer token.

    \b
    Examples:
      kev-mlx serve --model 4b
      KEV_API_KEY=secret kev-mlx serve --model 4b --model 0.8b --host 0.0.0.0
    """
    from kev_mlx.settings import Settings
    from kev_server.config import Config

    settings = Settings.from_environment(dtype=dtype, orders=orders)
    config = Config(
        host=host,
        port=port,
        key=os.environ.get("KEV_API_KEY"),
        waive_key=no_key,
        origins=tuple(allow_origin or ()),
        queue_tokens=queue_tokens,
    )
    from kev_server.run import run

    run(config, models or (), base, bits, settings)
