"""Progress on standard error: a bar in a terminal, an occasional line in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from kev_convert.files import say

LOG_SECONDS = 10


@contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that adds to what is done."""
    from rich.console import Console
    from rich.progress import Progress

    say(title)
    console, logged = Console(stderr=True), time.monotonic()
    with Progress(console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal) as bar:
        task = bar.add_task("", total=total)

        def advance(amount: int) -> None:
            nonlocal logged
            bar.advance(task, amount)
            if not console.is_terminal and time.monotonic() - logged > LOG_SECONDS:
                logged = time.monotonic()
                say(f"  {bar.tasks[0].percentage:.0f}%")

        yield advance
