"""Shares work between threads, each with a BLAS of one thread.

A BLAS's own threads spin while they wait for its next call, which takes their cores from all the work between calls.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from functools import cache
from queue import SimpleQueue
from threading import Thread
from typing import Any, TypeVar

import numpy as np
from threadpoolctl import ThreadpoolController

T = TypeVar("T")

_blas = ThreadpoolController().select(user_api="blas")
# As many as the BLAS would use, so OPENBLAS_NUM_THREADS and the process's CPU affinity both apply.
THREADS: int = min((library["num_threads"] for library in _blas.info()), default=1)
LEAST_ELEMENTS = 2**16  # for a thread to be worth waking


def slices(length: int, shortest: int, rounds: int = 1) -> list[slice]:
    """Equal parts of `range(length)`: `rounds` for each thread, unless they would be shorter than `shortest`."""
    parts = max(1, min(rounds * THREADS, length // shortest))
    return [slice(length * part // parts, length * (part + 1) // parts) for part in range(parts)]


def in_parallel(work: Callable[[T], object], tasks: Sequence[T]) -> None:
    """The calling thread takes tasks too, so it never waits for a thread that has not started."""
    remaining = iter(tasks)

    def take_tasks() -> None:
        with np.errstate(all="ignore"):  # the engine checks that a pass's results are finite
            for task in remaining:
                work(task)

    helpers: list[Future[None]] = [Future() for _ in range(min(THREADS, len(tasks)) - 1)]
    with _blas.limit(limits=1):
        for future in helpers:
            _requests(THREADS).put((future, take_tasks))
        try:
            take_tasks()
        finally:
            for future in helpers:
                if not future.cancel():
                    future.result()


@cache
def _requests(threads: int) -> SimpleQueue[Any]:
    """Start the workers, and return their queue. A `ThreadPoolExecutor` would stop when the main thread ends."""
    requests: SimpleQueue[Any] = SimpleQueue()
    for _ in range(threads - 1):
        Thread(target=_serve, args=[requests], name="kev-cpu", daemon=True).start()
    return requests


def _serve(requests: SimpleQueue[Any]) -> None:
    while True:
        future, function = requests.get()
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        del future, function  # they refer to a pass's arrays
