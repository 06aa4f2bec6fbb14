import socket
import sys
import time
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import constants

from kev_convert.store.hub import open_repository
from tests.convert.loopback import BASE, BASE_COMMIT, Hub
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


@pytest.fixture
def waits(monkeypatch):
    """The seconds that we and the Hub's client would have slept."""
    waits = []
    clock = SimpleNamespace(**vars(time) | {"sleep": waits.append})
    for module in ("kev_convert.store.hub", "huggingface_hub.file_download", "huggingface_hub.utils._http"):
        monkeypatch.setattr(f"{module}.time", clock)
    return waits


@pytest.fixture
def hub(home, waits, lora, tmp_path, monkeypatch):
    """A Hub on loopback with a golden checkpoint and its base, which this process's client asks."""
    look_up = socket.getaddrinfo

    def only_loopback(host, *rest, **options):
        return look_up(host, *rest, **options) if host == "127.0.0.1" else pytest.fail(f"looked up {host}")

    with Hub(tmp_path / "downloads") as hub:
        hub.repos = {"someone/kev": (lora.folder, "a" * 40), BASE: (lora.base, BASE_COMMIT)}
        settings = {  # the client reads its variables when it is imported
            "ENDPOINT": hub.url,
            "HUGGINGFACE_CO_URL_TEMPLATE": hub.url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(hub.downloads / "hub"),
            "HF_HUB_OFFLINE": False,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "HF_HUB_DISABLE_TELEMETRY": True,
        }
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr("socket.getaddrinfo", only_loopback)
        monkeypatch.setattr("kev_convert.store.hub.open_repository", open_repository)
        huggingface_hub.close_session()
        yield hub
        huggingface_hub.close_session()
