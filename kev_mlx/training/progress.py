"""Loss, speed and time left, on standard error: one changing line in a terminal, an occasional line in a log."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from statistics import fmean

from rich.console import Console

from kev_convert.console import LOG_SECONDS, say
from kev_mlx.training.trainer import Step

SMOOTHED_STEPS = 20


@contextmanager
def show_progress(done: int, steps: int) -> Iterator[Callable[[Sequence[Step]], None]]:
    """Yields the function to call with the history after each step. `done` steps were made by an earlier process."""
    console = Console(stderr=True)
    started = logged = time.monotonic()
    tokens = 0
    with console.status(f"step {done:,}/{steps:,}") as status:

        def show(history: Sequence[Step]) -> None:
            nonlocal logged, tokens
            now, tokens = time.monotonic(), tokens + history[-1].tokens
            left = timedelta(seconds=round((now - started) / (len(history) - done) * (steps - len(history))))
            line = (
                f"step {len(history):,}/{steps:,}  loss {fmean(step.loss for step in history[-SMOOTHED_STEPS:]):.3f}  "
                f"{tokens / (now - started):,.0f} tokens/s  {left} left"
            )
            status.update(line)
            if len(history) == steps or (not console.is_terminal and now - logged > LOG_SECONDS):
                logged = now
                say(line)

        yield show
