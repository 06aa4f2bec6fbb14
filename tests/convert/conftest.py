import sys

import pytest

from tests.convert.support import Copy


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty cache for each test, and no way to the network from this process."""
    monkeypatch.setenv("KEV_MLX_HOME", str(tmp_path / "home"))
    monkeypatch.setattr("kev_convert.store.hub.open_repository", lambda *hub: pytest.fail(f"asked the Hub for {hub}"))
    return tmp_path / "home"


@pytest.fixture(autouse=True)
def shared_bytecode(tmp_path_factory, monkeypatch):
    """Where bytecode is not kept, every child process would spend seconds compiling its imports."""
    if sys.dont_write_bytecode:
        monkeypatch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)
        monkeypatch.setenv("PYTHONPYCACHEPREFIX", str(tmp_path_factory.getbasetemp() / "bytecode"))


@pytest.fixture
def lora(tmp_path):
    return Copy.of("qwen35-lora", tmp_path)


@pytest.fixture
def full(tmp_path):
    return Copy.of("qwen35-full", tmp_path)
