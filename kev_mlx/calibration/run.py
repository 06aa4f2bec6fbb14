"""`kev_mlx.calibrate`: answer labelled rows, fit a calibration, and save a model that carries it."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Unpack

from pydantic_core import to_json

from kev_convert import save_with_temperature
from kev_convert.files import ResultFile, ResultKind, require_vacant
from kev_mlx.calibration.temperature import TOO_FEW_ERRORS, Calibration, cross_validate
from kev_mlx.clients import Options, split_options
from kev_mlx.clients.opening import open_client
from kev_mlx.errors import KevError
from kev_mlx.evaluation.answering import answer_records, identify
from kev_mlx.evaluation.metrics import headline_only
from kev_mlx.records import Data
from kev_mlx.records.dataset import read_labelled

SAVED_CALIBRATION = ResultKind.json("a calibration's figures", "temperature", "fold_temperatures")


def calibrate(
    data: Data, out: str | Path | None = None, *, save: str | Path | None = None, **options: Unpack[Options]
) -> Calibration:
    """Fit a calibration on labelled rows. `out` is a new folder for the model that carries it; `save` a JSON file."""
    reading, asking = split_options(options)
    if out:
        if asking.get("url"):
            raise KevError("--out saves a local model, so it cannot go with --url.")
        require_vacant(out := Path(out))
        if save and Path(save).resolve().is_relative_to(out.resolve()):
            raise KevError(f"--json must be outside {out}, which will hold the model.")
    dataset = read_labelled(data, **reading)
    figures = ResultFile(Path(save), SAVED_CALIBRATION, [dataset.path] if dataset.path else []) if save else None
    records = headline_only(dataset)
    with open_client(**asking) as client:
        fit = cross_validate(answer_records(client, dataset.name, records))
    about = identify(client, records) | {"data": dataset.name, "records_set_aside": len(dataset) - len(records)}
    if figures:
        figures.write(to_json(asdict(fit) | about, indent=2) + b"\n")
    if out:
        if not fit.safe:
            raise KevError(f"{out} was not saved. {TOO_FEW_ERRORS}")
        notes = {
            "data": Path(dataset.name).name,
            "questions": fit.questions,
            "before": fit.before,
            "out_of_fold": fit.out_of_fold,
        }
        base = Path(base) if (base := asking.get("base")) else None
        save_with_temperature(
            client.name, out, fit.temperature, notes, base=base, dtype=asking.get("dtype"), bits=asking.get("bits")
        )
    return replace(fit, about=about)
