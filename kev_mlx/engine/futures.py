"""Futures whose cancellation reaches the engine."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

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


def then(source: Future[Value], function: Callable[[Value], Mapped | Future[Mapped]]) -> Future[Mapped]:
    """A future for `function` of the source's result. If `function` returns a future, it is waited for in turn.

    Cancelling either end cancels the other. `function` runs on the MLX thread, so it must be quick.
    """
    future: Future[Mapped] = Future()
    _follow(future, source, function)
    return future


def _follow(future: Future[Any], source: Future[Any], function: Callable[[Any], Any]) -> None:
    unfinished = [source]  # emptied at the end, or the two futures would keep each other alive

    def pass_on(source: Future[Any]) -> None:
        unfinished.clear()
        if source.cancelled():
            future.cancel()
            return
        try:
            value = source.exception() or function(source.result())
        except Exception as error:
            value = error
        if isinstance(value, Future):
            _follow(future, value, lambda result: result)
        else:
            settle(future, value)

    future.add_done_callback(lambda _: [each.cancel() for each in unfinished.copy()])
    source.add_done_callback(pass_on)


def wait_for_all(futures: Sequence[Future[Value]]) -> list[Value]:
    try:
        return [future.result() for future in futures]
    finally:
        for future in futures:  # after Ctrl-C or an error, nobody wants the rest
            future.cancel()
