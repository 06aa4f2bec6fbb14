"""Options that several commands share. Each passes straight to `kev_mlx.load`; None leaves it to its variable."""

from pathlib import Path
from typing import Annotated

from typer import Option

MODEL_HELP = "A short name (4b), a Hub id[@revision], a release folder or a converted folder. Default: KEV_MODEL, else 4b if it fits this Mac, else 0.8b."  # noqa: E501

Model = Annotated[str | None, Option("--model", "--run", metavar="MODEL", help=MODEL_HELP)]
Base = Annotated[Path | None, Option(metavar="DIR", help="A local copy of the checkpoint's base model.")]
Dtype = Annotated[
    str | None,
    Option(metavar="TYPE", help="float16, bfloat16 or float32. Default: float16 on a GPU, float32 on the CPU."),
]
Bits = Annotated[int | None, Option(metavar="8|6|4", help="Quantize the weights. Saves memory, and moves answers.")]
Orders = Annotated[int | None, Option(metavar="N", help="Average each choice question over N option orders.")]
