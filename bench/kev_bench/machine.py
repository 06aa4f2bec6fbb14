"""What a reader needs to know of the machine to make sense of a result."""

import os
import platform
from importlib.metadata import version

import mlx.core as mx
import psutil

from kev_convert import usable_memory
from kev_convert.store.budget import gigabytes
from kev_kernels.choice import why_only_ops
from kev_kernels.device import on_gpu
from kev_mlx.settings import VARIABLES


def describe_machine(with_pytorch: bool) -> dict[str, str]:
    macos, only_ops = platform.mac_ver()[0], why_only_ops()
    packages = ["kev-mlx", "mlx", "mlx-lm", *(["torch", "transformers"] if with_pytorch else [])]
    variables = [*VARIABLES.values(), "OPENBLAS_NUM_THREADS"]
    return {
        "Chip": f"{mx.device_info()['device_name']}, {psutil.cpu_count()} CPU cores",
        "Memory": f"{gigabytes(psutil.virtual_memory().total)}, {gigabytes(usable_memory())} of it usable by models",
        "System": f"macOS {macos}" if macos else f"{platform.system()} {platform.release()} ({platform.machine()})",
        "Versions": ", ".join([f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]),
        "Device": "GPU" if on_gpu() else "CPU",
        "Route": f"ops ({only_ops})" if only_ops else "Metal, wherever a kernel proved right and faster",
        "Settings": ", ".join(f"{name}={os.environ[name]}" for name in variables if os.environ.get(name)) or "default",
    }
