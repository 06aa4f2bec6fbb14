"""Results as Markdown, padded so that it also reads well in a terminal."""

import re
from collections.abc import Iterable, Iterator, Sequence

from kev_bench.contenders import LLAMA_CPP, OURS
from kev_bench.plan import PREDECESSORS
from kev_bench.results import Counts, EngineResult, Generation, ModelResult, Results, Scaling, ScalingPoint, Times
from kev_bench.workloads import CORE_WORKLOADS
from kev_mlx.text import printable

# Upstream's PyTorch path on an M5, Qwen3.5 then Qwen3, in milliseconds. From Kev's README of September 2026.
PUBLISHED = {"0.8b": (329, 123), "4b": (779, 174), "9b": (2000, 300)}
ROUGH = {"9b"}
NOTHING = "–"


def markdown(results: Results) -> str:
    return "\n\n".join(_blocks(results))


def _blocks(results: Results) -> Iterator[str]:
    yield "## kev-mlx bench"
    yield "\n".join(f"- **{name}:** {_plain(fact)}" for name, fact in results.machine.items())
    yield "\n".join(f"> - {note}" for note in (*results.caveats, *results.notes))
    for model in results.models:
        yield f"### {_plain(title(model))}"
        yield "Precision: " + ", ".join(f"{engine} {kind}" for engine, kind in model.precisions.items()) + "."
        yield from _times(model, results.repeats)
        yield from _memory(model)
        yield f"Counts for one call on Metal, at all {model.depth} layers. They are traced, not run."
        yield counts_table(model.counts)
        yield from _kernels(model)
    if results.generations:
        yield from _generations(results.generations)
    if results.scaling:
        yield from _scaling(results.scaling)
    if results.training:
        yield "### Training"
        yield table(
            ["Run", "One step on a `standard` record"], ([*map(_plain, row)] for row in results.training.items())
        )


def title(model: ModelResult) -> str:
    return f"{model.name}, {_layers(model.layers, model.depth)}"


def _times(model: ModelResult, repeats: int) -> Iterator[str]:
    yield (
        f"Milliseconds, over {repeats} interleaved {'run' if repeats == 1 else 'runs'} after the first call. "
        "A ratio is a baseline's median over ours, and a difference is its largest from ours in any probability."
    )
    rows: list[list[object]] = []
    for name, workload in model.workloads.items():
        for engine, result in workload.engines.items():
            lead = [f"`{name}`", workload.tokens, workload.rows] if engine == OURS else ["", "", ""]
            rows.append([*lead, engine, *_spread(result.times), *_verdict(result)])
        if llama := workload.llama_cpp:
            ratio = llama.median_ms / workload.engines[OURS].times.median_ms
            rows.append(["", "", "", LLAMA_CPP, *_spread(llama), f"{ratio:.2f}x", "gives no answers"])
        if workload.floor and workload.floor_ratio:
            share = f"{1 / workload.floor_ratio:.0%} of ours ({workload.floor_ratio:.2f}x)"
            rows.append(["", "", "", "matmul floor", *_spread(workload.floor), share, ""])
    yield table(
        ["Workload", "Tokens", "Our rows", "Engine", "Median", "Spread", "First call", "Ratio", "Difference"], rows
    )
    if means := [f"**{mean:.2f}x** against {engine}" for engine, mean in model.geometric_means.items()]:
        names = ", ".join(f"`{name}`" for name in model.workloads if name in CORE_WORKLOADS)
        yield f"Geometric mean of {names}: {', '.join(means)}."


def _spread(times: Times) -> list[str]:
    lowest, highest = milliseconds(min(times.runs_ms)), milliseconds(max(times.runs_ms))
    return [milliseconds(times.median_ms), f"{lowest} to {highest}", milliseconds(times.first_ms)]


def _verdict(result: EngineResult) -> list[str]:
    if result.difference is None:
        return ["", ""]
    if result.ratio is None:
        return ["none: they disagree", f"{result.difference:.0e}, over {result.tolerance:g}"]
    return [f"{result.ratio:.2f}x", f"{result.difference:.0e}"]


def _memory(model: ModelResult) -> Iterator[str]:
    yield "Megabytes. Working memory is the most that one call adds, and the peak is that plus the engine's weights."
    rows = []
    for name, workload in model.workloads.items():
        ours = workload.engines[OURS].working_bytes or 0
        for engine, result in workload.engines.items():
            if result.working_bytes is None:
                continue
            fair = result.working_bytes_without_loop or result.working_bytes
            share = f"{ours / fair:.2f}" if result.ratio and fair else ""
            sizes = result.working_bytes, result.working_bytes_without_loop, result.peak_bytes
            rows.append([f"`{name}`" if engine == OURS else "", engine, *map(_megabytes, sizes), share])
    yield table(["Workload", "Engine", "Working", "Without its per-token CPU loop", "Peak", "Ours over theirs"], rows)


