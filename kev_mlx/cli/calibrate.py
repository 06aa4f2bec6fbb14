"""`kev-mlx calibrate`: fit the temperature to labelled requests."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from typer import Option

from kev_mlx.cli import answerers
from kev_mlx.cli.options import Asking, DataFile, Json, Reading, with_groups
from kev_mlx.errors import KevError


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
    from kev_convert import save_with_temperature
    from kev_convert.files import require_vacant
    from kev_mlx.clients.opening import open_client
    from kev_mlx.evaluation import temperature
    from kev_mlx.evaluation.answering import answer_records
    from kev_mlx.evaluation.metrics import headline_only
    from kev_mlx.records.dataset import read_labelled
    from kev_mlx.reports.tables import print_calibration, say

    url, base = asking.get("url"), asking.get("base")
    if out and url:
        raise KevError("--out saves a local model, so it cannot go with --url.")
    if out:
        require_vacant(out)
        if json and out.resolve() in (json.resolve(), *json.resolve().parents):
            raise KevError(f"--json must be outside {out}, which will hold the model.")
    answerers.require_outputs([json], [data])
    records = read_labelled(data, **reading)
    counted = headline_only(records)
    with open_client(**asking) as answerer:
        fit = temperature.calibrate(answer_records(answerer, data, counted))

    set_aside = len(records) - len(counted)
    results = answerers.provenance(answerer, data) | {"records_set_aside": set_aside} | asdict(fit)
    answerers.write_results(json, results)
    say(
        f"{answerer.name} on {data.name}: the best temperature for {fit.questions:,} questions is {fit.temperature:.4f}"
    )
    print_calibration(fit)
    if set_aside:
        say(f'Set aside: {set_aside:,} records with a variant other than "clean" or the source "unknowable".')
    if not fit.safe:
        reason = f"With under {temperature.FEWEST_ERRORS} wrong answers, the fit would make the model too sure."
        if out:
            raise KevError(f"{out} was not saved. {reason} Label more records, or harder ones.")
        say(f"{reason} Label more records, or harder ones.")
    elif out:
        notes = {"data": data.name, "questions": fit.questions, "before": fit.before, "out_of_fold": fit.out_of_fold}
        save_with_temperature(
            answerer.name,
            out,
            fit.temperature,
            notes,
            base=Path(base) if base else None,
            dtype=asking.get("dtype"),
            bits=asking.get("bits"),
        )
        say(f"Saved the model with this temperature as {out}.")
    elif url and answerer.settings["temperature"] is None:
        say("The server does not give its temperature, so this one is a factor: use p ** (1 / T), renormalised.")
    else:
        say(f"To use it, set KEV_TEMPERATURE={fit.temperature:.4f}" + ("." if url else " or save a copy with --out."))
