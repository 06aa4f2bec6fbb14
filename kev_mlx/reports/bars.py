"""A response as probability bars in a terminal."""

from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kev_mlx.protocol.response import Answer, ChoiceAnswer, NoulAnswer, Response
from kev_mlx.records.files import printable

BAR_WIDTH = 30


def print_bars(response: Response) -> None:
    console = Console(highlight=False)
    for name, answer in response.answers.items():
        verdict, bars = _summary(answer)
        console.print(_plain(name, "bold"), _plain(verdict, "cyan"), sep="  ")
        table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        for label, probability in bars:
            table.add_row(Bar(1, 0, probability, width=BAR_WIDTH, color="cyan"), f"{probability:6.1%}", _plain(label))
        console.print(table)
    console.print(f"{response.usage.input_tokens:,} tokens, {response.latency_ms:,} ms", style="dim")


def _summary(answer: Answer) -> tuple[str, list[tuple[str, float]]]:
    if isinstance(answer, NoulAnswer):
        return "yes" if answer.noul > 0.5 else "no", [("yes", answer.noul), ("no", 1 - answer.noul)]
    confidence = f"(confidence {answer.confidence:.2f})"
    if isinstance(answer, ChoiceAnswer):
        return f"{answer.choice} {confidence}", list(answer.probabilities.items())
    levels = [(f"{level} {answer.legend[level]}", probability) for level, probability in answer.probabilities.items()]
    return f"{answer.score:.2f} {confidence}", levels


def _plain(text: str, style: str = "") -> Text:
    """Neither markup nor a terminal's escape sequences."""
    return Text(printable(text), style)
