"""The release folder that a run ends in, with the notes that upstream's tools read."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from kev_convert import Adapter, ArrayWeights, Head, write_release
from kev_mlx.calibration.choosing import Calibration
from kev_mlx.training.adapters import trained_adapter
from kev_mlx.training.report import TrainingReport
from kev_mlx.training.source import TrainingSource
from kev_mlx.training.trainer import Trainer


def write_trained(
    out: Path,
    source: TrainingSource,
    trainer: Trainer,
    calibration: Calibration,
    temperature_fit: dict[str, Any],
    report: TrainingReport,
    inputs: Sequence[Path],
) -> None:
    """The folder is no more readable than `inputs`."""
    network, recipe, (base, revision) = trainer.network, trainer.recipe, source.base
    parts: dict[str, dict[str, Any]] = {"backbone": {}, "head": {}}
    for path, tensor in network.trained().items():
        part, _, name = path.partition(".")
        parts[part][name] = np.array(tensor)
    weights: Adapter | ArrayWeights = ArrayWeights(source.geometry, parts["backbone"])
    if recipe.lora:
        weights = trained_adapter(network.backbone, recipe.lora_dropout)
    args = {"base": base, "base_revision": revision, "init_from": source.init_from, **recipe.model_dump()}
    args |= {"checkpointing": int(trainer.recompute is not False), "date_facts": source.settings.date_facts}
    notes = {"args": args, "init_source": source.provenance}
    temperature, local = calibration.stored
    head = Head(
        parts["head"] | local,
        base,
        revision,
        temperature=temperature,
        notes=notes | {"temperature_fit": temperature_fit},
    )
    files = {"training_config.json": notes | {"base_revision": revision}, "training_metrics.json": asdict(report)}
    write_release(out, head, source.tokenizer, weights, files, inputs)
