"""An object in a fresh Python process. `multiprocessing`'s own would first import this program, and so kev_mlx."""

import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any


class ChildError(Exception):
    """The child has ended, having printed why."""


class Child:
    def __init__(self, module: str) -> None:
        """`module` must call `serve` when it is run."""
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", module, str(theirs.fileno())]
            # Its standard output joins our standard error, to keep the report clean.
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2)

    def call(self, method: str, *arguments: Any) -> Any:
        try:
            self._connection.send((method, arguments))
            return self._connection.recv()
        except (EOFError, OSError):
            raise ChildError(f"its process ended with status {self._process.wait()}") from None

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()


def serve(target: object) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches both processes, and the parent speaks for them
    with Connection(int(sys.argv[1])) as connection, suppress(EOFError):
        while True:
            method, arguments = connection.recv()
            connection.send(getattr(target, method)(*arguments))
