"""Gated DeltaNet in at most four launches: prepare every chunk, scan the trunks, scan the branches, normalise."""

from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_kernels.metal.launch import DEVICE_SIZE, SIMD, launch, table
from kev_kernels.ops import OPS
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.shapes import DeltaShape
from kev_kernels.tree import Prefix, Recurrent, Segment, Tree, once_per_pass

CHUNK, TERM_COUNT = 8, 6  # as in common.metal
THREADS = 128
NOWHERE, IN_PREFIXES, IN_TRUNKS, IN_THIS_LAUNCH = range(4)  # as in delta_scan.metal


class Scan(NamedTuple):
    """One launch of delta_scan, whose comment gives the tables' columns."""

    jobs: mx.array
    segments: mx.array
    job_count: int
    chunk_count: int
    saved_count: int


class Plan(NamedTuple):
    chunks: mx.array  # see delta_prepare.metal
    places: mx.array  # see delta_finish.metal
    trunks: Scan
    branches: Scan


def supports(shape: DeltaShape) -> bool:
    """Heads must be whole tiles, and a matrix row must fit in the registers of four lanes."""
    return shape.key_dim % 8 == shape.value_dim % 8 == 0 and shape.key_dim <= 256 and shape.conv_width > 1


def gated_delta(
    tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: Recurrent | None
) -> tuple[mx.array, Recurrent | None]:
    shape = DeltaShape.of(weights)
    if not supports(shape):
        return OPS.gated_delta(tree, inputs, weights, past)
    key_heads, value_heads, key_dim, value_dim, width = shape
    heads = {"HK": key_heads, "HV": value_heads, "DK": key_dim, "DV": value_dim}
    (rows, channels), dtype, kept = inputs.qkv.shape, inputs.qkv.dtype, len(tree.kept)
    plan = _plan(tree, width)
    chunks = plan.trunks.chunk_count + plan.branches.chunk_count

    # Metal needs a buffer for every argument, so any array of the right type stands in for one that is not used.
    features, terms, tails = launch(
        "delta_prepare",
        inputs={
            "qkv": inputs.qkv,
            "a": inputs.a,
            "b": inputs.b,
            "tails": past.tails if past else inputs.qkv,
            "conv": weights.conv,
            "a_log": weights.a_log,
            "dt_bias": weights.dt_bias,
            "chunks": plan.chunks,
        },
        outputs={
            "features": ((chunks, channels, CHUNK), mx.float32),
            "terms": ((chunks, value_heads, TERM_COUNT, SIMD, 2), mx.float32),
            "kept_tails": ((kept, width - 1, channels) if kept else (DEVICE_SIZE,), dtype),
        },
        template={"T": dtype, **heads, "W": width, "THREADS": THREADS},
        grid=(THREADS, key_heads, chunks),
        threadgroup=(THREADS, 1, 1),
    )

    def run(scan: Scan, trunk_states: mx.array) -> list[mx.array]:
        if not scan.job_count:
            return [features, features]
        saved = (scan.saved_count, value_heads, value_dim, key_dim) if scan.saved_count else (DEVICE_SIZE,)
        return launch(
            "delta_scan",
            inputs={
                "features": features,
                "terms": terms,
                "prefix_states": past.matrices if past else features,
                "trunk_states": trunk_states,
                "jobs": scan.jobs,
                "segments": scan.segments,
            },
            outputs={
                "mixed": ((scan.chunk_count * CHUNK, value_heads * value_dim), mx.float32),
                "final_states": (saved, mx.float32),
            },
            template=heads,
            grid=(SIMD, value_heads * value_dim // 8, scan.job_count),
            threadgroup=(SIMD, THREADS // SIMD, 1),
        )

    trunks, matrices = run(plan.trunks, features)
    branches, _ = run(plan.branches, matrices)
    (out,) = launch(
        "delta_finish",
        inputs={
            "trunks": trunks,
            "branches": branches,
            "places": plan.places,
            "z": inputs.z,
            "gain": weights.norm,
            "eps": mx.array(weights.eps, mx.float32),
        },
        outputs={"out": (inputs.z.shape, dtype)},
        template={"T": dtype, "HV": value_heads, "DV": value_dim},
        grid=(SIMD, value_heads, rows),
        threadgroup=(SIMD, THREADS // SIMD, 1),
    )
    return out, Recurrent(matrices[:kept], tails) if kept else None


@once_per_pass
def _plan(tree: Tree, width: int) -> Plan:
    """Chunks are numbered job by job. Trunks that continue one another are one job; each branch is its own."""
    saved = {trunk: index for index, trunk in enumerate(dict.fromkeys([*tree.kept, *tree.trunks]))}
    roots: dict[Segment | Prefix | None, Segment] = {}
    families: dict[Segment, list[Segment]] = {}
    for trunk in tree.trunks:
        roots[trunk] = roots.get(trunk.parent, trunk)
        families.setdefault(roots[trunk], []).append(trunk)
    branches = [[segment] for segment in tree.segments if segment not in saved]

    prefixes = {prefix: index for index, prefix in enumerate(tree.prefixes)}
    places = np.empty(len(tree.tokens), np.int32)
    chunks: list[tuple[int, int, int]] = []  # first row, token count, kept tail

    def lay_out(jobs: list[list[Segment]], *, trunks: bool) -> Scan:
        first_chunk, entries = len(chunks), []
        for segment in (segment for job in jobs for segment in job):
            rows, begin, parent = tree.rows[segment], len(chunks), segment.parent
            padded = (begin - first_chunk) * CHUNK + np.arange(len(rows))
            places[rows.start : rows.stop] = padded if trunks else -1 - padded
            *whole, final = rows[::CHUNK]
            chunks.extend((start, CHUNK, -1) for start in whole)
            chunks.append((final, rows.stop - final, saved[segment] if segment.keep else -1))
            if isinstance(parent, Segment):
                entering = (IN_THIS_LAUNCH if trunks else IN_TRUNKS, saved[parent])
            else:
                entering = (NOWHERE, 0) if parent is None else (IN_PREFIXES, prefixes[parent])
            entries.append((begin, len(chunks), *entering, saved.get(segment, -1)))
        starts = table(list(accumulate(map(len, jobs), initial=0)))
        return Scan(starts, table(entries), len(jobs), len(chunks) - first_chunk, len(saved) if trunks else 0)

    scans = lay_out(list(families.values()), trunks=True), lay_out(branches, trunks=False)
    return Plan(_chunk_table(tree, width, chunks), table(places), *scans)


def _chunk_table(tree: Tree, width: int, chunks: list[tuple[int, int, int]]) -> mx.array:
    starts, counts, kept = np.array(chunks).T
    rows, tail_rows = len(tree.tokens), len(tree.prefixes) * (width - 1)
    taps = tree.taps(width)[0][starts, :-1]
    earlier = np.select([taps < rows, taps < rows + tail_rows], [taps, -2 - (taps - rows)], -1)
    own = np.where(np.arange(CHUNK) < counts[:, None], starts[:, None] + np.arange(CHUNK), -1)
    return table(np.column_stack([counts, kept, earlier, own]))
