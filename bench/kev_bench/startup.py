"""A converted model in a new process: how soon it is ready, and what serving it over HTTP adds to a request."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from itertools import islice
from statistics import median

import mlx.core as mx

from kev_bench.results import Startup
from kev_bench.workloads import calls_of
from kev_convert import Converted
from kev_mlx.engine import on_mlx_thread
from kev_mlx.errors import KevError

LOAD = "import sys, kev_mlx; kev_mlx.load(sys.argv[1]); print('Ready', flush=True)"
COMMAND_LINE = "from kev_mlx.cli import main; main()"
REQUESTS = 21


def measure_startup(model: Converted) -> Startup:
    """The first-run check must already be on record, as it is once an engine of these dimensions has started."""
    began = time.perf_counter()
    on_mlx_thread(lambda: mx.eval(model.weights()))
    read = time.perf_counter()
    with _python(LOAD, str(model.folder), until="^Ready"):
        ready = time.perf_counter()
    return Startup(
        ready_ms=1000 * (ready - read), reading_ms=1000 * (read - began), serving_overhead_ms=_serving_overhead(model)
    )


def _serving_overhead(model: Converted) -> float:
    """From sending a request to having its answer, less the time that the answer says the model took."""
    arguments, overheads = ("serve", "--model", str(model.folder), "--port", "0"), []
    with (
        _python(COMMAND_LINE, *arguments, until=r"Ready on http://127\.0\.0\.1:(\d+)") as ready,
        closing(HTTPConnection("127.0.0.1", int(ready[1]))) as connection,
    ):
        for [request] in islice(calls_of("ticket", model.tokenizer()), REQUESTS):
            body = json.dumps(request).encode()
            began = time.perf_counter()
            connection.request("POST", "/v1/systemone", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            answer = response.read()
            elapsed_ms = 1000 * (time.perf_counter() - began)
            if response.status != 200:
                raise KevError(f"The benchmark's server answered {response.status}: {answer.decode()}")
            overheads.append(elapsed_ms - float(json.loads(answer)["latency_ms"]))
    return median(overheads)


@contextmanager
def _python(code: str, *arguments: str, until: str) -> Iterator[re.Match[str]]:
    """Run `code` for the length of the block, which begins once it has printed a line that matches."""
    environment = {name: value for name, value in os.environ.items() if name not in ("KEV_API_KEY", "KEV_DTYPE")}
    command, printed = [sys.executable, "-P", "-c", code, *arguments], []
    with subprocess.Popen(
        command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as child:
        try:
            for line in child.stdout or ():
                if match := re.search(until, line):
                    yield match
                    return
                printed.append(line)
            raise KevError(f"The model did not start in a new process:\n{''.join(printed)}")
        finally:
            child.kill()
