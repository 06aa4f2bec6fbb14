"""`kev-mlx calibrate`: fit probabilities to labelled rows."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kev_mlx.cli.options import ClientGroup, JsonFile, ReadGroup, with_groups
from kev_mlx.errors import KevError

OneTemperature = Annotated[
    bool, Option("--one-temperature", help="Never choose a local calibration, which upstream Kev cannot load.")
]


def _refuse_rows(rows: str | None) -> None:
    if rows:
        raise KevError("--rows takes upstream's rows.json. Give the labelled data, or a run saved by `eval --json`.")


@with_groups
def calibrate(
    data: Annotated[list[Path], Argument(metavar="DATA...", help="Labelled files, - for stdin, or one saved run.")],
    out: Annotated[Path | None, Option(metavar="DIR", help="Save a copy of the model that carries the fit.")] = None,
    one_temperature: OneTemperature = False,
    json: JsonFile = None,
    rows: Annotated[str | None, Option(hidden=True, is_eager=True, callback=_refuse_rows)] = None,
    *,
    read_options: ReadGroup,
    client_options: ClientGroup,
) -> None:
    """Make probabilities mean what they say. Takes labelled rows that the model was not trained on.

    \b
    Example:
      kev-mlx calibrate labelled.jsonl --out calibrated
    """
    from kev_mlx.calibration.run import calibrate
    from kev_mlx.reports.calibration import print_calibration
    from kev_mlx.reports.table import print_text

    fit = calibrate(data, out, one_temperature=one_temperature, save=json, **read_options, **client_options)
    print_calibration(fit)
    settings = fit.about.get("settings", {})
    if out:
        print_text(f"Saved the model with this calibration as {out}.")
    elif fit.local:
        print_text("To use it, save a copy with --out.")
    elif fit.safe and settings.get("temperature") is None:
        print_text("The server does not give its temperature, so this one is a factor: use p ** (1 / T), renormalised.")
    elif fit.safe:
        is_local = "dtype" in settings and "url" not in client_options
        ending = " or save a copy of the model with --out." if is_local else "."
        print_text(f"To use it, set KEV_TEMPERATURE={fit.temperature:.4f}{ending}")
    measured = [f"--orders {settings['orders']}"] if (settings.get("orders") or 1) > 1 else []
    measured += ["KEV_DATE_FACTS=1"] if settings.get("date_facts") else []
    if measured:
        print_text(f"It was measured with {' and '.join(measured)}, so use the model in the same way.")
