import sys
from types import SimpleNamespace

import pytest

from kev_mlx.cli import main
from kev_mlx.clients import connection
from tests.evaluation.material import MockServer


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """The command line, in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments, status=0):
        monkeypatch.setattr(sys, "argv", ["kev-mlx", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        out, err = capsys.readouterr()
        code = ended.value.code or 0
        code, err = (1, err + code) if isinstance(code, str) else (code, err)
        assert code == status, err
        return SimpleNamespace(out=out, err=err)

    return run


@pytest.fixture
def new_server(monkeypatch):
    monkeypatch.setattr(connection, "FIRST_WAIT", 0.001)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    servers = []
    yield lambda: servers.append(MockServer()) or servers[-1]
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def server(new_server):
    return new_server()
