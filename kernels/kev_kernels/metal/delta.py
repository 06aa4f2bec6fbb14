"""Gated DeltaNet in at most four launches: prepare every chunk, scan the trunks, scan the branches, normalise."""

from itertools import accumulate
from typing import NamedTuple

import mlx.core as mx
import numpy as np

from kev_kernels.metal.launch import DEVICE_SIZE, SIMD, launch, table
from kev_kernels.ops import OPS
from kev_kernels.route import DeltaInputs, DeltaWeights
from kev_kernels.shapes import DeltaShape
from kev_kernels.tree import DeltaState, Prefix, Segment, Tree, once_per_pass

CHUNK, TERMS = 8, 76  # as in common.metal
CHUNK_STEP = 2  # a launch's chunks are a multiple of this, so that MLX's buffer pool sees few sizes
THREADS = 128
# q, k and v pass between launches as unit vectors in 16-bit fixed point, which is several times as precise as fp16.
FIXED_POINT_UNIT = 32_000
NOWHERE, IN_PREFIXES, IN_TRUNKS, IN_THIS_LAUNCH = range(4)  # as in delta_scan.metal


class Scan(NamedTuple):
    """One launch of delta_scan, whose comment gives the tables' columns."""

    jobs: mx.array
    segments: mx.array
    job_count: int
    chunks: slice
    saved_count: int


class DeltaPlan(NamedTuple):
    chunks: mx.array  # see delta_prepare.metal
    places: mx.array  # see delta_finish.metal
    scans: list[Scan]  # of the trunks if there are any, then of the branches if there are any
    branch_parents: slice  # the trunks' saved matrices that branches start from


def supports(shape: DeltaShape) -> bool:
    """Heads must be whole tiles, and a matrix row must fit in the registers of four lanes."""
    return shape.key_dim % 8 == shape.value_dim % 8 == 0 and shape.key_dim <= 256 and shape.conv_width > 1


