"""`kev-mlx convert`: a release to an MLX model folder, and what its precision costs."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kev_mlx.cli.options import Base, Bits, Dtype
from kev_mlx.errors import KevError

if TYPE_CHECKING:
    from kev_convert import Check, Converted


def convert(
    model: Annotated[str, Argument(metavar="MODEL", help="A short name (4b), a Hub id[@revision] or a folder.")],
    out: Annotated[
        Path | None, Option(metavar="DIR", help="A new folder for the result. Default: kept under KEV_MLX_HOME.")
    ] = None,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
    check: Annotated[
        bool | None,
        Option("--check/--no-check", help="Measure how far the answers are from fp32. Default: on with --bits."),
    ] = None,
    any_size: Annotated[
        bool, Option("--any-size", help="With --out: convert for another machine, even if it would not fit this one.")
    ] = False,
) -> None:
    """Download a model and convert it, so that it starts at once and offline.

    \b
    Examples:
      kev-mlx convert 4b
      kev-mlx convert 9b --bits 8 --out kev-9b-8bit
    """
    import kev_convert
    from kev_convert.store.budget import disk_needed, gigabytes
    from kev_mlx.settings import Settings

    dtype = Settings.from_environment(dtype=dtype).dtype
    if out is not None:
        converted = kev_convert.convert(model, out, base=base, dtype=dtype, bits=bits, check_memory=not any_size)
    elif any_size:
        raise KevError("--any-size makes a model for another machine, so it needs --out DIR.")
    else:
        converted = kev_convert.resolve(model, base=base, dtype=dtype, bits=bits)
    geometry, precision = converted.geometry, converted.manifest.precision
    print(
        f"{model} is ready in {converted.folder}: {precision}, {gigabytes(disk_needed(geometry, precision))} on disk, "
        f"about {gigabytes(kev_convert.memory_needed(geometry, precision))} of memory to run.",
        flush=True,
    )
    if check or (check is None and bits and converted.manifest.check is None):
        converted = converted.record_check(_measure(converted, model, base))
    if figures := converted.manifest.check:
        print(_describe(figures))


def _measure(converted: "Converted", model: str, base: Path | None) -> "Check":
    import kev_convert
    from kev_convert.console import progress
    from kev_mlx.evaluation.fidelity import measure

    source = kev_convert.open_source(model, base=base)
    with progress("Checking its answers against float32", 2 * len(converted.geometry.layer_types)) as advance:
        return measure(converted, source, lambda: advance(1))


def _describe(check: "Check") -> str:
    reference = "float32" if check.reference == "float32" else f"its {check.reference} source, run in float32"
    return (
        f"Change in probability against {reference}, over {check.questions} questions: worst {check.worst:.4f}, "
        f"mean {check.mean:.4f}, changed answers {check.changed_answers}."
    )
