"""`kev_mlx.calibrate`: answer labelled rows, choose a calibration, and save a model that carries it."""

from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from pydantic_core import to_json

from kev_convert import resolve, save_calibrated
from kev_convert.files import ResultFile, ResultKind, require_vacant
from kev_mlx.calibration.answers import Answers, collect_answers
from kev_mlx.calibration.choosing import TOO_FEW_ERRORS, Calibration, choose_calibration
from kev_mlx.clients import ClientOptions, Options, split_options
from kev_mlx.clients.local import LocalModel
from kev_mlx.clients.opening import open_client
from kev_mlx.errors import KevError, ModelChangedError
from kev_mlx.evaluation.answering import identify
from kev_mlx.evaluation.metrics import headline_only
from kev_mlx.evaluation.saved import Setup, is_run, read_run
from kev_mlx.kev import Kev
from kev_mlx.loading import default_model
from kev_mlx.records import Data
from kev_mlx.records.dataset import read_labelled

SAVED_CALIBRATION = ResultKind.json("a calibration's figures", "temperature", "fold_temperatures")


def calibrate(
    data: Data,
    out: str | Path | None = None,
    *,
    one_temperature: bool = False,
    save: str | Path | None = None,
    **options: Unpack[Options],
) -> Calibration:
    """Fit one temperature and a local calibration to labelled rows, and choose between them by held-out log loss.

    `data` is a file, rows in memory, or a saved run. `out` is a new folder for a copy of the model that carries the
    choice, and `save` a file for the figures.
    """
    if is_run(data):
        if out or any(options.values()):
            raise KevError(f"{data} is a saved run, which is not answered again and holds no model. Give it alone.")
        return _calibrate_run(Path(str(data)), save)
    reading, asking = split_options(options)
    if out:
        if asking.get("url"):
            raise KevError("--out saves a local model, so it cannot go with --url.")
        if not isinstance(asking.get("model"), str | Path | None):
            raise KevError("`out` copies the model's files, so give `model` as a name or a folder, not loaded.")
        require_vacant(out := Path(out))
        if save and Path(save).resolve().is_relative_to(out.resolve()):
            raise KevError(f"--json must be outside {out}, which will hold the model.")
        asking["model"] = asking.get("model") or default_model()
    dataset = read_labelled(data, **reading)
    sources, records = [dataset.path] if dataset.path else [], headline_only(dataset)
    figures = ResultFile(Path(save), SAVED_CALIBRATION, sources) if save else None
    with open_client(**asking) as client:
        if client.stages:
            raise KevError(f"{client.name} is a fitted model, which `fit` has calibrated. Calibrate its parent.")
        fit = choose_calibration(collect_answers(client, dataset.name, records), one_temperature)
        about = identify(client, records) | {"data": dataset.name, "records_set_aside": len(dataset) - len(records)}
    fit = _record(fit, about, figures)
    if out:
        assert isinstance(client, LocalModel)
        _save(fit, client.kev, asking, Path(out), sources)
    return fit


def _calibrate_run(path: Path, save: str | Path | None) -> Calibration:
    """A saved run has no hidden rows, so it gets one temperature."""
    figures, run = ResultFile(Path(save), SAVED_CALIBRATION, [path]) if save else None, read_run(path)
    questions, about = headline_only(run.rows), run.model_dump(include=set(Setup.model_fields) - {"wordings"})
    about["records_set_aside"] = len({question.line for question in run.rows if not question.headline})
    return _record(choose_calibration(Answers(questions, questions, [])), about, figures)


def _record(fit: Calibration, about: dict[str, Any], figures: ResultFile | None) -> Calibration:
    if figures:
        figures.write(to_json(about | fit.figures(), indent=2) + b"\n")
    return replace(fit, about=about)


def _save(fit: Calibration, measured: Kev, asking: ClientOptions, out: Path, sources: list[Path]) -> None:
    if not fit.safe:
        raise KevError(f"{out} was not saved. {TOO_FEW_ERRORS}")
    model, base = str(asking["model"]), asking.get("base")
    loading: dict[str, Any] = {
        "base": base and Path(base),
        "dtype": measured.settings.dtype,
        "bits": asking.get("bits"),
    }
    if resolve(model, **loading).fingerprint != measured.weights_fingerprint:
        raise ModelChangedError(f"{model} changed while it was being calibrated, so {out} was not saved. Try again.")
    temperature, tensors = fit.stored
    save_calibrated(model, out, temperature, fit.notes(), local=tensors, sources=sources if tensors else (), **loading)
