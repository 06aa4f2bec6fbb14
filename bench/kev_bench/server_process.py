"""A real `kev-mlx serve` process on a free loopback port, for the soak and for tests."""

import json
import os
import re
import subprocess
import sysconfig
import time
from collections.abc import Callable, Mapping, Sequence
from http.client import HTTPConnection, HTTPMessage
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple, Self, TypeVar

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample

from kev_mlx.errors import KevError

KEV_MLX = (str(Path(sysconfig.get_path("scripts"), "kev-mlx")),)
T = TypeVar("T")


class Exchange(NamedTuple):
    body: Any
    headers: HTTPMessage
    round_trip_ms: float


class ServerProcess:
    def __init__(
        self, *arguments: str | Path, env: Mapping[str, str] | None = None, command: Sequence[str] = KEV_MLX
    ) -> None:
        environment = {**os.environ, "KEV_API_KEY": "", **(env or {})}
        self.key = environment["KEV_API_KEY"]
        self._log = NamedTemporaryFile(prefix="kev-mlx-serve-")  # noqa: SIM115  (closed on exit)
        port = () if any(str(argument).startswith("--port") for argument in arguments) else ("--port", "0")
        self.process = subprocess.Popen(
            [*command, "serve", *port, *arguments], env=environment, stdout=self._log, stderr=self._log
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.process.kill()
        self.process.wait()
        self._log.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(encoding="utf-8")

    def wait_until(self, condition: Callable[[], T | None], seconds: float = 60) -> T:
        deadline = time.monotonic() + seconds
        while True:
            ended = self.process.poll() is not None or time.monotonic() > deadline
            if result := condition():
                return result
            if ended:
                raise KevError(f"The server ended or took too long. Its log ends:\n{self.log[-2000:]}")
            time.sleep(0.05)

    def listening(self) -> Self:
        found = self.wait_until(lambda: re.search(r"Listening on \S+:(\d+)", self.log))
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def ready(self) -> Self:
        self.wait_until(lambda: "Ready on" in self.log, seconds=float("inf"))  # it may be downloading
        return self.listening()

    def connect(self) -> HTTPConnection:
        return HTTPConnection("127.0.0.1", self.port, timeout=600)

    def send(self, connection: HTTPConnection, path: str, request: Any = None) -> None:
        """Start a POST of `request`, or a GET. The caller reads the response, or leaves."""
        headers = {"content-type": "application/json", "authorization": f"Bearer {self.key}"}
        body = None if request is None else json.dumps(request).encode()
        connection.request("GET" if body is None else "POST", path, body, headers)

    def ask(self, connection: HTTPConnection, path: str, request: Any) -> Exchange:
        began = time.perf_counter()
        self.send(connection, path, request)
        response = connection.getresponse()
        content, elapsed_ms = response.read(), 1000 * (time.perf_counter() - began)
        if response.status != 200:
            raise KevError(f"The server answered {response.status}: {content.decode()}")
        return Exchange(json.loads(content), response.headers, elapsed_ms)

    def samples(self) -> list[Sample]:
        connection = self.connect()
        self.send(connection, "/metrics")
        families = text_string_to_metric_families(connection.getresponse().read().decode())
        connection.close()
        return [sample for family in families for sample in family.samples]

    def metric(self, name: str, **labels: str) -> float:
        """The sum of the samples that have this name and these labels."""
        return sum(s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items())
