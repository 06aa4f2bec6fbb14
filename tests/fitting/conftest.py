from types import SimpleNamespace

import pytest

import kev_mlx
from tests.evaluation.conftest import run  # noqa: F401
from tests.fitting.material import QUESTIONS, ROWS


@pytest.fixture(scope="session")
def demo():
    with kev_mlx.load("demo") as kev:
        yield kev


@pytest.fixture(scope="session")
def fitted(demo, tmp_path_factory):
    """The demo, a Qwen3.5 model, with corrections and a shortcut for all three types of question."""
    folder = tmp_path_factory.mktemp("fits") / "router"
    summary = kev_mlx.fit(ROWS, folder, model=demo, questions=QUESTIONS, fast=True, tolerance=0.05)
    with kev_mlx.load(folder) as kev:
        yield SimpleNamespace(folder=folder, summary=summary, kev=kev)
