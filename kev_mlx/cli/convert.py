"""`kev-mlx convert`: a release to an MLX model folder, and what its precision costs."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kev_mlx.cli.options import Base, Bits, Dtype
from kev_mlx.errors import KevError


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
    from kev_convert.console import progress
    from kev_convert.store.budget import disk_needed, gigabytes
    from kev_mlx.evaluation.fidelity import measure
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
    figures = converted.manifest.check
    if check or (check is None and bits and figures is None):
        source = kev_convert.open_source(model, base=base)
        with progress("Checking its answers against float32", 2 * len(geometry.layer_types)) as advance:
            figures = measure(converted, source, advance)
    if figures:
        reference = "float32" if figures.reference == "float32" else f"its {figures.reference} source, run in float32"
        print(
            f"Change in probability against {reference}, over {figures.questions} questions: "
            f"worst {figures.worst:.4f}, mean {figures.mean:.4f}, changed answers {figures.changed_answers}."
        )
        if figures != converted.manifest.check:
            converted.record_check(figures)
