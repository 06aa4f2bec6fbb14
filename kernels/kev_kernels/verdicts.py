"""The first-run check of a Metal kernel, and its record. A child process runs it, since a GPU fault can kill one."""

import hashlib
import logging
import os
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
import platformdirs
from pydantic import BaseModel, ValidationError

from kev_kernels.shapes import AttentionShape, DeltaShape

PROBE = [sys.executable, "-P", "-m", "kev_kernels.probe"]
TIME_LIMIT = 120.0  # seconds

log = logging.getLogger(__name__)


class Timing(BaseModel):
    """One layer's call, from Python to the finished result."""

    metal_ms: float
    ops_ms: float


class Verdict(BaseModel):
    kernel: str  # a field of `Route`
    shape: str
    dtype: str
    failure: str | None = None
    timings: dict[str, Timing] = {}  # by shape class; none after a failure

    @property
    def wins(self) -> list[str]:
        """The shape classes that run on this kernel."""
        return [name for name, timing in self.timings.items() if timing.metal_ms < timing.ops_ms]

    @property
    def reason(self) -> str:
        if self.failure:
            return f"not used: {self.failure}"
        if not self.wins:
            return "not used: right, but slower than the ops route"
        return f"used for {', '.join(self.wins)} passes: right, and faster than the ops route"


def verdict_on(shape: AttentionShape | DeltaShape, dtype: mx.Dtype, *, recheck: bool = False) -> Verdict:
    """The recorded verdict, or else a new one."""
    subject = [shape.kernel, str(dtype).removeprefix("mlx.core."), *map(str, shape)]
    record = records_folder() / f"{'-'.join(subject)}-{_circumstances()}.json"
    if not recheck:
        try:
            return Verdict.model_validate_json(record.read_bytes())
        except (OSError, ValidationError):
            pass
    print(f"Checking the Metal {shape.kernel} kernel ({shape}) on this machine. This is done once.", file=sys.stderr)
    verdict = _probe(subject)
    if isinstance(verdict, str):
        verdict = Verdict(kernel=shape.kernel, shape=str(shape), dtype=subject[1], failure=verdict)
        log.warning("The Metal %s kernel is %s. Plain MLX operations take its place.", shape.kernel, verdict.reason)
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(verdict.model_dump_json(indent=2), "utf-8")
    except OSError as error:
        log.warning("The kernel check will be repeated at the next start: its result cannot be saved (%s).", error)
    return verdict


def records_folder() -> Path:
    return Path(os.environ.get("KEV_MLX_HOME") or platformdirs.user_cache_dir("kev-mlx")).expanduser() / "kernels"


def _circumstances() -> str:
    """A digest of what a verdict depends on: the chip, the OS (and so Metal's compiler), MLX, and both routes."""
    package = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted(package.rglob("*")) if path.suffix in (".py", ".metal")]
    machine = mx.device_info()["device_name"], platform.platform(), platform.version(), version("mlx")
    return hashlib.sha256(repr((machine, sources)).encode()).hexdigest()[:16]


def _probe(subject: list[str]) -> Verdict | str:
    """The child's verdict on a kernel that is right, or what went wrong."""
    # The child imports what this process does, and its fp32 reference must be fp32 on an M5 too.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "MLX_ENABLE_TF32": "0"}
    try:
        child = subprocess.run(
            [*PROBE, *subject],
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=TIME_LIMIT,
        )
    except subprocess.TimeoutExpired:
        return f"its check did not finish in {TIME_LIMIT:g} s"
    except OSError as error:
        return f"its check could not start ({error})"
    complaint = _last_line(child.stderr)
    if child.returncode < 0:
        return f"it crashed its check with signal {-child.returncode}" + (f" ({complaint})" if complaint else "")
    if child.returncode:
        return complaint or f"its check ended with status {child.returncode}"
    try:
        return Verdict.model_validate_json(_last_line(child.stdout))
    except ValidationError:
        return "its check gave no result"


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
