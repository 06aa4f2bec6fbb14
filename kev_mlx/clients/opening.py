"""From the options that name a model or a server to its client."""

import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any, Unpack

from kev_mlx.clients import KEY_VARIABLE, ClientOptions
from kev_mlx.clients.client import Client
from kev_mlx.errors import KevError


@contextmanager
def open_client(**options: Unpack[ClientOptions]) -> Iterator[Client]:
    """The server at `url`, or else the local `model`. One that came loaded is left open."""
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    remote = {name: given.pop(name) for name in ("url", "api_key", "url_model", "concurrency") if name in given}
    if "url" in remote:
        from kev_mlx.clients.remote import RemoteModel

        if given:
            advice = "--url-model names a server's model" if "model" in given else "a server has its own settings"
            raise KevError(f"--{next(iter(given))} is for a local model and cannot go with --url: {advice}.")
        key, name = remote.get("api_key", os.environ.get(KEY_VARIABLE)), remote.get("url_model")
        with closing(RemoteModel(remote["url"], key=key, model=name, concurrency=remote.get("concurrency"))) as server:
            yield server
        return
    from kev_mlx.clients.local import LocalModel
    from kev_mlx.kev import Kev
    from kev_mlx.loading import load

    if remote.get("api_key") or remote.get("url_model"):
        raise KevError("--api-key and --url-model need --url.")
    if not isinstance(model := given.pop("model", None), Kev | Client):
        with load(model, **given) as kev:
            yield LocalModel(kev, given.get("base"))
    elif given:
        raise KevError(f"{next(iter(given))} cannot go with a model that is already loaded. Give it to load().")
    else:
        yield model if isinstance(model, Client) else LocalModel(model)
