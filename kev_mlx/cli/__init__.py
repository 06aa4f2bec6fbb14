"""The command line. Commands import what they need when they run, so that `--help` answers at once."""

import sys
from io import TextIOWrapper
from typing import Annotated

import typer

import kev_mlx
from kev_mlx.cli.ask import ask
from kev_mlx.cli.batch import batch
from kev_mlx.cli.bench import bench
from kev_mlx.cli.calibrate import calibrate
from kev_mlx.cli.compare import compare
from kev_mlx.cli.convert import convert
from kev_mlx.cli.doctor import doctor
from kev_mlx.cli.eval import evaluate
from kev_mlx.cli.fit import fit
from kev_mlx.cli.mcp import mcp
from kev_mlx.cli.models import models
from kev_mlx.cli.options import NoRepeatsGroup
from kev_mlx.cli.serve import serve
from kev_mlx.cli.service import service
from kev_mlx.cli.train import train
from kev_mlx.cli.upstream import TrainCommand
from kev_mlx.errors import KevError
from kev_mlx.machine import require_mlx

app = typer.Typer(
    cls=NoRepeatsGroup,
    help="Kev decision models on Apple Silicon.\n\nExample: kev-mlx ask --model demo examples/ticket.json",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"kev-mlx {kev_mlx.__version__}")
        raise typer.Exit


@app.callback()
def _start(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    require_mlx()


app.command()(serve)
app.add_typer(service, name="service")
app.command()(mcp)
app.command()(ask)
app.command()(batch)
app.command("eval")(evaluate)
app.command()(calibrate)
app.command()(fit)
app.command()(compare)
app.command()(convert)
app.command()(models)
app.command()(doctor)
app.command()(bench)
app.command(cls=TrainCommand)(train)


def main() -> None:
    if isinstance(sys.stdout, TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # tables hold characters that a terminal's encoding may lack
    try:
        app()
    except (KevError, OSError) as error:
        sys.exit(f"kev-mlx: {error}")
