"""Messages and progress on standard error: a bar in a terminal, an occasional line in a log."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Protocol

LOG_SECONDS = 10


class Advance(Protocol):
    def __call__(self, amount: int = 1, note: str = "") -> None: ...


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str, total: int, done: int = 0) -> Iterator[Advance]:
    """Yield `advance(amount, note)`. `done` is what an earlier run finished. The last note stays on the screen."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn

    say(title)
    console, completed = Console(stderr=True), done
    started = logged = time.monotonic()
    columns = BarColumn(bar_width=20), TextColumn("{task.description}", markup=False)
    bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    task = bar.add_task("", total=total, completed=done)

    def advance(amount: int = 1, note: str = "") -> None:
        nonlocal completed, logged
        now, completed = time.monotonic(), completed + amount
        left = timedelta(seconds=round((now - started) * max(total - completed, 0) / max(completed - done, 1)))
        line = f"  {completed / max(total, 1):.0%}  {left} left  {note}".rstrip()
        bar.update(task, completed=completed, description=line)
        if (note and completed == total) or (not console.is_terminal and now - logged > LOG_SECONDS):
            logged = now
            say(line)

    with bar:
        yield advance
