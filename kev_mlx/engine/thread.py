"""One thread does all of a process's MLX work: a stream belongs to its thread, and several models share one GPU.

It is not a `ThreadPoolExecutor`, which refuses work once the main thread ends, while a user's threads may still run.
"""

import atexit
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Thread
from typing import TypeVar

import mlx.core as mx

Result = TypeVar("Result")

_tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()


def schedule(task: Callable[[], None]) -> None:
    """Run `task`, which must not raise, after those already waiting."""
    _tasks.put(task)


def on_mlx_thread(work: Callable[[], Result]) -> Result:
    """Run `work` between two passes, and wait for it."""
    future: Future[Result] = Future()

    def task() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    schedule(task)
    return future.result()


def _serve() -> None:
    while task := _tasks.get():
        task()
        del task  # it may be the last reference to a model
    mx.clear_streams()  # left to the thread's own exit, this races with the interpreter's and aborts it


@atexit.register
def _finish() -> None:
    """Let the current pass end before the interpreter frees what it uses."""
    _tasks.put(None)
    _thread.join()


_thread = Thread(target=_serve, name="mlx", daemon=True)
_thread.start()
