"""What a reader needs to know of the machine to make sense of a result."""

import os

import mlx.core as mx
from threadpoolctl import threadpool_info

from kev_kernels.choice import choose_route, why_only_ops
from kev_kernels.cpu import CPU
from kev_kernels.cpu.threads import THREADS
from kev_mlx.reports.machine import machine_facts
from kev_mlx.settings import VARIABLES


def describe_machine(with_pytorch: bool) -> dict[str, str]:
    variables = [*VARIABLES.values(), "OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE"]
    return machine_facts("mlx-lm", *(["torch", "transformers"] if with_pytorch else [])) | {
        "Route": _route(),
        "Settings": ", ".join(f"{name}={os.environ[name]}" for name in variables if os.environ.get(name)) or "default",
    }


def _route() -> str:
    if choose_route([], mx.float32) is CPU:
        kernels = {library["architecture"] for library in threadpool_info() if library.get("architecture")}
        return ", ".join([f"CPU, threads: {THREADS}", *(f"BLAS kernels for {name}" for name in sorted(kernels))])
    reason = why_only_ops()
    return f"ops ({reason})" if reason else "Metal, wherever a kernel proved right and faster"
