"""The releases, and the conversions kept on this machine, as tables."""

from kev_convert import RELEASES, Precision
from kev_convert.store import budget
from kev_convert.store.cache import CacheKey, cached_entries
from kev_convert.store.origin import HubId
from kev_kernels.home import home
from kev_mlx.reports.table import print_table


def print_models() -> None:
    plain, eight, entries = Precision(budget.default_dtype()), Precision("float16", 8), cached_entries()
    rows = []
    for name, release in RELEASES.items():
        geometry, key = release.geometry, CacheKey(HubId(release.repo, release.revision))
        if kept := [entry.folder.name for entry in entries if entry.key == key]:
            status = "ready" if str(plain) in kept else f"ready in {', '.join(kept)}"
        else:
            fitting = budget.best_that_fits(geometry, plain)
            status = "too large" if fitting is None else "fits" if fitting == plain else f"fits in {fitting}"
        sizes = budget.disk_needed(geometry, plain), *(budget.memory_needed(geometry, p) for p in (plain, eight))
        rows.append((name, release.base.partition("/")[2], *map(budget.gigabytes, sizes), status))
    print_table(("Model", "Base", "Disk", "Memory", "In 8 bits", "Here"), rows, left=(0, 1, 5))
    print(
        f"Sizes are for {plain}. This machine can give a model {budget.gigabytes(budget.usable_memory())}; "
        f"its default is {budget.default_model()}.\n`--model demo` needs no download; it is a toy, not Kev."
    )
    if entries:
        print(f"\nConverted, in {home()}:")
        source = {True: "ready", False: "its source has changed"}
        rows = [(e.model, e.folder.name, budget.gigabytes(e.size), source[e.is_current]) for e in entries]
        print_table(("Model", "Precision", "Disk", "State"), rows, left=(0, 1, 3))
