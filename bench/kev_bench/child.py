"""Calls functions in a fresh Python process. `multiprocessing` would first import this program, and so kev_mlx."""

import signal
import subprocess
import sys
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pkgutil import resolve_name
from typing import Any


class ChildError(Exception):
    """The child has ended, having printed why."""


class Child:
    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            command = [sys.executable, "-P", "-m", __name__, str(theirs.fileno())]
            # Its standard output joins our standard error, to keep the report clean.
            self._process = subprocess.Popen(command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, stdout=2)

    def call(self, function: str, *arguments: Any) -> Any:
        """`function` is written as `module:name`, and only the child imports it."""
        try:
            self._connection.send((function, arguments))
            return self._connection.recv()
        except (EOFError, OSError):
            raise ChildError(f"its process ended with status {self._process.wait()}") from None

    def close(self) -> None:
        self._connection.close()
        self._process.kill()
        self._process.wait()


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # Ctrl-C reaches both processes, and the parent reports it
    with Connection(int(sys.argv[1])) as connection, suppress(EOFError):
        while True:
            function, arguments = connection.recv()
            connection.send(resolve_name(function)(*arguments))
