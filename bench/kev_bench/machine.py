"""What a reader needs to know of the machine to make sense of a result."""

import os
import platform
from importlib.metadata import version

import mlx.core as mx
import psutil
from threadpoolctl import threadpool_info

from kev_convert import usable_memory
from kev_convert.store.budget import gigabytes
from kev_kernels.choice import choose_route, why_only_ops
from kev_kernels.cpu import CPU
from kev_kernels.cpu.threads import THREADS
from kev_kernels.device import on_gpu
from kev_mlx.settings import VARIABLES


def describe_machine(with_pytorch: bool) -> dict[str, str]:
    macos = platform.mac_ver()[0]
    packages = ["kev-mlx", "mlx", "mlx-lm", *(["torch", "transformers"] if with_pytorch else [])]
    variables = [*VARIABLES.values(), "OPENBLAS_NUM_THREADS", "OPENBLAS_CORETYPE"]
    return {
        "Chip": f"{mx.device_info()['device_name']}, {psutil.cpu_count()} CPU cores",
        "Memory": f"{gigabytes(psutil.virtual_memory().total)}, {gigabytes(usable_memory())} of it usable by models",
        "System": f"macOS {macos}" if macos else f"{platform.system()} {platform.release()} ({platform.machine()})",
        "Versions": ", ".join([f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]),
        "Device": "GPU" if on_gpu() else "CPU",
        "Route": _route(),
        "Settings": ", ".join(f"{name}={os.environ[name]}" for name in variables if os.environ.get(name)) or "default",
    }


def _route() -> str:
    if choose_route([], mx.float32) is CPU:
        kernels = {library["architecture"] for library in threadpool_info() if library.get("architecture")}
        return ", ".join([f"CPU, threads: {THREADS}", *(f"BLAS kernels for {name}" for name in sorted(kernels))])
    reason = why_only_ops()
    return f"ops ({reason})" if reason else "Metal, wherever a kernel proved right and faster"
