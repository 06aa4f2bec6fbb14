"""A converted model in a new process: how soon it is ready, and what serving it over HTTP adds to a request."""

import re
import subprocess
import sys
import time
from contextlib import closing
from itertools import islice
from statistics import median

from kev_bench.results import Startup
from kev_bench.server_process import ServerProcess
from kev_bench.workloads import calls_of
from kev_convert import Converted
from kev_mlx.errors import KevError

# Both run in a new process, since memory that was used before is much quicker to fill.
PRINT_WHEN_LOADED = "import sys, time, kev_mlx; kev_mlx.load(sys.argv[1], dtype=sys.argv[2]); print(time.time())"
PRINT_READING_SECONDS = """
import pathlib, sys, timeit, kev_mlx.engine, kev_convert, mlx.core
model = kev_convert.Converted.open(pathlib.Path(sys.argv[1]))
print(kev_mlx.engine.on_mlx_thread(lambda: timeit.timeit(lambda: mlx.core.eval(model.weights()), number=1)))
"""
STARTS = 3
REQUESTS = 21


def measure_startup(model: Converted) -> Startup:
    """Time starting and serving. An engine of these dimensions must have started before, to do the first-run check."""
    ready, reading = [], []
    for _ in range(STARTS):
        began = time.time()
        ready.append(1000 * (_run_script(PRINT_WHEN_LOADED, model) - began))
        reading.append(1000 * _run_script(PRINT_READING_SECONDS, model))
    overhead, protocol = _serving_overhead(model)
    return Startup(
        ready_ms=median(ready), reading_ms=median(reading), serving_overhead_ms=overhead, protocol_ms=protocol
    )


def _run_script(script: str, model: Converted) -> float:
    command = [sys.executable, "-P", "-c", script, str(model.folder), model.manifest.dtype]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if child.returncode:
        raise KevError("The converted model did not load in a new process.")
    return float(child.stdout)


def _serving_overhead(model: Converted) -> tuple[float, float]:
    """The median round trip less the model's time, and the part of that spent tokenizing and responding."""
    overheads, protocols = [], []
    with (
        ServerProcess("--model", model.folder, "--dtype", model.manifest.dtype) as server,
        closing(server.ready().connect()) as connection,
    ):
        for [request] in islice(calls_of("ticket", model.tokenizer()), REQUESTS):
            _, headers, elapsed_ms = server.ask(connection, "/v1/systemone", request)
            stages = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", headers["server-timing"])}
            overheads.append(elapsed_ms - stages["model"])
            protocols.append(stages["tokenize"] + stages["respond"])
    return median(overheads), median(protocols)
