"""The folder that holds converted models and the kernels' verdicts."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def home() -> Path:
    return Path(os.environ.get("KEV_MLX_HOME") or user_cache_path("kev-mlx")).expanduser()
