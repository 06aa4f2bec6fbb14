"""Futures whose cancellation reaches the engine."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future
from typing import Generic, TypeVar

Value = TypeVar("Value")
Mapped = TypeVar("Mapped")


def settle(future: Future[Value], value: Value | BaseException) -> None:
    """Give a future its result or its error, unless it has one or was cancelled."""
    if future.done() or not future.set_running_or_notify_cancel():
        return
    if isinstance(value, BaseException):
        future.set_exception(value)
    else:
        future.set_result(value)


def mapped(source: Future[Value], function: Callable[[Value], Mapped]) -> Future[Mapped]:
    """A future for `function` of the source's result. It runs on the MLX thread, so it must be quick and not raise."""
    future: Future[Mapped] = Future()
    unfinished = [source]  # emptied at the end, or the two futures would keep each other alive

    def pass_on(source: Future[Value]) -> None:
        unfinished.clear()
        if source.cancelled():
            future.cancel()
        else:
            settle(future, source.exception() or function(source.result()))

    future.add_done_callback(lambda _: [each.cancel() for each in unfinished.copy()])
    source.add_done_callback(pass_on)
    return future


class Chained(Generic[Value, Mapped]):
    """Runs a generator that waits for futures, with no thread of its own. `future` is for what it returns.

    It is sent the result of `first`, and then of each `start()` that it yields. It runs on the MLX thread.
    """

    def __init__(self, first: Future[Value], steps: Generator[Callable[[], Future[Value]], Value, Mapped]) -> None:
        self.future: Future[Mapped] = Future()
        self._steps = steps
        self._unfinished = unfinished = list[Future[Value]]()
        self.future.add_done_callback(lambda _: [each.cancel() for each in unfinished.copy()])
        self._wait_for(first)

    def _wait_for(self, source: Future[Value]) -> None:
        self._unfinished.append(source)
        source.add_done_callback(self._resume)
        if self.future.cancelled():  # between two steps
            source.cancel()

    def _resume(self, source: Future[Value]) -> None:
        self._unfinished.clear()
        if source.cancelled():
            self.future.cancel()
            return
        try:
            self._wait_for(self._steps.send(source.result())())
        except StopIteration as end:
            settle(self.future, end.value)
        except Exception as error:
            settle(self.future, error)


def wait_for_all(futures: Sequence[Future[Value]]) -> list[Value]:
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:  # after Ctrl-C or an error, nobody wants the rest
            future.cancel()
