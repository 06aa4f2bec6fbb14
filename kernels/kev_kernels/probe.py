"""The child process of the first-run check: `python -m kev_kernels.probe KERNEL DTYPE DIMENSION...`.

It prints a verdict. If the machine and not the kernel was at fault, it exits with the reason instead.
"""

import sys
import time

import mlx.core as mx

from kev_kernels.metal import METAL, attention, delta
from kev_kernels.ops import OPS
from kev_kernels.route import Route
from kev_kernels.samples import TOLERANCES, KernelCall, call_on, prefix, relative_error, request, segment
from kev_kernels.shapes import EVERY_PASS, KERNELS, AttentionShape, DeltaShape, KernelShape
from kev_kernels.tree import Tree
from kev_kernels.verdicts import Timing, Verdict, is_transient

CHAINED_CALLS = 8
MAX_ROUNDS = 5
ENOUGH_SECONDS = 1.0  # for timing one class


def edge_case_trees() -> list[Tree]:
    """Trees that together make MLX compile every variant of a kernel for one shape and type."""
    unkept = segment(17)
    mixed = [*request([33, 2], [1, 7, 9]), *request([3], [8], prefix(31, 6)), unkept, segment(2, unkept)]
    return [Tree([segment(1)]), Tree(mixed), Tree(request([], [3], prefix(2 * attention.KEYS_PER_PART + 5)))]


def typical_trees(shape: KernelShape) -> dict[str, Tree]:
    """A pass of each class."""
    questions = [24] * 5
    short = request([222, 8], questions)
    if not isinstance(shape, DeltaShape | AttentionShape):
        return {EVERY_PASS: Tree(short)}
    trees = {
        "short": short,
        "crowded": [part for _ in range(10) for part in request([25], questions[:3])],
        "long": request([1024], [], prefix(4096)),
    }
    if isinstance(shape, AttentionShape):
        trees |= {"full": request([1024], []), "cached": request([], questions, prefix(8192))}
    return {name: Tree(segments) for name, segments in trees.items()}


def examine(shape: KernelShape, dtype: mx.Dtype) -> dict[str, Timing]:
    """Check a kernel, then time it on each class of pass. Raises `ValueError` if it is wrong or cannot be launched."""
    if (isinstance(shape, DeltaShape) and not delta.supports(shape)) or (
        isinstance(shape, AttentionShape) and not attention.supports(shape)
    ):
        raise ValueError("it is not written for heads of this size")
    for tree in edge_case_trees():
        _check(call_on(tree, shape, dtype), dtype)
    timings = {}
    for name, tree in typical_trees(shape).items():
        call = call_on(tree, shape, dtype)
        _check(call, dtype)
        timings[name] = _time(call)
    return timings


def _check(call: KernelCall, dtype: mx.Dtype) -> None:
    error = relative_error(call, METAL)
    if not error <= TOLERANCES[dtype]:  # NaN fails too
        raise ValueError(f"it is wrong: off the ops route's result by {error:.2g} of its largest value")


def _time(call: KernelCall) -> Timing:
    """The best of a few rounds. The routes alternate, so that changes of clock speed affect both alike."""
    mx.eval(call.after(call.run(OPS)[0]).run(OPS))  # builds its kernels; the check has built Metal's
    rounds: list[tuple[float, float]] = []
    deadline = time.perf_counter() + ENOUGH_SECONDS
    while not rounds or (len(rounds) < MAX_ROUNDS and time.perf_counter() < deadline):
        rounds.append((_milliseconds(call, METAL), _milliseconds(call, OPS)))
    metal_ms, ops_ms = map(min, zip(*rounds, strict=True))
    return Timing(metal_ms=metal_ms, ops_ms=ops_ms)


def _milliseconds(call: KernelCall, route: Route) -> float:
    """The time of one call in a chain. As in a real pass, Python builds each call while the GPU runs the last."""
    start = time.perf_counter()
    for _ in range(CHAINED_CALLS):
        outputs = call.run(route)
        mx.async_eval(outputs)
        call = call.after(outputs[0])
    mx.eval(outputs)
    return 1000 * (time.perf_counter() - start) / CHAINED_CALLS


def main(kernel: str, dtype: str, *dimensions: str) -> None:
    [shape] = (kind._make(map(int, dimensions)) for kind, name in KERNELS.items() if name == kernel)
    verdict = Verdict(kernel=kernel, shape=str(shape), dtype=dtype)
    try:
        verdict.timings = examine(shape, getattr(mx, dtype))
    except ValueError as error:
        verdict.failure = str(error)
    except RuntimeError as error:  # how MLX reports what Metal refuses
        first, *others = str(error).splitlines()
        verdict.failure = " ".join(["it failed:", first, *[line for line in others if "error" in line][:1]])
        if is_transient(str(error)):
            sys.exit(f"its check was cut short: {first}")
    print(verdict.model_dump_json())


if __name__ == "__main__":
    main(*sys.argv[1:])
