"""The facts about this machine that `doctor` and `bench` print."""

import platform
from importlib.metadata import version

import mlx.core as mx
import psutil

from kev_convert.store.budget import gigabytes, usable_memory
from kev_kernels.device import on_gpu


def machine_facts(*other_packages: str) -> dict[str, str]:
    macos, packages = platform.mac_ver()[0], ["kev-mlx", "MLX", *other_packages]
    return {
        "Chip": f"{mx.device_info()['device_name']}, {psutil.cpu_count()} CPU cores",
        "Memory": f"{gigabytes(psutil.virtual_memory().total)}, {gigabytes(usable_memory())} of it usable by models",
        "System": f"macOS {macos}" if macos else f"{platform.system()} {platform.release()} ({platform.machine()})",
        "Versions": ", ".join([f"Python {platform.python_version()}", *(f"{p} {version(p)}" for p in packages)]),
        "Device": "GPU" if on_gpu() else "CPU",
    }
