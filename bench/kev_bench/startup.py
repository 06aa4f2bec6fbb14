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
LOAD = "import kev_mlx; kev_mlx.load(folder, dtype=dtype)"
READ = """
import kev_mlx.engine, kev_convert, mlx.core, pathlib
model, began = kev_convert.Converted.open(pathlib.Path(folder)), time.time()
kev_mlx.engine.on_mlx_thread(lambda: mlx.core.eval(model.weights()))
"""
STARTS = 3
REQUESTS = 21


def measure_startup(model: Converted) -> Startup:
    """The first-run check must already be on record, as it is once an engine of these dimensions has started."""
    ready, reading = zip(*((_time(LOAD, model), _time(READ, model)) for _ in range(STARTS)), strict=True)
    overhead, protocol = _serving_overhead(model)
    return Startup(
        ready_ms=median(ready), reading_ms=median(reading), serving_overhead_ms=overhead, protocol_ms=protocol
    )


def _time(script: str, model: Converted) -> float:
    """Milliseconds to the script's end from starting Python, or from when the script sets `began`."""
    script = f"import sys, time; folder, dtype, began = sys.argv[1:]\n{script}\nprint(time.time() - float(began))"
    command = [sys.executable, "-P", "-c", script, str(model.folder), model.manifest.dtype, str(time.time())]
    child = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    if child.returncode:
        raise KevError("The converted model did not load in a new process.")
    return 1000 * float(child.stdout)


def _serving_overhead(model: Converted) -> tuple[float, float]:
    """From sending a request to having its answer, less the model's time; and the protocol's part of that."""
    overheads, protocols = [], []
    with (
        ServerProcess("--model", model.folder, "--dtype", model.manifest.dtype) as server,
        closing(server.ready().connect()) as connection,
    ):
        for [request] in islice(calls_of("ticket", model.tokenizer()), REQUESTS):
            began = time.perf_counter()
            server.send(connection, "/v1/systemone", request)
            response = connection.getresponse()
            answer = response.read()
            elapsed_ms = 1000 * (time.perf_counter() - began)
            if response.status != 200:
                raise KevError(f"The benchmark's server answered {response.status}: {answer.decode()}")
            timing = response.headers["server-timing"]
            stages = {name: float(ms) for name, ms in re.findall(r"(\w+);dur=([\d.]+)", timing)}
            overheads.append(elapsed_ms - stages["model"])
            protocols.append(stages["tokenize"] + stages["respond"])
    return median(overheads), median(protocols)