def counts_table(counts: dict[str, dict[str, Counts]]) -> str:
    rows = [
        [
            *(f"`{name}`" if engine == OURS else "", engine, each.passes, each.rows, each.padded_rows),
            *(each.launches, each.launches_before_answer, each.matmuls, _megabytes(each.moved_bytes)),
        ]
        for name, engines in counts.items()
        for engine, each in engines.items()
    ]
    work = ["Launches", "Before the answer", "Matmuls", "MB outside matmuls"]
    return table(["Workload", "Engine", "Passes", "Rows", "Padded rows", *work], rows)


def _kernels(model: ModelResult) -> Iterator[str]:
    rows = []
    for verdict in model.kernels:
        lead = [verdict.kernel, verdict.shape]
        if verdict.failure:
            rows.append([*lead, *[NOTHING] * 4, _plain(verdict.reason)])
        for kind, timing in verdict.timings.items():
            times = f"{timing.metal_ms:.2f}", f"{timing.ops_ms:.2f}", f"{timing.ops_ms / timing.metal_ms:.2f}x"
            rows.append([*lead, kind, *times, "Metal" if kind in verdict.wins else "ops"])
    if rows:
        yield "The Metal route beside the ops route: milliseconds for one layer's call, from the first-run check."
        yield table(["Kernel", "Shape", "Pass", "Metal", "Ops", "Ratio", "Used"], rows)


def _generations(generations: dict[str, Generation]) -> Iterator[str]:
    yield "### Qwen3.5 beside Qwen3"
    yield (
        "Median milliseconds for `standard` on kev-mlx. The last two columns are **published** in Kev's README "
        "(September 2026) for upstream's PyTorch path on an M5; they were not measured here."
    )
    rows = []
    for size, (new, old) in PUBLISHED.items():
        measured = ["not run", "not run", NOTHING]
        if found := generations.get(size):
            ratio = f"{found.ratio:.2f}x" + ("" if found.interleaved else " (not interleaved)")
            pair = found.qwen35, found.qwen3
            measured = [*(f"{milliseconds(m.times.median_ms)} ({_layers(m.layers, m.depth)})" for m in pair), ratio]
        about = "about " * (size in ROUGH)
        rows.append([f"{size} / {PREDECESSORS[size]}", *measured, f"{about}{new} / {old}", f"{about}{new / old:.1f}x"])
    yield table(["Models", "Qwen3.5", "Qwen3", "Ratio", "Published: PyTorch, M5", "Published ratio"], rows)


def _scaling(scaling: Scaling) -> Iterator[str]:
    def start(point: ScalingPoint) -> list[object]:
        return [point.size, milliseconds(point.ms), f"{point.ms / point.tokens:.3f}"]

    yield "### Scaling"
    yield f"Yes/no questions about a new state, on {_plain(scaling.model)} with {scaling.layers} layers. One run each."
    yield table(
        ["Questions", "ms", "ms a token", "Tokens", "Working MB", "Peak MB"],
        ([*start(g), g.tokens, _megabytes(g.working_bytes), _megabytes(g.peak_bytes)] for g in scaling.questions),
    )
    yield "Longer states, on a small random model. One run each."
    yield table(
        ["State tokens", "ms", "ms a token", "Working MB", "Keys and values, MB", "The rest, MB"],
        (
            [*start(g), *map(_megabytes, (g.working_bytes, g.key_value_bytes, g.working_bytes - g.key_value_bytes))]
            for g in scaling.states
        ),
    )
    yield f"Tickets that share a {scaling.preamble_tokens}-token preamble, one after another."
    yield table(
        ["Ticket", "Tokens", "Rows computed"], ([n, t.tokens, t.rows] for n, t in enumerate(scaling.tickets, 1))
    )
    startup = scaling.startup
    yield table(
        ["The converted model, in a new process", "ms"],
        [
            ["From starting Python to ready, the first-run check apart", milliseconds(startup.ready_ms)],
            ["Reading its weights alone", milliseconds(startup.reading_ms)],
            ["A `ticket` over HTTP, less the model's time, median", f"{startup.serving_overhead_ms:.2f}"],
            ["Of that, tokenizing and building the response, as `decide` also does", f"{startup.protocol_ms:.2f}"],
        ],
    )


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """A Markdown table. Columns in which every entry starts with a digit are right-aligned."""
    body = [[f"{cell:,}" if isinstance(cell, int) else str(cell) for cell in row] for row in rows]
    columns = []
    for name, *cells in zip(header, *body, strict=True):
        width = max(3, len(name), *map(len, cells))
        numeric = all(cell[0].isdigit() for cell in cells if cell not in ("", NOTHING))
        pad = str.rjust if numeric else str.ljust
        rule = "-" * (width - 1) + (":" if numeric else "-")
        columns.append([pad(cell, width) for cell in (name, rule, *cells)])
    return "\n".join(f"| {' | '.join(line)} |" for line in zip(*columns, strict=True))


def milliseconds(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}"


def _megabytes(count: int | None) -> str:
    return NOTHING if count is None else f"{count / 1e6:,.1f}"


def _layers(layers: int, depth: int) -> str:
    return f"{layers} layers" if layers == depth else f"{layers} of {depth} layers"


def _plain(text: str) -> str:
    """A folder's name or an error message must not turn into markup, or control the terminal."""
    return re.sub(r"[\\`*<\[|]", r"\\\g<0>", printable(text))
