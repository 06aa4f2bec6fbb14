"""The one way to print a table in a terminal, and to format its figures."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kev_mlx.text import printable

MAX_ROWS = 30
MAX_NAME_WIDTH = 24  # a first column of names up to this long is never wrapped
PIPED_WIDTH = 160


def format_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> str:
    """Cells are text, never markup or escape sequences. Columns are right-aligned, except those in `left`."""
    table, console, rows = Table(box=box.SIMPLE_HEAD, pad_edge=False, padding=(0, 1, 0, 0)), Console(), list(rows)
    for index, heading in enumerate(headings):
        is_name = index == 0 and all(len(row[0]) <= MAX_NAME_WIDTH for row in rows)
        table.add_column(_cell(heading), justify="left" if index in left else "right", overflow="fold", no_wrap=is_name)
    for row in rows[:MAX_ROWS]:
        table.add_row(*map(_cell, row))
    if not console.is_terminal:
        console.width = PIPED_WIDTH
    lines = ["".join(part.text for part in line).rstrip() for line in console.render_lines(table)]
    if len(rows) > MAX_ROWS:
        lines[-1] = f" ... and {len(rows) - MAX_ROWS:,} more."
    return "\n".join(lines).strip("\n")


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> None:
    print(f"\n{format_table(headings, rows, left)}\n")


def print_text(text: str) -> None:
    """A sentence that may quote a user's text. In a terminal it is wrapped between words."""
    console = Console()
    console.print(Text(printable(text)), soft_wrap=not console.is_terminal)


def figure(value: float | None, form: str = ".4f") -> str:
    return "–" if value is None else format(value, form)


def span(interval: tuple[float, float] | None, form: str = ".4f") -> str:
    return "" if interval is None else f"{interval[0]:{form}} to {interval[1]:{form}}"


def _cell(text: str) -> Text:
    return Text("\n".join(map(printable, text.split("\n"))))
