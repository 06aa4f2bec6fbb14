"""One interface to a local model or a server. This module is quick to import, for the command line's sake."""

from pathlib import Path
from typing import TYPE_CHECKING, TypedDict, cast

from kev_mlx.errors import refuse_unknown_keywords
from kev_mlx.records import ReadOptions

if TYPE_CHECKING:
    from kev_mlx.clients.client import Client
    from kev_mlx.kev import Kev

KEY_VARIABLE = "TYPESAFE_API_KEY"
DEFAULT_CONCURRENCY = 8


class LoadOptions(TypedDict, total=False):
    """Keywords of `kev_mlx.load`."""

    base: str | Path | None
    dtype: str | None
    bits: int | None
    orders: int | None


class ClientOptions(LoadOptions, total=False):
    model: "str | Path | Kev | Client | None"
    url: str | None  # a System One server, in place of a local model
    api_key: str | None
    url_model: str | None
    concurrency: int | None


class Options(ReadOptions, ClientOptions, total=False):
    """The keywords of a function that reads rows and asks a model about them."""


def split_options(options: Options) -> tuple[ReadOptions, ClientOptions]:
    refuse_unknown_keywords(options, Options.__optional_keys__)
    read_options = {name: value for name, value in options.items() if name in ReadOptions.__optional_keys__}
    client_options = {name: value for name, value in options.items() if name not in read_options}
    return cast(ReadOptions, read_options), cast(ClientOptions, client_options)
