"""The first-run check of a Metal kernel, and its record. A child process runs it, since a GPU fault can kill one."""

import hashlib
import logging
import os
import platform
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import mlx.core as mx
from pydantic import BaseModel, ValidationError

from kev_kernels.device import OUT_OF_MEMORY
from kev_kernels.home import home
from kev_kernels.shapes import KERNELS, KernelShape

PROBE = [sys.executable, "-P", "-m", "kev_kernels.probe"]
TIME_LIMIT = 120.0  # seconds
MAX_TIMEOUTS = 2  # one may be a busy machine's; after this many in a row, the kernel is taken to hang
FAULTS = {signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGTRAP, signal.SIGFPE, signal.SIGABRT}
# How Metal reports a GPU that another program has reset or needs, and a compiler service that has gone away.
BUSY_MACHINE = ("InnocentVictim", "ImpactingInteractivity", "XPC_ERROR")

log = logging.getLogger(__name__)


class Timing(BaseModel):
    """The time of one layer's call on each route."""

    metal_ms: float
    ops_ms: float


class Verdict(BaseModel):
    kernel: str  # a field of `Route`
    shape: str
    dtype: str
    failure: str | None = None
    timings: dict[str, Timing] = {}  # by class of pass; none after a failure
    timeouts: int = 0  # checks in a row that did not finish

    @property
    def wins(self) -> list[str]:
        """The classes of pass that run on this kernel."""
        return [name for name, timing in self.timings.items() if timing.metal_ms < timing.ops_ms]

    @property
    def reason(self) -> str:
        if self.failure:
            return f"not used: {self.failure}"
        if not self.wins:
            return "not used: right, but slower than the ops route"
        return f"used for {', '.join(self.wins)} passes: right, and faster than the ops route"


class CrashError(Exception):
    """The kernel killed the process that checked it."""


class InconclusiveError(Exception):
    """A check ended for a reason that may not be the kernel's."""


def verdict_on(shape: KernelShape, dtype: mx.Dtype, *, recheck: bool = False) -> Verdict:
    """The recorded verdict, or else a new one. A failure is recorded only if it would happen again."""
    verdict = Verdict(kernel=KERNELS[type(shape)], shape=str(shape), dtype=str(dtype).removeprefix("mlx.core."))
    subject = [verdict.kernel, verdict.dtype, *(str(int(size)) for size in shape)]
    record = home() / "kernels" / f"{'-'.join(subject)}-{_setup_digest()}.json"
    timeouts = 0
    with suppress(OSError, ValidationError):
        recorded = Verdict.model_validate_json(record.read_bytes())
        if not (recheck or 0 < recorded.timeouts < MAX_TIMEOUTS):
            return recorded
        timeouts = recorded.timeouts

    print(f"Checking the Metal {verdict.kernel} kernel ({shape}) on this machine. This is done once.", file=sys.stderr)
    conclusive = True
    try:
        verdict = _probe(subject)
    except CrashError as error:
        verdict.failure = str(error)
    except subprocess.TimeoutExpired:
        verdict.failure, verdict.timeouts = f"its check did not finish in {TIME_LIMIT:g} s", timeouts + 1
    except InconclusiveError as error:
        verdict.failure, conclusive = f"{error}. It will be checked again at the next start", False
    if verdict.failure:
        log.warning("The Metal %s kernel is %s. Plain MLX operations take its place.", verdict.kernel, verdict.reason)
    if not conclusive:
        return verdict
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.write_text(verdict.model_dump_json(indent=2), "utf-8")
    except OSError as error:
        log.warning("The kernel check will be repeated at the next start: its result cannot be saved (%s).", error)
    return verdict


def is_transient(message: str) -> bool:
    """Whether an error is the machine's fault, and not the kernel's."""
    return any(words in message for words in (*OUT_OF_MEMORY, *BUSY_MACHINE))


def _setup_digest() -> str:
    """A digest of what a verdict depends on: the chip, the OS (and so Metal's compiler), MLX, and both routes."""
    package = Path(__file__).parent
    sources = [path.read_bytes() for path in sorted(package.rglob("*")) if path.suffix in (".py", ".metal")]
    machine = mx.device_info()["device_name"], platform.platform(), platform.version(), version("mlx")
    return hashlib.sha256(repr((machine, sources)).encode()).hexdigest()[:16]


def _probe(subject: list[str]) -> Verdict:
    """The child's verdict. Raises `CrashError`, `InconclusiveError` or `TimeoutExpired`."""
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
    except OSError as error:
        raise InconclusiveError(f"its check could not start ({error})") from None
    complaint = _last_line(child.stderr)
    if -child.returncode in FAULTS and not is_transient(child.stderr):
        detail = f" ({complaint})" if complaint else ""
        raise CrashError(f"it crashed its check with signal {-child.returncode}{detail}")
    if child.returncode:
        raise InconclusiveError(complaint or f"its check ended with status {child.returncode}")
    try:
        return Verdict.model_validate_json(_last_line(child.stdout))
    except ValidationError:
        raise InconclusiveError("its check gave no result") from None


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2]
