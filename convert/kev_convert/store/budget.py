"""What a model needs of memory and disk, and what this machine has."""

import shutil
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import psutil

from kev_convert.errors import CheckpointError
from kev_convert.formats.precision import BITS, Precision
from kev_convert.geometry import EMBEDDING, Geometry
from kev_convert.store.releases import RELEASES
from kev_kernels.device import on_gpu, working_set_bytes

WORKING_BYTES = 15 * 10**8  # allowed beside the weights, for activations and cached prefixes


def usable_memory() -> int:
    """Metal's recommended working set; without Metal, the machine's memory."""
    return working_set_bytes() or psutil.virtual_memory().total


def default_dtype() -> str:
    return "float16" if on_gpu() else "float32"


def default_model() -> str:
    return "4b" if on_gpu() and fits(RELEASES["4b"].geometry, Precision("float16")) else "0.8b"


def disk_needed(geometry: Geometry, precision: Precision) -> int:
    return sum(spec.nbytes for spec in precision.plan(geometry).values())


def weight_bytes(geometry: Geometry, precision: Precision) -> int:
    """The weights that are kept in memory: all but the embedding table."""
    return sum(spec.nbytes for name, spec in precision.plan(geometry).items() if name != EMBEDDING)


def memory_needed(geometry: Geometry, precision: Precision) -> int:
    return weight_bytes(geometry, precision) + WORKING_BYTES


def fits(geometry: Geometry, precision: Precision) -> bool:
    return memory_needed(geometry, precision) <= usable_memory()


def gigabytes(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 10**9 else f"{count / 1e6:.1f} MB"


def best_that_fits(geometry: Geometry, wanted: Precision) -> Precision | None:
    """The precision that is wanted or, if that does not fit in memory, the most faithful one that does."""
    return next((each for each in (wanted, *_no_larger_than(wanted)) if fits(geometry, each)), None)


def require_memory(model: str, geometry: Geometry, precision: Precision) -> None:
    if fits(geometry, precision):
        return
    advice = []
    if fitting := best_that_fits(geometry, precision):
        size = gigabytes(memory_needed(geometry, fitting))
        advice.append(f"`kev-mlx convert {model} {_options(fitting)} --out DIR`, then `--model DIR` ({size})")
    plain = Precision(precision.dtype)
    if release := next((name for name in ("27b", "9b", "4b", "0.8b") if fits(RELEASES[name].geometry, plain)), None):
        advice.append(f"`--model {release}` ({gigabytes(memory_needed(RELEASES[release].geometry, plain))})")
    raise CheckpointError(
        f"{model} needs {gigabytes(memory_needed(geometry, precision))} of memory in {precision}, and this machine "
        f"can give it {gigabytes(usable_memory())}. What would fit: {'; or '.join(advice) or 'no release'}."
    )


def require_disk(
    model: str, geometry: Geometry, precision: Precision, out: Path, downloads: Iterable[tuple[Path, int]]
) -> None:
    """Refuse unless the result and the files still to be downloaded fit, on one disk or on several."""
    out, result = _existing(out), disk_needed(geometry, precision)
    uses = [(out, result), *((_existing(folder), size) for folder, size in downloads if size)]
    needed: Counter[int] = Counter()
    for folder, size in uses:
        needed[folder.stat().st_dev] += size
    for folder, _ in uses:
        need, free = needed[folder.stat().st_dev], shutil.disk_usage(folder).free
        if need <= free:
            continue
        room = free - need + result if folder is out else 0
        fitting = next((other for other in _no_larger_than(precision) if disk_needed(geometry, other) <= room), None)
        raise CheckpointError(
            f"Converting {model} needs {gigabytes(need)} of disk at {folder}, downloads included, and "
            f"{gigabytes(free)} is free. Free some space, use another disk (--out, KEV_MLX_HOME, HF_HOME), or "
            + (f"convert with `{_options(fitting)}`, which would fit." if fitting else "choose a smaller model.")
        )


def _no_larger_than(precision: Precision) -> list[Precision]:
    """The precisions of at most as many bits, the most faithful first."""
    return [Precision("float16", bits) for bits in (None, *BITS) if (bits or 16) <= (precision.bits or 16)]


def _options(precision: Precision) -> str:
    dtype = [] if precision.bits and precision.dtype == default_dtype() else [f"--dtype {precision.dtype}"]
    return " ".join([*dtype, f"--bits {precision.bits}"] if precision.bits else dtype)


def _existing(path: Path) -> Path:
    path = path.resolve()
    return next(folder for folder in (path, *path.parents) if folder.exists())
