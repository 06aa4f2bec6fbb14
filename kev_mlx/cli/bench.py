"""`kev-mlx bench`: latency per model size, beside upstream's method."""

from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

from typer import Option

from kev_convert.files import ResultFile, ResultKind, require_apart
from kev_mlx.cli.options import Base, Bits, Dtype
from kev_mlx.errors import KevError

CHART_TYPES = (".png", ".svg", ".pdf")
CHART_TITLE = "kev-mlx bench"
CHART = ResultKind("a benchmark's chart", lambda file: CHART_TITLE.encode() in file.read(2**24))
FIGURES = ResultKind.json("a benchmark's figures", "machine", "caveats", "generations")
STANDARD_OUTPUT = Path("-")
WORKLOAD_NAMES = "ticket, standard, repeat, rules, document, transcript, crowd, pause, uneven, preamble, retry, all."


def bench(
    model: Annotated[
        str | None, Option("--model", "--run", metavar="MODEL", help="A real checkpoint, in place of random weights.")
    ] = None,
    sizes: Annotated[
        list[str] | None, Option(metavar="A,B", help="Short names, or all. Default: those of 0.8b, 4b, 9b that fit.")
    ] = None,
    workloads: Annotated[
        list[str] | None,
        Option(metavar="A,B", help=WORKLOAD_NAMES),
    ] = None,
    baselines: Annotated[
        list[str] | None, Option(metavar="A,B", help="mlx-lm, pytorch, llama.cpp or none. Default: those installed.")
    ] = None,
    layers: Annotated[
        str | None, Option(metavar="N|all", help="Keep the first N layers. Default: all, but 4 random ones on a CPU.")
    ] = None,
    repeats: Annotated[
        int | None, Option(min=1, metavar="N", help="Timed runs after the first call. Default: 5, or 3 on a CPU.")
    ] = None,
    scaling: Annotated[
        bool, Option("--scaling", help="Also measure many questions, long states, prefix reuse, loading and serving.")
    ] = False,
    training: Annotated[bool, Option("--training", help="Time a training step, in place of the workloads.")] = False,
    json_file: Annotated[
        Path | None, Option("--json", metavar="FILE", help="Also write every figure as JSON. With -, print only that.")
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE", help="Also draw a chart: .png, .svg or .pdf.")] = None,
    base: Base = None,
    dtype: Dtype = None,
    bits: Bits = None,
) -> None:
    """Measure speed and memory beside upstream's method, and print the result as Markdown.

    With no options it takes a few minutes and downloads nothing: the weights are random, at the real dimensions.

    \b
    Examples:
      kev-mlx bench
      kev-mlx bench --sizes 0.8b,4b --workloads ticket,standard --json bench.json --plot bench.png
      kev-mlx bench --model 4b --workloads standard
    """
    if model and sizes:
        raise KevError("Give either --model, for a real checkpoint, or --sizes, for random weights.")
    if not model and (base or bits):
        raise KevError("--base and --bits need --model.")
    if training and plot:
        raise KevError("--plot draws the workloads, which --training does not run.")
    _check_outputs(json_file, plot)  # now, and not after minutes of measuring
    saved = ResultFile(json_file, FIGURES) if json_file and json_file != STANDARD_OUTPUT else None
    chart = plot and ResultFile(plot, CHART)

    import kev_convert
    from kev_bench.plan import BenchOptions
    from kev_bench.report import markdown
    from kev_bench.suite import run
    from kev_mlx.settings import Settings

    dtype = Settings.from_environment(dtype=dtype).dtype
    options = BenchOptions(sizes or (), workloads or (), baselines or (), layers, repeats, dtype, scaling, training)
    results = run(options, kev_convert.resolve(model, base=base, dtype=dtype, bits=bits) if model else None)

    as_json = results.model_dump_json(indent=2)
    print(as_json if json_file == STANDARD_OUTPUT else markdown(results))
    if saved:
        saved.write(as_json + "\n")
    if chart:
        from kev_bench.plot import draw_chart

        chart.write(draw_chart(results, chart.path.suffix[1:].lower(), CHART_TITLE))
    if results.disagrees:
        raise KevError("A baseline's probabilities differ from ours, so its ratios are withheld. Please report this.")


def _check_outputs(json_file: Path | None, plot: Path | None) -> None:
    for option, path in (("--json", json_file), ("--plot", plot)):
        if str(path).startswith("--"):
            raise KevError(f"{option} needs the name of a file, not {str(path)!r}.")
    require_apart({"--json": json_file, "--plot": plot})
    if plot and plot.suffix.lower() not in CHART_TYPES:
        raise KevError(f"--plot needs a file that ends in one of {', '.join(CHART_TYPES)}.")
    if plot and not find_spec("matplotlib"):
        raise KevError("--plot needs matplotlib: pip install 'kev-mlx[plot]'")
