import os
from importlib import import_module
from pathlib import Path

import pytest
from hypothesis import settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test workers already fill the cores
import_module("kev_mlx")  # before MLX, for its BLAS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

SHARED = os.environ.get("KEV_MLX_SHARED")


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory):
    """No test sees the developer's settings or converted models."""
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("KEV_", "TYPESAFE_"))]:
            patch.delenv(name)
        patch.setenv("KEV_MLX_HOME", str(tmp_path_factory.mktemp("home")))
        yield


@pytest.fixture(scope="session")
def shared():
    """The folder with `data/`, `trained/` and `configs/`: other people's files, which are not in this repository."""
    if not SHARED:
        pytest.skip("KEV_MLX_SHARED is not set")
    return Path(SHARED).resolve()
