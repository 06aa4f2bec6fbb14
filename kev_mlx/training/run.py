"""A whole run: check the data, train, fit the temperature, compare with the start, write the release."""

import time
from collections.abc import Sequence
from dataclasses import asdict
from heapq import nlargest
from pathlib import Path
from typing import Any

import mlx.core as mx
from mlx.utils import tree_map

from kev_convert.console import say
from kev_convert.files import require_vacant
from kev_mlx.engine.runner import OUT_OF_MEMORY
from kev_mlx.errors import KevError
from kev_mlx.evaluation.metrics import headline_only
from kev_mlx.evaluation.scored import ScoredQuestion
from kev_mlx.gpu_memory import wire_weights
from kev_mlx.protocol.encoder import Encoder
from kev_mlx.training.data import as_example, encode, hold_out, read_records, unseen
from kev_mlx.training.memory import require_memory
from kev_mlx.training.progress import show_progress
from kev_mlx.training.report import Report, answer, choose_temperature, compare
from kev_mlx.training.resume import ResumeFile, Snapshot, claim, identify
from kev_mlx.training.start import Start
from kev_mlx.training.trainer import Step, Trainer

SAVE_SECONDS = 120


def train(
    data: Path,
    out: Path,
    *,
    init_from: str | None = None,
    base: str | None = None,
    dev: Path | None = None,
    check: Sequence[Path] = (),
    resume: bool = False,
    checkpointing: bool | None = None,
    **settings: Any,
) -> Report:
    """Train on labelled JSONL and write a release folder. The other keywords are the fields of `Recipe`."""
    require_vacant(out)
    start = Start(init_from, base)
    recipe, encoder = start.recipe(settings), Encoder(start.tokenizer)

    records = read_records(data, encoder, recipe.max_state)
    files = [(path, read_records(path, encoder, recipe.max_state)) for path in ([dev, *check] if dev else check)]
    judges = []
    if dev is None:
        records, held = hold_out(records, recipe.holdout, recipe.seed)
        judges.append((f"Held out of {data}", held))
    judges += [(str(path), unseen(found, path, records)) for path, found in files]
    judges = [(name, headline_only(found)) for name, found in judges]
    prompts = (encode(record, encoder) for record in records)
    require_memory(start.geometry, recipe, nlargest(recipe.batch, prompts, lambda prompt: prompt.tokens))

    with claim(out, resume) as file:
        network = start.network(recipe)
        wire_weights()
        initial = network.trainable_parameters()
        trainer = Trainer(network, encoder, [as_example(record) for record in records], recipe, checkpointing)
        say(f"Training on {len(records):,} records in {trainer.steps:,} steps; {len(judges[0][1]):,} are held out.")
        history = _take_steps(trainer, file, identify(trainer, start.base))

        final = network.trainable_parameters()
        if not recipe.lora:  # judge the weights as they will be stored
            final["backbone"] = tree_map(lambda x: x.astype(mx.bfloat16).astype(x.dtype), final["backbone"])

        def answers(parameters: dict[str, Any], when: str) -> list[list[ScoredQuestion]]:
            network.update(parameters)
            return [answer(network, trainer.dtype, encoder, found, f"{name}: {when}") for name, found in judges]

        before, after = answers(initial, "answering as before"), answers(final, "answering as trained")
        temperature, fitted = choose_temperature(after[0], start.temperature)
        changes = [
            compare(name, [row.at(start.temperature) for row in old], [row.at(temperature) for row in new])
            for (name, _), old, new in zip(judges, before, after, strict=True)
        ]
        losses, tokens = [step.loss for step in history], sum(step.tokens for step in history)
        report = Report(temperature, fitted, changes, losses, tokens)
        fit = {"data": (dev or data).name, "questions": len(after[0]), "fitted": fitted}
        start.write(out, network, recipe, temperature, {"temperature_fit": fit}, asdict(report))
    return report


def _take_steps(trainer: Trainer, file: ResumeFile, identity: dict[str, Any]) -> list[Step]:
    """A step may be cut off halfway, so what is saved is always the last whole one."""
    last = Snapshot({}, [])
    if file.path.exists():
        last = file.load(identity)
        trainer.restore(last.state)
    saved_at = time.monotonic()
    try:
        with show_progress(len(last.history), trainer.steps) as show:
            for number in range(len(last.history), trainer.steps):
                history = [*last.history, trainer.step(number)]
                last = Snapshot(trainer.state(), history)
                show(history)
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
