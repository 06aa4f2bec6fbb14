"""A whole run: check the data, train, calibrate, compare with the start, write the release."""

import time
from collections.abc import Sequence
from contextlib import suppress
from heapq import nlargest
from pathlib import Path
from statistics import fmean
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from kev_convert.console import progress
from kev_convert.files import require_vacant
from kev_kernels.device import OUT_OF_MEMORY
from kev_mlx.calibration.answers import collect_answers
from kev_mlx.calibration.choosing import choose_calibration
from kev_mlx.clients.local import LocalModel
from kev_mlx.errors import KevError, refuse_unknown_keywords
from kev_mlx.evaluation.answering import answer_records
from kev_mlx.evaluation.metrics import headline_only
from kev_mlx.records import Data, ReadOptions
from kev_mlx.records.dataset import read_labelled
from kev_mlx.records.seen import SeenRows, digests_of, without_seen
from kev_mlx.training.data import as_example, encode, hold_out, require_lengths
from kev_mlx.training.memory import require_memory
from kev_mlx.training.output import write_trained
from kev_mlx.training.recipe import Recipe
from kev_mlx.training.report import TrainingReport, measure_change
from kev_mlx.training.resume import ResumeFile, TrainingState, lock_output, run_identity
from kev_mlx.training.source import TrainingSource
from kev_mlx.training.trainer import Step, Trainer

SAVE_SECONDS = 120
SMOOTHED_STEPS = 20


def train(
    data: Data,
    out: str | Path,
    *,
    init_from: str | Path | None = None,
    base: str | Path | None = None,
    dev: Data | None = None,
    check: Sequence[Data] = (),
    resume: bool = False,
    checkpointing: bool | None = None,
    one_temperature: bool = False,
    date_facts: bool | None = None,
    **settings: Any,
) -> TrainingReport:
    """Train on labelled rows and write a release folder. The other keywords are those of `Recipe` and `ReadOptions`."""
    refuse_unknown_keywords(settings, {*Recipe.model_fields, *ReadOptions.__optional_keys__})
    require_vacant(out := Path(out))
    if dev is not None and "holdout" in settings:
        raise KevError("Give --dev or --holdout, not both.")
    read_options = {name: settings.pop(name) for name in ReadOptions.__optional_keys__ & settings.keys()}
    source = TrainingSource(init_from, base, date_facts)
    recipe, encoder = source.recipe(settings), source.encoder

    checks = [check] if isinstance(check, str | Path) else check
    datasets = [read_labelled(rows, **read_options) for rows in (data, dev, *checks) if rows is not None]
    for dataset in datasets:
        require_lengths(dataset, encoder, recipe.max_state)
    records, eval_sets = datasets[0].records, []
    if dev is None:
        records, held = hold_out(records, recipe.holdout, recipe.seed, source.seen.trained)
        eval_sets.append((f"Held out of {datasets[0].name}", headline_only(held)))
    trained = source.seen.trained | digests_of(records)
    eval_sets += [(each.name, headline_only(without_seen(each, trained, "the training data"))) for each in datasets[1:]]
    prompts = (encode(record, encoder) for record in records)
    require_memory(source.geometry, recipe, nlargest(recipe.batch, prompts, lambda prompt: prompt.tokens))
    inputs = [file for dataset in datasets for file in dataset.files] + (source.parent.files() if source.parent else [])

    with lock_output(out, resume, inputs) as file:
        network = source.network(recipe)
        initial = network.trainable_parameters()
        trainer = Trainer(network, encoder, [as_example(record) for record in records], recipe, checkpointing)
        state = file.open(run_identity(trainer, source))
        title = f"Training on {len(records):,} records in {trainer.steps:,} steps"
        history = _take_steps(trainer, state, file, f"{title}; {len(eval_sets[0][1]):,} are held out.")

        final = network.trainable_parameters()
        if not recipe.lora:  # evaluate the weights as they will be stored
            final["backbone"] = tree_map(lambda x: x.astype(mx.bfloat16).astype(x.dtype), final["backbone"])
        network.update(initial)
        with source.serve(network, recipe, source.calibration) as kev:
            before = [answer_records(LocalModel(kev), *found, "Before training, answering") for found in eval_sets]
        network.update(final)
        with source.serve(network, recipe) as kev:
            after = [collect_answers(LocalModel(kev), *found, "After training, answering") for found in eval_sets]

        fit = choose_calibration(after[0], one_temperature)
        calibrated = [fit.held_out or fit.apply(after[0]), *map(fit.apply, after[1:])]
        changes = [measure_change(name, *pair) for (name, _), *pair in zip(eval_sets, before, calibrated, strict=True)]
        losses, tokens = [step.loss for step in history], sum(step.tokens for step in history)
        report = TrainingReport(fit.stored[0], fit.temperature, fit.method, changes, losses, tokens)
        notes = fit.notes([datasets[dev is not None].name]) | SeenRows(trained, digests_of(eval_sets[0][1])).notes()
        write_trained(out, source, trainer, fit, notes, report, inputs)
    return report


def _take_steps(trainer: Trainer, last: TrainingState, file: ResumeFile, title: str) -> list[Step]:
    """A step may be cut off halfway, so what is saved is always the last whole one."""
    if last.history:
        trainer.restore(last.tensors)
    started = saved_at = time.monotonic()
    tokens = 0
    try:
        with progress(title, trainer.steps, len(last.history)) as advance:
            for number in range(len(last.history), trainer.steps):
                history = [*last.history, trainer.step(number)]
                last, tokens = TrainingState(trainer.state(), history), tokens + history[-1].tokens
                loss, now = fmean(step.loss for step in history[-SMOOTHED_STEPS:]), time.monotonic()
                speed = f"{tokens / (now - started):,.0f} tokens/s"
                advance(note=f"step {number + 1:,}/{trainer.steps:,}  loss {loss:.3f}  {speed}")
                if now - saved_at >= SAVE_SECONDS:
                    file.save(last)
                    saved_at = time.monotonic()
    except BaseException as error:
        file.save(last)
        if isinstance(error, RuntimeError) and any(words in str(error) for words in OUT_OF_MEMORY):
            advice = "Close other programs" + (", add --resume," if file.steps else "")
            raise KevError(f"Memory ran out. {advice} and try --checkpointing; or start again with --bits 8.") from None
        raise
    with suppress(OSError):  # the checkpoint is smaller, and may still fit on the disk
        file.save(last)
    return last.history
