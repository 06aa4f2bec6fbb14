"""The real command line, with a model that files in the folder RIG can hold up, slow down or break."""

import os
import socket
import time
from pathlib import Path

import kev_mlx.loading
import kev_server.run
from kev_mlx.cli import main
from kev_mlx.engine.runner import Runner
from kev_mlx.result import Result
from kev_server import connections

RIG = Path(os.environ["RIG"])


def rig(owner, name, before):
    original = getattr(owner, name)

    def rigged(*arguments, **keywords):
        before()
        return original(*arguments, **keywords)

    setattr(owner, name, rigged)


def wait_while(name):
    while (RIG / name).exists():
        (RIG / f"{name}-seen").touch()
        time.sleep(0.01)


def raise_if(name, kind):
    if (RIG / name).exists():
        raise kind((RIG / name).read_text())


def before_a_pass():
    wait_while("hold")
    raise_if("die", RuntimeError)
    raise_if("no-memory", MemoryError)
    if (RIG / "seconds").exists():
        time.sleep(float((RIG / "seconds").read_text()))


rig(kev_mlx.loading, "start_engine", lambda: wait_while("loading"))
rig(Runner, "run", before_a_pass)
rig(Result, "answers", lambda: raise_if("bug", KeyError))
kev_server.run.STUCK_SECONDS = float(os.environ.get("RIG_STUCK_SECONDS", kev_server.run.STUCK_SECONDS))
if seconds := float(os.environ.get("RIG_CONNECTION_SECONDS", 0)):
    connections.IDLE_SECONDS = connections.READ_SECONDS = connections.READ_SECONDS_WHEN_STOPPING = seconds
    connections.SWEEP_SECONDS = 0.1

    def listen_with_little_buffer(address, listen=kev_server.run.listen):
        """Connections inherit it. Otherwise the kernel would take megabytes of an unread response."""
        listener = listen(address)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        return listener

    kev_server.run.listen = listen_with_little_buffer
main()
