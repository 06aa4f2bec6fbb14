"""`kev-mlx doctor`: this machine, and what the first-run check makes of each Metal kernel on it."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kev_kernels.shapes import KernelShape
from kev_mlx.cli.options import Dtype


def doctor(
    dtype: Dtype = None,
    recheck: Annotated[bool, Option("--recheck", help="Check and time the kernels again.")] = False,
    export_kernels: Annotated[
        Path | None, Option(metavar="DIR", help="Only write each kernel variant's text there, for `xcrun metal`.")
    ] = None,
) -> None:
    """Show the chip, memory and versions, and which Metal kernels are used and why. Downloads nothing.

    \b
    Examples:
      kev-mlx doctor
      kev-mlx doctor --dtype bfloat16 --recheck
    """
    import kev_convert
    from kev_mlx.settings import Settings

    if export_kernels:
        _export_kernels(export_kernels)
        return
    chosen = Settings.from_environment(dtype=dtype).dtype or kev_convert.default_dtype()
    _print_machine(chosen)
    _print_kernels(chosen, recheck)


def _print_machine(dtype: str) -> None:
    from kev_kernels.device import why_accelerators_idle
    from kev_kernels.home import home
    from kev_mlx.reports.machine import machine_facts

    facts = machine_facts() | {"Precision": dtype, "Home": str(home())}
    if reason := why_accelerators_idle():
        facts["Warning"] = f"MLX cannot use this chip's neural accelerators, and is much slower for it: {reason}."
    for name, fact in facts.items():
        print(f"{name:<10}{fact}")


def _print_kernels(dtype: str, recheck: bool) -> None:
    import mlx.core as mx

    from kev_kernels.choice import why_only_ops
    from kev_kernels.shapes import KERNELS
    from kev_kernels.verdicts import verdict_on

    print("\nMetal kernels. Where one is not used, a GPU runs plain MLX operations and a CPU runs numpy.")
    reason, releases = why_only_ops(), _releases_by_shape()
    for kind, kernel in KERNELS.items():
        if reason:
            print(f"  {kernel}: not used: {reason}")
            continue
        for shape in (shape for shape in releases if isinstance(shape, kind)):
            verdict = verdict_on(shape, getattr(mx, dtype), recheck=recheck)
            print(f"  {kernel}, {shape} ({', '.join(releases[shape])}): {verdict.reason}", flush=True)
            for name, timing in verdict.timings.items():
                print(f"    {name:<8} Metal {timing.metal_ms:7.2f} ms   ops {timing.ops_ms:7.2f} ms")


def _export_kernels(folder: Path) -> None:
    from kev_kernels.export import kernel_sources

    sources = kernel_sources(_releases_by_shape())
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in sources.items():
        (folder / f"{name}.metal").write_text(text, "utf-8")
    print(f"Wrote {len(sources)} kernels to {folder}.")


def _releases_by_shape() -> dict[KernelShape, list[str]]:
    import kev_convert

    releases: dict[KernelShape, list[str]] = {}
    for name, release in kev_convert.RELEASES.items():
        for shape in release.geometry.kernel_shapes():
            releases.setdefault(shape, []).append(name)
    return releases
