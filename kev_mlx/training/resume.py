"""The file beside the output folder from which an unfinished run continues."""

import json
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx
import numpy as np
from filelock import FileLock, Timeout

from kev_convert.console import say
from kev_convert.files import new_file
from kev_convert.formats.tensors import open_tensors
from kev_mlx.errors import KevError
from kev_mlx.training.recipe import flag
from kev_mlx.training.source import TrainingSource
from kev_mlx.training.trainer import Step, Trainer


class TrainingState(NamedTuple):
    """A run between two steps."""

    tensors: dict[str, mx.array]
    history: list[Step]


def run_identity(trainer: Trainer, source: TrainingSource) -> dict[str, Any]:
    """Everything that the result depends on, keyed as an error would name it. Call it before the first step."""
    start = sha256(json.dumps(source.base).encode())
    for _, tensor in sorted(trainer.network.trained().items()):
        start.update(np.array(tensor).tobytes())
    settings = trainer.recipe.model_dump(exclude={"max_state"})
    return {flag(name): value for name, value in settings.items()} | {
        "KEV_DATE_FACTS": int(source.settings.date_facts),
        "the training data": sha256(json.dumps(trainer.examples).encode()).hexdigest(),
        "the starting model": start.hexdigest(),
        "the base or the tokenizer": source.frozen_digest(),
    }


@dataclass
class ResumeFile:
    path: Path
    sources: Sequence[Path]  # it is no more readable than these
    identity: dict[str, Any] = field(default_factory=dict)
    steps: int = 0  # that it holds

    def open(self, identity: dict[str, Any]) -> TrainingState:
        """The saved state, if it is of this same run; an empty one if there is no file."""
        self.identity = identity
        if not self.path.exists():
            return TrainingState({}, [])
        open_tensors([self.path])  # refuses a damaged file
        loaded: Any = mx.load(str(self.path), return_metadata=True)
        tensors, metadata = loaded
        if "run" not in metadata:
            raise KevError(f"{self.path} was not written by a training run. Move it away, and leave out --resume.")
        saved, history = json.loads(metadata["run"])
        saved.setdefault("KEV_DATE_FACTS", 0)  # version 0.1 never trained with them
        for name, value in identity.items():
            if saved.get(name, value) != value:
                change = "has changed" if name.startswith("the ") else f"was {saved[name]} and is now {value}"
                raise KevError(
                    f"Cannot resume, because {name} {change}. "
                    f"Repeat the first command, or delete {self.path} to start again."
                )
        mx.eval(tensors)
        self.steps = len(history)
        return TrainingState(tensors, [Step(*step) for step in history])

    def save(self, state: TrainingState) -> None:
        """Write the state, if it is newer. If this fails, the previous file is still whole."""
        if len(state.history) > self.steps:
            with new_file(self.path, self.sources) as file:
                mx.save_safetensors(file, state.tensors, {"run": json.dumps([self.identity, state.history])})
            self.steps = len(state.history)


@contextmanager
def lock_output(out: Path, resume: bool, sources: Sequence[Path] = ()) -> Iterator[ResumeFile]:
    """Lock the output folder. If the block is stopped or cannot write, say how to go on; else delete the file."""
    out = out.resolve()
    file = ResumeFile(out.with_name(f"{out.name}.resume.safetensors"), sources)
    lock = FileLock(out.with_name(f".{out.name}.lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise KevError(f"Another run is training into {out}.") from None
    try:
        if resume and not file.path.exists():
            raise KevError(f"There is nothing to resume: {file.path} does not exist. Leave out --resume to start.")
        if file.path.exists() and not resume:
            raise KevError(f"An unfinished run left {file.path}. Add --resume to continue it, or delete that file.")
        with _exiting_on_signals():
            yield file
        file.path.unlink(missing_ok=True)
    except (KeyboardInterrupt, SystemExit):
        if file.steps:
            say(f"Stopping after step {file.steps:,}. Repeat the command with --resume to continue.")
        raise
    except (OSError, KevError) as error:
        if not isinstance(cause := error.__cause__ or error, OSError):
            raise
        how = f" with --resume: it goes on after step {file.steps:,}" if file.steps else ""
        raise KevError(
            f"The run could not be saved in {out.parent}: {cause}. Mend that, then repeat the command{how}."
        ) from error
    finally:
        Path(lock.lock_file).unlink(missing_ok=True)
        lock.release()


@contextmanager
def _exiting_on_signals() -> Iterator[None]:
    """Make `kill` and a closed terminal unwind the stack, as Ctrl-C does. A program's own handlers stay."""

    def stop(number: int, frame: object) -> None:
        raise SystemExit(128 + number)

    numbers = (signal.SIGTERM, signal.SIGHUP) if threading.current_thread() is threading.main_thread() else ()
    ours = [number for number in numbers if signal.getsignal(number) == signal.SIG_DFL]
    for number in ours:
        signal.signal(number, stop)
    try:
        yield
    finally:
        for number in ours:
            signal.signal(number, signal.SIG_DFL)
