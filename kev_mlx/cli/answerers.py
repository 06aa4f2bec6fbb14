"""What `batch`, `eval`, `calibrate` and `compare` share: a model or a server, and files of results."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import combinations, product
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import kev_mlx
from kev_mlx.errors import KevError

if TYPE_CHECKING:
    from kev_mlx.clients.answering import Answerer

KEY_VARIABLE = "TYPESAFE_API_KEY"

Url = Annotated[str | None, Option("--url", metavar="URL", help="A System One server, in place of a local model.")]
ApiKey = Annotated[str | None, Option(metavar="KEY", help=f"The server's key. Default: {KEY_VARIABLE}.")]
UrlModel = Annotated[
    str | None, Option(metavar="NAME", help="The model to ask the server for. Default: the request's, or jev-latest.")
]
Concurrency = Annotated[int, Option(min=1, max=256, metavar="N", help="Requests sent to the server at once.")]
Json = Annotated[Path | None, Option("--json", metavar="FILE", help="Write the results as JSON too.")]


@contextmanager
def open_answerer(
    url: str | None, api_key: str | None, url_model: str | None, concurrency: int, **local: Any
) -> Iterator["Answerer"]:
    """The server at `url`, or else the model that `kev_mlx.load(**local)` gives."""
    if url is None:
        from kev_mlx.clients.local import LocalModel

        if api_key or url_model:
            raise KevError("--api-key and --url-model need --url.")
        model = LocalModel(kev_mlx.load(**local))
        model.settings["base"] = local["base"] and str(local["base"].resolve())
        yield model
        return
    from kev_mlx.clients.remote import Server

    if given := [name for name, value in local.items() if value is not None]:
        advice = "--url-model names a server's model" if "model" in given else "a server has its own settings"
        raise KevError(f"--{given[0]} is for a local model and cannot go with --url: {advice}.")
    key = os.environ.get(KEY_VARIABLE) if api_key is None else api_key
    with closing(Server(url, key=key, model=url_model, concurrency=concurrency)) as server:
        yield server


def require_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Before a long run: that its results can be written, and over no input nor each other."""
    written, read = [path for path in outputs if path], [path for path in inputs if path]
    for out, other in (*product(written, read), *combinations(written, 2)):
        if out.samefile(other) if out.exists() and other.exists() else out.resolve() == other.resolve():
            raise KevError(f"Writing {out} would overwrite {other}. Name another file.")
    for out in written:
        if not out.parent.is_dir():
            raise KevError(f"Cannot write {out}: there is no folder {out.parent}.")
        if out.is_dir() or not os.access(out if out.exists() else out.parent, os.W_OK):
            raise KevError(f"Cannot write {out}: it is a folder, or read-only.")


def write_results(path: Path | None, results: Any) -> None:
    from pydantic_core import to_json

    if path:
        path.write_bytes(to_json(results, indent=2) + b"\n")


def provenance(answerer: "Answerer", data: Path) -> dict[str, Any]:
    return {"model": answerer.name, "data": str(data), "checkpoint": answerer.checkpoint, "settings": answerer.settings}
