"""The file beside the output folder from which an unfinished run continues."""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from filelock import FileLock, Timeout

from kev_convert.formats.tensors import open_tensors
from kev_mlx.errors import KevError
from kev_mlx.training.recipe import flag
from kev_mlx.training.trainer import Step, Trainer


class TrainingState(NamedTuple):
    """A run between two steps."""

    state: dict[str, mx.array]
    history: list[Step]


def identify(trainer: Trainer, base: object) -> dict[str, Any]:
    """Everything that the result depends on, keyed as an error would name it. Call it before the first step."""
    start = sha256(json.dumps(base).encode())
    for _, tensor in sorted(trainer.network.trained().items()):
        start.update(np.array(tensor).tobytes())
    settings = trainer.recipe.model_dump(exclude={"max_state"})
    return {flag(name): value for name, value in settings.items()} | {
        "the training data": sha256(json.dumps(trainer.examples).encode()).hexdigest(),
        "the starting model": start.hexdigest(),
    }


@dataclass(frozen=True)
class ResumeFile:
    path: Path

    def save(self, run: TrainingState, identity: Mapping[str, Any]) -> None:
        """A crash while writing leaves the previous file."""
        draft = self.path.with_suffix(".draft")
        with draft.open("wb") as file:
            mx.save_safetensors(file, run.state, {"run": json.dumps([identity, run.history])})
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path)

    def load(self, identity: Mapping[str, Any]) -> TrainingState:
        open_tensors([self.path])  # refuses a damaged file
        loaded: Any = mx.load(str(self.path), return_metadata=True)
        state, metadata = loaded
        saved, history = json.loads(metadata["run"])
        for name, value in identity.items():
            if saved.get(name) != value:
                change = f"{name} was {saved.get(name)} and is now {value}" if name[0] == "-" else f"{name} has changed"
                raise KevError(
                    f"Cannot resume, because {change}. Repeat the first command, or delete {self.path} to start again."
                )
        mx.eval(state)
        return TrainingState(state, [Step(*step) for step in history])


@contextmanager
def lock_output(out: Path, resume: bool) -> Iterator[ResumeFile]:
    """Lock the output folder. The resume file is deleted if the block ends well."""
    out = out.resolve()
    path = out.with_name(f"{out.name}.resume.safetensors")
    lock = FileLock(out.with_name(f".{out.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise KevError(f"Another run is training into {out}.") from None
    try:
        if resume and not path.exists():
            raise KevError(f"There is nothing to resume: {path} does not exist. Leave out --resume to start.")
        if path.exists() and not resume:
            raise KevError(f"An unfinished run left {path}. Add --resume to continue it, or delete that file.")
        yield ResumeFile(path)
        path.unlink(missing_ok=True)
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()
