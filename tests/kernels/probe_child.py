"""The first-run check's child under the emulator: `python -m tests.kernels.probe_child OLD NEW KERNEL ...`.

OLD becomes NEW in the kernels' source. The passes are small, and the kernel is said to win the first class alone.
"""

import resource
import sys

from kev_kernels import probe
from kev_kernels.samples import request
from kev_kernels.tree import Tree
from kev_kernels.verdicts import Timing
from tests.support.emulator import emulated

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    timings = iter([Timing(metal_ms=1, ops_ms=2), Timing(metal_ms=2, ops_ms=1)])
    classes = probe.typical_trees
    probe.typical_trees = lambda shape: dict.fromkeys(list(classes(shape))[:2], Tree(request([9], [2])))
    probe._time = lambda call: next(timings)
    with emulated(edit=sys.argv[1:3]):
        probe.main(*sys.argv[3:])
