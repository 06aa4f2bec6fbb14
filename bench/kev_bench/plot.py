"""Results as a chart: each engine's time on each workload, a panel for each model."""

import textwrap
from io import BytesIO
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from kev_bench.contenders import LLAMA_CPP, MLX_LM, OURS, PYTORCH
from kev_bench.report import milliseconds, title
from kev_bench.results import ModelResult, Results, Times

FLOOR = "matmul floor"
STYLES = {OURS: ("#0072b2", "o"), MLX_LM: ("#d55e00", "s"), PYTORCH: ("#009e73", "D"), LLAMA_CPP: ("#cc79a7", "^")}
STYLES[FLOOR] = "#666666", "x"
LABELS = {MLX_LM: "upstream's method on mlx-lm", PYTORCH: "upstream's method on PyTorch"}
LABELS[LLAMA_CPP] = "llama.cpp, as one sequence"


def draw_chart(results: Results, file_type: str, title_tag: str) -> bytes:
    heights = [1 + sum(0.2 * (len(w.engines) + 3) for w in model.workloads.values()) for model in results.models]
    figure = Figure(figsize=(9, sum(heights) + 1.3), dpi=150, layout="constrained")
    panels = figure.subplots(len(heights), squeeze=False, height_ratios=heights)[:, 0]
    for panel, model in zip(panels, results.models, strict=True):
        _draw(panel, model)
    figure.suptitle(f"kev-mlx bench, {results.machine['Device']}: {results.machine['Chip']}", weight="bold")
    handles, labels = panels[0].get_legend_handles_labels()
    legend = dict(zip(labels, handles, strict=True))
    panels[0].legend(
        legend.values(), legend, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, fontsize=9
    )
    figure.supxlabel("\n".join(textwrap.fill(caveat, 150) for caveat in results.caveats), fontsize=8, color="#555555")
    figure.savefig(file := BytesIO(), format=file_type, metadata={"Title": title_tag})
    return file.getvalue()


def _draw(panel: Any, model: ModelResult) -> None:
    for place, workload in enumerate(model.workloads.values()):
        marks: dict[str, tuple[Times, str]] = {}
        for engine, result in workload.engines.items():
            remark = " (answers disagree)" if result.disagrees else f" ({result.ratio:.1f}x)" if result.ratio else ""
            marks[engine] = result.times, remark
        if workload.llama_cpp:
            marks[LLAMA_CPP] = workload.llama_cpp, ""
        if workload.floor:
            marks[FLOOR] = workload.floor, ""
        if place % 2 == 0:
            panel.axhspan(place - 0.5, place + 0.5, color="#f2f2f2", zorder=0)
        for line, (engine, (times, remark)) in enumerate(marks.items(), 1):
            y, (colour, marker) = place - 0.5 + line / (len(marks) + 1), STYLES[engine]
            panel.hlines(y, min(times.runs_ms), max(times.runs_ms), colour)
            panel.plot(times.median_ms, y, marker, color=colour, markersize=5, label=LABELS.get(engine, engine))
            text, beside = f"{milliseconds(times.median_ms)} ms{remark}", (max(times.runs_ms), y)
            panel.annotate(text, beside, (7, 0), textcoords="offset points", va="center", fontsize=8, color=colour)
    panel.set_xscale("log")
    low, high = panel.get_xlim()
    panel.set(xlim=(low, high * max(1.5, (high / low) ** 0.2)), ylim=(len(model.workloads) - 0.5, -0.5))
    panel.set_yticks(range(len(model.workloads)), list(model.workloads))
    panel.xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:,g}"),
        minor_formatter=NullFormatter(),
    )
    panel.set_xlabel(f"{title(model)}: milliseconds on a log scale, median and spread", parse_math=False)
    panel.spines[["top", "right"]].set_visible(False)
