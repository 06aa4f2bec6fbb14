"""Futures whose cancellation reaches the engine."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import TypeVar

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


def wait_for_all(futures: Sequence[Future[Value]]) -> list[Value]:
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:  # after Ctrl-C or an error, nobody wants the rest
            future.cancel()
