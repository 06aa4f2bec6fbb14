from contextlib import ExitStack
from functools import cache

import pytest

import kev_convert
from kev_bench.server_process import ServerProcess
from tests.server.harness import ANSWER, KEY, PAGE_ORIGIN, RIGGED, TICKET, client_of
from tests.support import golden

SMALLEST = "qwen2-lora"
COMPUTE_EVERY_TIME = {"KEV_REMEMBERED_ANSWERS": "0"}  # the tests share these servers, and some ask the same


@pytest.fixture(scope="session")
def converted(tmp_path_factory):
    """The golden checkpoints by name, the smallest first. Each has its own base, so they are converted to be served."""
    folder = tmp_path_factory.mktemp("private-folder")
    names = sorted(golden.CHECKPOINTS, key=lambda name: name != SMALLEST)
    for name in names:
        checkpoint, base = golden.checkpoint_folder(name), golden.base_folder(name)
        kev_convert.convert(str(checkpoint), folder / name, base=base, dtype="float32")
    return {name: folder / name for name in names}


@pytest.fixture(scope="session")
def smallest(converted):
    return ["--model", converted[SMALLEST], "--dtype", "float32"]


@pytest.fixture(scope="session")
def server_with(converted):
    """The session's server of all four checkpoints that has these variables."""
    models = [f"--model={folder}" for folder in converted.values()]
    with ExitStack() as stack:

        @cache
        def start(**env):
            env = COMPUTE_EVERY_TIME | env
            process = ServerProcess(*models, "--dtype=float32", "--allow-origin", PAGE_ORIGIN, env=env)
            return stack.enter_context(process).ready()

        yield start


@pytest.fixture(scope="session")
def server(server_with):
    return server_with()


@pytest.fixture(scope="session")
def keyed(server_with):
    return server_with(KEV_API_KEY=KEY)


@pytest.fixture(scope="session")
def client(server):
    with client_of(server) as client:
        yield client


@pytest.fixture
def start():
    """Starts a server of the test's own, without waiting for it."""
    with ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(ServerProcess(*arguments, **options))


@pytest.fixture
def start_rigged(start, smallest, tmp_path):
    """Starts one that obeys the files in `tmp_path`."""
    return lambda *arguments, **env: start(*smallest, *arguments, env={"RIG": str(tmp_path), **env}, command=RIGGED)


@pytest.fixture(scope="session")
def _rigged(smallest, tmp_path_factory):
    rig = tmp_path_factory.mktemp("rig")
    env = {"RIG": str(rig), "KEV_PASS_TOKENS": "128"} | COMPUTE_EVERY_TIME
    with ServerProcess(*smallest, "--queue-tokens", "10000", env=env, command=RIGGED) as server:
        server.rig = rig
        yield server.ready()


@pytest.fixture
def rigged(_rigged):
    """The session's server that obeys the files in its `rig`, with passes of 128 tokens and a queue of 10,000."""
    yield _rigged
    for file in _rigged.rig.iterdir():
        file.unlink()
    _rigged.wait_until(lambda: not _rigged.metric("kev_queue_requests"))
    with client_of(_rigged) as client:  # a pass may still be running for a caller who left
        client.post(ANSWER, json=TICKET).raise_for_status()