def gated_delta(
    tree: Tree, inputs: DeltaInputs, weights: DeltaWeights, past: DeltaState | None
) -> tuple[mx.array, DeltaState | None]:
    shape = DeltaShape.of(weights)
    if not supports(shape):
        return OPS.gated_delta(tree, inputs, weights, past)
    key_heads, value_heads, key_dim, value_dim, width = shape
    heads = {"HK": key_heads, "HV": value_heads, "DK": key_dim, "DV": value_dim}
    (rows, channels), dtype, kept = inputs.qkv.shape, inputs.qkv.dtype, len(tree.kept)
    feature_type, unit = (mx.float32, 1) if dtype == mx.float32 else (mx.int16, FIXED_POINT_UNIT)
    plan = _plan(tree, width)
    chunks = plan.scans[-1].chunks.stop

    # Metal needs a buffer for every argument, so any array of the right type stands in for one that is not used.
    *prepared, tails = launch(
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
            "features": ((chunks, channels, CHUNK), feature_type),
            "value_scales": ((chunks, value_heads * value_dim), mx.float32),
            "terms": ((chunks, value_heads, TERMS, 2), mx.float32),
            "kept_tails": ((kept, width - 1, channels) if kept else (DEVICE_SIZE,), dtype),
        },
        template={"T": dtype, "Feature": feature_type, "UNIT": unit, **heads, "W": width, "THREADS": THREADS},
        grid=(THREADS, key_heads, chunks),
        threadgroup=(THREADS, 1, 1),
    )

    mixed: list[mx.array] = []
    matrices: list[mx.array] = []
    for scan in plan.scans:
        features, value_scales, terms = (array[scan.chunks] for array in prepared)
        saved = (scan.saved_count, value_heads, value_dim, key_dim) if scan.saved_count else (DEVICE_SIZE,)
        outputs = launch(
            "delta_scan",
            inputs={
                "features": features,
                "value_scales": value_scales,
                "terms": terms,
                "prefix_states": past.matrices if past else terms,
                "trunk_states": matrices[0][plan.branch_parents] if matrices else terms,
                "jobs": scan.jobs,
                "segments": scan.segments,
            },
            outputs={
                "mixed": ((len(terms) * CHUNK, value_heads * value_dim), mx.float32),
                "final_states": (saved, mx.float32),
            },
            template={"Feature": feature_type, **heads},
            grid=(SIMD, value_heads * value_dim // 8, scan.job_count),
            threadgroup=(SIMD, THREADS // SIMD, 1),
        )
        mixed.append(outputs[0])
        matrices.append(outputs[1])

    (out,) = launch(
        "delta_finish",
        inputs={
            "trunks": mixed[0],
            "branches": mixed[-1],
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
    if not kept:
        return out, None
    # The kept trunks come first. A slice would keep the others' matrices alive until the pass ends.
    return out, DeltaState(matrices[0] if len(matrices[0]) == kept else matrices[0][mx.array(np.arange(kept))], tails)


@once_per_pass
def _plan(tree: Tree, width: int) -> DeltaPlan:
    """Chunks are numbered job by job. Trunks that continue one another are one job; each branch is its own."""
    saved = {trunk: index for index, trunk in enumerate(dict.fromkeys([*tree.kept, *tree.trunks]))}
    roots: dict[Segment | Prefix | None, Segment] = {}
    families: dict[Segment, list[Segment]] = {}
    for trunk in tree.trunks:
        roots[trunk] = roots.get(trunk.parent, trunk)
        families.setdefault(roots[trunk], []).append(trunk)
    branches = [segment for segment in tree.segments if segment not in saved]
    parents = [saved[branch.parent] for branch in branches if isinstance(branch.parent, Segment)] or [0]

    prefixes = {prefix: index for index, prefix in enumerate(tree.prefixes)}
    places = np.empty(len(tree.tokens), np.int32)
    chunks: list[tuple[int, int, int]] = []  # first row, token count, kept tail

    def initial_matrix(segment: Segment) -> tuple[int, int]:
        if not isinstance(parent := segment.parent, Segment):
            return (NOWHERE, 0) if parent is None else (IN_PREFIXES, prefixes[parent])
        return (IN_THIS_LAUNCH, saved[parent]) if segment in saved else (IN_TRUNKS, saved[parent] - min(parents))

    def lay_out(jobs: list[list[Segment]]) -> Scan:
        first, entries, sizes = len(chunks), [], list(map(len, jobs))
        for segment in (segment for job in jobs for segment in job):
            rows, begin = tree.rows[segment], len(chunks) - first
            padded = begin * CHUNK + np.arange(len(rows))
            places[rows.start : rows.stop] = padded if segment in saved else -1 - padded
            *whole, final = rows[::CHUNK]
            chunks.extend((start, CHUNK, -1) for start in whole)
            chunks.append((final, rows.stop - final, saved[segment] if segment.keep else -1))
            entries.append((begin, len(chunks) - first, *initial_matrix(segment), saved.get(segment, -1)))
        if spare := -len(chunks) % CHUNK_STEP:  # one more job, of empty chunks
            entries.append((len(chunks) - first, len(chunks) - first + spare, NOWHERE, 0, -1))
            chunks.extend([(0, 0, -1)] * spare)
            sizes.append(1)
        starts, saved_count = table(list(accumulate(sizes, initial=0))), len(saved) if jobs[0][0] in saved else 0
        return Scan(starts, table(entries), len(sizes), slice(first, len(chunks)), saved_count)

    scans = [lay_out(jobs) for jobs in (list(families.values()), [[branch] for branch in branches]) if jobs]
    return DeltaPlan(_chunk_table(tree, width, chunks), table(places), scans, slice(min(parents), max(parents) + 1))


def _chunk_table(tree: Tree, width: int, chunks: list[tuple[int, int, int]]) -> mx.array:
    starts, counts, kept = np.array(chunks).T
    rows, tail_rows = len(tree.tokens), len(tree.prefixes) * (width - 1)
    taps = tree.taps(width)[0][starts, :-1]
    earlier = np.select([taps < rows, taps < rows + tail_rows], [taps, -2 - (taps - rows)], -1)
    own = np.where(np.arange(CHUNK) < counts[:, None], starts[:, None] + np.arange(CHUNK), -1)
    return table(np.column_stack([counts, kept, earlier, own]))
