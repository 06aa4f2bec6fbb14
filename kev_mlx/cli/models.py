"""`kev-mlx models`: the releases, and the conversions kept on this machine."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kev_mlx.errors import KevError


def models(
    refresh: Annotated[
        str | None, Option(metavar="MODEL", help="Fetch and convert it again, at each precision that is kept.")
    ] = None,
    remove: Annotated[str | None, Option(metavar="MODEL", help="Delete its conversions from KEV_MLX_HOME.")] = None,
) -> None:
    """List the released models, what each needs, and which are ready here.

    \b
    Examples:
      kev-mlx models
      kev-mlx models --remove 9b
    """
    from kev_convert import resolving
    from kev_convert.store import cache
    from kev_convert.store.budget import gigabytes
    from kev_convert.store.origin import refuse_fitted
    from kev_kernels.home import home
    from kev_mlx.reports.models import print_models

    if refresh is not None and remove is not None:
        raise KevError("Give either --refresh or --remove.")
    if (model := remove if refresh is None else refresh) is None:
        print_models()
        return
    if Path(model).is_dir():
        refuse_fitted(model)
    cache.clear_interrupted()
    if not (entries := cache.entries_of(model)):
        raise KevError(f"No conversion of {model} is kept in {home()}. `kev-mlx models` lists those that are.")
    for entry in entries:
        if refresh is not None:
            resolving.refresh(entry)
            print(f"Refreshed {entry.model} ({entry.folder.name}).")
        else:
            size = gigabytes(entry.size)
            entry.remove()
            print(f"Removed {entry.model} ({entry.folder.name}, {size}). Its source and downloads are untouched.")
