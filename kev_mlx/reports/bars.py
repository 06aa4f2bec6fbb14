"""A response as probability bars in a terminal."""

from typing import Any

from rich.bar import Bar
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kev_mlx.clients.client import probabilities_in, top_options
from kev_mlx.protocol.render import render_questions
from kev_mlx.protocol.request import Request
from kev_mlx.text import printable

BAR_WIDTH = 30


def print_bars(request: Request, response: dict[str, Any]) -> None:
    """Print any server's response. Only its probabilities are sure to be there."""
    console, questions = Console(highlight=False), render_questions(request.questions)
    for name, probabilities in probabilities_in(response, questions).items():
        question, answer = questions[name], response["answers"][name]
        labels, verdict = question.keys, top_options(answer)[0][0]
        if question.type == "noul":
            labels, probabilities, verdict = ["yes", "no"], probabilities[::-1], "yes" if verdict == "true" else "no"
        elif question.type == "score":
            labels = [f"{level} {text}" for level, text in enumerate(question.options)]
            verdict = f"{sum(level * p for level, p in enumerate(probabilities)):.2f}"
        if isinstance(answer.get("confidence"), int | float):
            verdict += f" (confidence {answer['confidence']:.2f})"
        console.print(_plain(name, "bold"), _plain(verdict, "cyan"), sep="  ")
        table = Table.grid(padding=(0, 0, 0, 2), pad_edge=True)
        for label, probability in zip(labels, probabilities, strict=True):
            table.add_row(Bar(1, 0, probability, width=BAR_WIDTH, color="cyan"), f"{probability:6.1%}", _plain(label))
        console.print(table)
    match response:
        case {"usage": {"input_tokens": int(tokens)}, "latency_ms": float(milliseconds)}:
            console.print(f"{tokens:,} tokens, {milliseconds:,} ms", style="dim")


def _plain(text: str, style: str = "") -> Text:
    """Text that is read neither as markup nor as terminal escape sequences."""
    return Text(printable(text), style)
