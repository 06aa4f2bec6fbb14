"""One thread does all of a process's MLX work: a stream belongs to its thread, and several models share one GPU.

It is not a `ThreadPoolExecutor`, which refuses work once the main thread ends, while a user's threads may still run.
"""

import atexit
import os
from collections.abc import Callable
from concurrent.futures import Future
from queue import SimpleQueue
from threading import Lock, Thread, current_thread
from typing import TypeVar

import mlx.core as mx

from kev_mlx.errors import KevError

Value = TypeVar("Value")
FORKED = (
    "This process was forked from one that had loaded a model, and MLX does not survive that. Load the model only "
    "after the fork, or start processes with multiprocessing.get_context('spawn')."
)
EXITING = "Python is exiting, and the model has been stopped. Register your atexit handler after loading the model."

_tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
_lock = Lock()
_owner: int | None = None  # the process that started the thread
_exiting = False


def require_mlx_thread() -> None:
    """Raise rather than wait for a thread that will never run."""
    if _owner not in (None, os.getpid()):
        raise KevError(FORKED)
    if _exiting:
        raise KevError(EXITING)


def is_mlx_thread() -> bool:
    return current_thread() is _thread


def schedule(task: Callable[[], None]) -> None:
    """Run `task`, which must not raise, after those already waiting. The first one starts the thread."""
    global _owner
    require_mlx_thread()
    with _lock:
        if _owner is None:
            _thread.start()
            _owner = os.getpid()
    _tasks.put(task)


def on_mlx_thread(work: Callable[[], Value]) -> Value:
    """Run `work` between two passes, and wait for it."""
    future: Future[Value] = Future()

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


_thread = Thread(target=_serve, name="mlx", daemon=True)


@atexit.register
def _finish() -> None:
    """Let the current pass end before the interpreter frees what it uses."""
    global _exiting
    _exiting = True
    if _owner == os.getpid():
        _tasks.put(None)
        _thread.join()
