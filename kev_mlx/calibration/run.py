"""`kev_mlx.calibrate`: answer labelled rows, choose a calibration, and save a model that carries it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from pydantic_core import to_json

from kev_convert import resolve, save_calibrated
from kev_convert.files import ResultFile, ResultKind, require_apart, require_vacant
from kev_mlx.calibration.answers import Answers, collect_answers, join_answers
from kev_mlx.calibration.choosing import TOO_FEW_ERRORS, Calibration, choose_calibration
from kev_mlx.clients import ClientOptions, Options, split_options
from kev_mlx.clients.local import LocalModel
from kev_mlx.clients.opening import open_client
from kev_mlx.errors import KevError, ModelChangedError
from kev_mlx.evaluation.answering import identify
from kev_mlx.evaluation.metrics import headline_only
from kev_mlx.evaluation.saved import RunSetup, is_run
from kev_mlx.evaluation.summary import Evaluation, run_of
from kev_mlx.kev import Kev
from kev_mlx.loading import default_model
from kev_mlx.records import Data
from kev_mlx.records.dataset import read_labelled
from kev_mlx.records.seen import digests_of, without_seen

SAVED_CALIBRATION = ResultKind.json("a calibration's figures", "temperature", "fold_temperatures")


def calibrate(
    data: Data | Sequence[str | Path] | Evaluation,
    out: str | Path | None = None,
    *,
    one_temperature: bool = False,
    save: str | Path | None = None,
    **options: Unpack[Options],
) -> Calibration:
    """Fit one temperature and a local calibration to labelled rows, and choose between them by held-out log loss.

    `data` is a file, a list of files, rows in memory, a saved run or an `Evaluation`. `out` is a new folder for a
    copy of the model that carries the choice, and `save` a file for the figures.
    """
    is_list_of_files = isinstance(data, list | tuple) and data and all(isinstance(item, str | Path) for item in data)
    inputs: list[Any] = list(data) if is_list_of_files else [data]  # type: ignore[arg-type]
    if run := "The evaluation" if isinstance(data, Evaluation) else next(filter(is_run, inputs), None):
        if out or any(options.values()) or len(inputs) > 1:
            raise KevError(f"{run} is a saved run, which is not answered again and holds no model. Give it alone.")
        return _calibrate_run(inputs[0], save)
    read_options, client_options = split_options(options)
    if out:
        if client_options.get("url"):
            raise KevError("--out saves a local model, so it cannot go with --url.")
        if not isinstance(client_options.get("model"), str | Path | None):
            raise KevError("`out` copies the model's files, so give `model` as a name or a folder, not loaded.")
        require_vacant(out := Path(out))
        require_apart({"--json": save, "--out": out})
        client_options["model"] = client_options.get("model") or default_model()
    datasets = [read_labelled(rows, **read_options) for rows in inputs]
    sources = [file for dataset in datasets for file in dataset.files]
    for dataset in datasets:
        headline_only(dataset)  # refuses a file with none before the model loads
    figures = ResultFile(Path(save), SAVED_CALIBRATION, sources) if save else None
    with open_client(**client_options) as client:
        if client.stages:
            raise KevError(f"{client.name} is a fitted model, which `fit` has calibrated. Calibrate its parent.")
        datasets = [without_seen(each, client.seen.trained, f"the training data of {client.name}") for each in datasets]
        counted = [replace(each, records=headline_only(each)) for each in datasets]
        answers = join_answers([collect_answers(client, each.name, each) for each in counted])
        fit, records = choose_calibration(answers, one_temperature), [record for each in counted for record in each]
        about = identify(client, records) | {
            "data": " and ".join(each.name for each in datasets),
            "records_set_aside": sum(map(len, datasets)) - len(records),
        }
    fit = _record(fit, about, figures)
    if out:
        assert isinstance(client, LocalModel)
        seen = client.seen._replace(calibrated=digests_of(records))
        notes = fit.notes([each.name for each in datasets]) | seen.notes()
        _save(fit, notes, client.kev, client_options, Path(out), sources)
    return fit


def _calibrate_run(saved: str | Path | Evaluation, save: str | Path | None) -> Calibration:
    """A saved run has no hidden rows, so it gets one temperature."""
    sources = saved.sources if isinstance(saved, Evaluation) else [Path(saved)]
    figures = ResultFile(Path(save), SAVED_CALIBRATION, sources) if save else None
    run = run_of(saved)
    questions, about = headline_only(run.rows), run.model_dump(include=set(RunSetup.model_fields) - {"wordings"})
    about["records_set_aside"] = len({question.line for question in run.rows if not question.headline})
    return _record(choose_calibration(Answers(questions, questions, [])), about, figures)


def _record(fit: Calibration, about: dict[str, Any], figures: ResultFile | None) -> Calibration:
    if figures:
        figures.write(to_json(about | fit.figures(), indent=2) + b"\n")
    return replace(fit, about=about)


def _save(
    fit: Calibration, notes: dict[str, Any], measured: Kev, options: ClientOptions, out: Path, sources: list[Path]
) -> None:
    if not fit.safe:
        raise KevError(f"{out} was not saved. {TOO_FEW_ERRORS}")
    model, base = str(options["model"]), options.get("base")
    loading: dict[str, Any] = {
        "base": base and Path(base),
        "dtype": measured.settings.dtype,
        "bits": options.get("bits"),
    }
    if resolve(model, **loading).fingerprint != measured.weights_fingerprint:
        raise ModelChangedError(f"{model} changed while it was being calibrated, so {out} was not saved. Try again.")
    temperature, tensors = fit.stored
    save_calibrated(model, out, temperature, notes, local=tensors, sources=sources, **loading)
