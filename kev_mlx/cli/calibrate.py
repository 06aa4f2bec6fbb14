"""`kev-mlx calibrate`: fit probabilities to labelled rows."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kev_mlx.cli.options import Asking, DataFile, Json, Reading, with_groups

OneTemperature = Annotated[
    bool, Option("--one-temperature", help="Never choose a local calibration, which upstream Kev cannot load.")
]


@with_groups
def calibrate(
    data: DataFile,
    out: Annotated[Path | None, Option(metavar="DIR", help="Save a copy of the model that carries the fit.")] = None,
    one_temperature: OneTemperature = False,
    json: Json = None,
    *,
    reading: Reading,
    asking: Asking,
) -> None:
    """Make probabilities mean what they say. Use labelled rows that the model was not trained on.

    \b
    Example:
      kev-mlx calibrate labelled.jsonl --out calibrated
    """
    from kev_mlx.calibration.run import calibrate
    from kev_mlx.reports.calibration import print_calibration

    fit = calibrate(data, out, one_temperature=one_temperature, save=json, **reading, **asking)
    print_calibration(fit)
    if out:
        print(f"Saved the model with this calibration as {out}.")
    elif fit.local:
        print("To use it, save a copy with --out.")
    elif fit.safe and fit.about["settings"]["temperature"] is None:
        print("The server does not give its temperature, so this one is a factor: use p ** (1 / T), renormalised.")
    elif fit.safe:
        ending = "." if "url" in asking else " or save a copy with --out."
        print(f"To use it, set KEV_TEMPERATURE={fit.temperature:.4f}{ending}")
