"""Files of results."""

import os
from collections.abc import Sequence
from itertools import combinations, product
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kev_mlx.errors import KevError

if TYPE_CHECKING:
    from kev_mlx.clients.client import Client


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


def provenance(answerer: "Client", data: Path) -> dict[str, Any]:
    return answerer.identity() | {"data": str(data)}
