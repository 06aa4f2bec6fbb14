"""The real command line, with a model that files in the folder RIG can hold up, slow down or break."""

import os
import time
from pathlib import Path

import kev_mlx.loading
import kev_server.run
from kev_mlx.cli import main
from kev_mlx.engine.runner import Runner
from kev_mlx.result import Result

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
main()
