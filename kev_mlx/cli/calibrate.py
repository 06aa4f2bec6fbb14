"""`kev-mlx calibrate`: fit the temperature to labelled requests."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kev_mlx.cli.options import Asking, DataFile, Json, Reading, with_groups


@with_groups
def calibrate(
    data: DataFile,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save a copy of the model that carries the fit.")] = None,
    json: Json = None,
    *,
    reading: Reading,
    asking: Asking,
) -> None:
    """Fit the temperature, so that probabilities mean what they say. Use data that the model was not trained on.

    \b
    Example:
      kev-mlx calibrate labelled.jsonl --out calibrated
    """
    from kev_mlx.calibration.run import calibrate
    from kev_mlx.reports.calibration import print_calibration

    fit = calibrate(data, out, save=json, **reading, **asking)
    print_calibration(fit)
    if out:
        print(f"Saved the model with this temperature as {out}.")
    elif fit.safe and fit.about["settings"]["temperature"] is None:
        print("The server does not give its temperature, so this one is a factor: use p ** (1 / T), renormalised.")
    elif fit.safe:
        ending = "." if "url" in asking else " or save a copy with --out."
        print(f"To use it, set KEV_TEMPERATURE={fit.temperature:.4f}{ending}")
