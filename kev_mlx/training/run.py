"""A whole run: check the data, train, calibrate, compare with the start, write the release."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from heapq import nlargest
from pathlib import Path
from statistics import fmean
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from kev_convert.console import progress, say
from kev_convert.files import require_vacant
from kev_kernels.device import OUT_OF_MEMORY
from kev_mlx.calibration.temperature import fit_temperature, is_safe
from kev_mlx.clients.local import LocalModel
from kev_mlx.errors import KevError
from kev_mlx.evaluation.answering import answer_records
from kev_mlx.evaluation.metrics import headline_only
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.records import Data, ReadOptions
from kev_mlx.records.dataset import read_labelled
from kev_mlx.training.data import as_example, encode, hold_out, require_lengths, unseen
from kev_mlx.training.memory import require_memory
from kev_mlx.training.report import TrainingReport, measure_change
from kev_mlx.training.resume import ResumeFile, TrainingState, identify, lock_output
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
    **settings: Any,
) -> TrainingReport:
    """Train on labelled rows and write a release folder. The other keywords are those of `Recipe` and `ReadOptions`."""
    require_vacant(out := Path(out))
    reading = {name: settings.pop(name) for name in ReadOptions.__optional_keys__ & settings.keys()}
    source = TrainingSource(init_from, base)
    recipe, encoder = source.recipe(settings), source.encoder

    datasets = [read_labelled(rows, **reading) for rows in (data, dev, *check) if rows is not None]
    for dataset in datasets:
        require_lengths(dataset, encoder, recipe.max_state)
    records, eval_sets = datasets[0].records, []
    if dev is None:
        records, held = hold_out(records, recipe.holdout, recipe.seed)
        eval_sets.append((f"Held out of {datasets[0].name}", headline_only(held)))
    eval_sets += [(dataset.name, headline_only(unseen(dataset, records))) for dataset in datasets[1:]]
    prompts = (encode(record, encoder) for record in records)
    require_memory(source.geometry, recipe, nlargest(recipe.batch, prompts, lambda prompt: prompt.tokens))

    with lock_output(out, resume) as file:
        network = source.network(recipe)
        initial = network.trainable_parameters()
        trainer = Trainer(network, encoder, [as_example(record) for record in records], recipe, checkpointing)
        title = (
            f"Training on {len(records):,} records in {trainer.steps:,} steps; {len(eval_sets[0][1]):,} are held out."
        )
        history = _take_steps(trainer, file, identify(trainer, source.base), title)

        final = network.trainable_parameters()
        if not recipe.lora:  # judge the weights as they will be stored
            final["backbone"] = tree_map(lambda x: x.astype(mx.bfloat16).astype(x.dtype), final["backbone"])

        def answers(parameters: dict[str, Any], activity: str) -> list[list[ScoredQuestion]]:
            network.update(parameters)
            with source.serve(network, recipe) as kev:
                return [answer_records(LocalModel(kev), name, found, activity) for name, found in eval_sets]

        before, after = answers(initial, "Before training, answering"), answers(final, "After training, answering")
        fitted = fit_temperature(after[0])
        temperature = fitted if is_safe(after[0], fitted, source.temperature) else source.temperature
        changes = [
            measure_change(name, old, [question.at(temperature) for question in new])
            for (name, _), old, new in zip(eval_sets, before, after, strict=True)
        ]
        losses, tokens = [step.loss for step in history], sum(step.tokens for step in history)
        report = TrainingReport(temperature, fitted, changes, losses, tokens)
        fit = {"data": Path(eval_sets[0][0]).name, "questions": len(after[0]), "fitted": fitted}
        source.write(out, network, recipe, temperature, {"temperature_fit": fit}, asdict(report))
    return report


def _take_steps(trainer: Trainer, file: ResumeFile, identity: dict[str, Any], title: str) -> list[Step]:
    """A step may be cut off halfway, so what is saved is always the last whole one."""
    last = TrainingState({}, [])
    if file.path.exists():
        last = file.load(identity)
        trainer.restore(last.state)
    started = saved_at = time.monotonic()
    tokens = 0
    try:
        with progress(title, trainer.steps, len(last.history)) as advance:
            for number in range(len(last.history), trainer.steps):
                history = [*last.history, trainer.step(number)]
                last, tokens = TrainingState(trainer.state(), history), tokens + history[-1].tokens
                loss, speed = (
                    fmean(step.loss for step in history[-SMOOTHED_STEPS:]),
                    tokens / (time.monotonic() - started),
                )
                advance(note=f"step {number + 1:,}/{trainer.steps:,}  loss {loss:.3f}  {speed:,.0f} tokens/s")
                if time.monotonic() - saved_at >= SAVE_SECONDS:
                    file.save(last, identity)
                    saved_at = time.monotonic()
    except KeyboardInterrupt:
        if last.history:
            say(f"Stopping after step {len(last.history):,}. Repeat the command with --resume to continue.")
        raise
    except RuntimeError as error:
        if any(words in str(error) for words in OUT_OF_MEMORY):
            raise KevError("Memory ran out. Close other programs, and try --checkpointing or --bits 8.") from None
        raise
    finally:
        if last.history:
            file.save(last, identity)
    return last.history
