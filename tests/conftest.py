import os
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # the test workers already fill the cores
import_module("kev_mlx")  # before MLX, for its BLAS

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=25)
settings.load_profile("seeded")

SHARED, STAND_IN_BASE = os.environ.get("KEV_MLX_SHARED"), os.environ.get("KEV_MLX_TRAINED_BASE")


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
    """The folder with `data/`, `real/`, `trained/` and `configs/`: other people's files, not in this repository."""
    if not SHARED:
        pytest.skip("KEV_MLX_SHARED is not set")
    return Path(SHARED).resolve()


@pytest.fixture(scope="session")
def stand_in(shared):
    """The checkpoint trained on SmolLM2-135M, and its base."""
    if not STAND_IN_BASE:
        pytest.skip("KEV_MLX_TRAINED_BASE is not set")
    return SimpleNamespace(model=shared / "trained" / "checkpoint", base=Path(STAND_IN_BASE).resolve())


@pytest.fixture(scope="module", params=["chromium", "webkit"])
def page(request):
    """A browser's one page."""
    with import_module("tests.support.browser").open_browser(request.param) as page:
        yield page


@pytest.fixture(scope="module", autouse=True)
def own_weights():
    """Loads of one model share its weights, so one that another file's tests still hold would hide their cost."""
    import_module("kev_mlx.loading")._weights_in_use.clear()


@pytest.fixture(scope="module")
def demo():
    with import_module("kev_mlx").load("demo") as kev:
        yield kev


@pytest.fixture(scope="module")
def evaluation(demo):
    """The demo model on the example export."""
    examples, evaluate = Path(__file__).parents[1] / "examples", import_module("kev_mlx").evaluate
    return evaluate(examples / "export.csv", questions=examples / "routing.json", model=demo, order_check=0)
