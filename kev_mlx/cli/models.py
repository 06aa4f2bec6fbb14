"""`kev-mlx models`: the releases, and the conversions kept on this machine."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from kev_mlx.errors import KevError

if TYPE_CHECKING:
    from kev_convert.store.cache import CacheEntry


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

    if refresh is not None and remove is not None:
        raise KevError("Give either --refresh or --remove.")
    if refresh is not None:
        for entry in _entries(refresh):
            resolving.refresh(entry)
            print(f"Refreshed {entry.model} ({entry.folder.name}).")
    elif remove is not None:
        cache.clear_interrupted()
        for entry in _entries(remove):
            size = gigabytes(entry.size)
            entry.remove()
            print(f"Removed {entry.model} ({entry.folder.name}, {size}). Its source and downloads are untouched.")
    else:
        _print_releases()
        _print_conversions()


def _entries(model: str) -> "list[CacheEntry]":
    import kev_convert
    from kev_convert.store import cache

    if entries := cache.entries_of(model):
        return entries
    raise KevError(f"No conversion of {model} is kept in {kev_convert.home()}. `kev-mlx models` lists those that are.")


def _print_releases() -> None:
    import kev_convert
    from kev_convert.formats.precision import BITS, Precision
    from kev_convert.store import cache
    from kev_convert.store.budget import disk_needed, fits, gigabytes, memory_needed
    from kev_convert.store.cache import CacheKey
    from kev_convert.store.origin import HubId

    plain, entries = Precision(kev_convert.default_dtype()), cache.cached_entries()
    choices = [plain, Precision("float16"), *(Precision("float16", bits) for bits in BITS)]
    rows: list[tuple[str, ...]] = [("Model", "Base", "Disk", "Memory", "In 8 bits", "Here")]
    for name, release in kev_convert.RELEASES.items():
        geometry, key = release.geometry, CacheKey(HubId(release.repo, release.revision))
        kept = [entry.folder.name for entry in entries if entry.key == key]
        fitting = next((precision for precision in choices if fits(geometry, precision)), None)
        if kept:
            status = "ready" if str(plain) in kept else f"ready in {', '.join(kept)}"
        else:
            status = "too large" if fitting is None else "fits" if fitting == plain else f"fits in {fitting}"
        eight = Precision("float16", 8)
        sizes = disk_needed(geometry, plain), memory_needed(geometry, plain), memory_needed(geometry, eight)
        rows.append((name, release.base.partition("/")[2], *map(gigabytes, sizes), status))
    _print_table(rows)
    print(
        f"\nSizes are for {plain}. This machine can give a model {gigabytes(kev_convert.usable_memory())}; "
        f"its default is {kev_convert.default_model()}.\n`--model demo` needs no download; it is a toy, not Kev."
    )


def _print_conversions() -> None:
    import kev_convert
    from kev_convert.store import cache
    from kev_convert.store.budget import gigabytes

    rows = [
        (
            entry.model,
            entry.folder.name,
            gigabytes(entry.size),
            "ready" if entry.is_current else "its source has changed",
        )
        for entry in cache.cached_entries()
    ]
    if rows:
        print(f"\nConverted, in {kev_convert.home()}:")
        _print_table(rows)


def _print_table(rows: Sequence[Sequence[str]]) -> None:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
