"""The child process of the first-run check: `python -m kev_kernels.probe KERNEL DTYPE DIMENSION...`.

It prints the verdict on a kernel that is right. Otherwise it exits with the reason, unless the kernel kills it first.
"""

import sys
import time

import mlx.core as mx

from kev_kernels.metal import METAL, attention, delta
from kev_kernels.ops import OPS
from kev_kernels.samples import TOLERANCES, Call, call_on, distance, prefix, request, segment
from kev_kernels.shapes import AttentionShape, DeltaShape
from kev_kernels.tree import Tree
from kev_kernels.verdicts import Timing, Verdict

REPEATS = 7


def awkward_trees() -> list[Tree]:
    """Between them they reach every variant that MLX compiles for one shape and type."""
    unkept = segment(17)
    mixed = [*request([33, 2], [1, 7, 9]), *request([3], [8], prefix(31, 6)), unkept, segment(2, unkept)]
    return [Tree([segment(1)]), Tree(mixed), Tree(request([], [3], prefix(2 * attention.KEYS_PER_PART + 5)))]


def typical_trees(kernel: str) -> dict[str, Tree]:
    """A pass of each shape class."""
    questions = [24] * 5
    trees = {
        "short": request([222, 8], questions),
        "crowded": [part for _ in range(10) for part in request([25], questions[:3])],
        "long": request([1024], [], prefix(2048)),
    }
    if kernel == "attention":
        trees["cached"] = request([], questions, prefix(8192))
    return {name: Tree(segments) for name, segments in trees.items()}


def examine(shape: AttentionShape | DeltaShape, dtype: mx.Dtype) -> dict[str, Timing]:
    if not (delta.supports(shape) if isinstance(shape, DeltaShape) else attention.supports(shape)):
        sys.exit("it is not written for heads of this size")
    for tree in awkward_trees():
        _check(call_on(tree, shape, dtype), dtype)
    timings = {}
    for name, tree in typical_trees(shape.kernel).items():
        call = call_on(tree, shape, dtype)
        _check(call, dtype)
        timings[name] = _time(call)
    return timings


def _check(call: Call, dtype: mx.Dtype) -> None:
    apart = distance(call, METAL)
    if not apart <= TOLERANCES[dtype]:  # NaN fails too
        sys.exit(f"it is wrong: off the ops route's result by {apart:.2g} of its largest value")


def _time(call: Call) -> Timing:
    """The best of several turns. The routes alternate, so that both meet the same clock speeds."""
    best = [float("inf")] * 2
    for _ in range(REPEATS):
        for index, route in enumerate((METAL, OPS)):
            start = time.perf_counter()
            mx.eval(call.run(route))
            best[index] = min(best[index], 1000 * (time.perf_counter() - start))
    return Timing(metal_ms=best[0], ops_ms=best[1])


def main(kernel: str, dtype: str, *dimensions: str) -> None:
    shape = (AttentionShape if kernel == "attention" else DeltaShape)._make(map(int, dimensions))
    try:
        timings = examine(shape, getattr(mx, dtype))
    except (RuntimeError, ValueError) as error:  # how MLX reports what Metal refuses
        lines = str(error).splitlines()
        sys.exit("it failed: " + " ".join([*lines[:1], *[line for line in lines[1:] if "error" in line][:1]]))
    print(Verdict(kernel=kernel, shape=str(shape), dtype=dtype, timings=timings).model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
