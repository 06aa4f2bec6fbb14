"""The process. uvicorn runs on a thread; the main one loads the models, takes signals and watches the worker."""

import errno
import logging
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from ipaddress import ip_address
from pathlib import Path
from threading import Event, Thread
from types import FrameType
from typing import Any

import uvicorn
from starlette.types import ASGIApp

from kev_convert.store.releases import NOT_KEV
from kev_mlx.engine.thread import schedule
from kev_mlx.errors import KevError
from kev_mlx.loading import default_model
from kev_mlx.settings import Settings
from kev_server.app import create_app
from kev_server.config import Config
from kev_server.metrics import Metrics
from kev_server.models import ServedModel, load_models, name_models
from kev_server.observing import log
from kev_server.service import Service

KEEP_ALIVE_SECONDS = 150  # clients must let go first: the Python SDK does after 30 s, and Caddy after 120
OPEN_FILES = 10_240  # macOS starts a process with 256, and one SDK client keeps up to 100 connections
TICK_SECONDS = 0.2
STUCK_SECONDS = 600  # a pass takes seconds on a GPU, and may take minutes on a CPU
FAILED_SECONDS = 1.5  # from the worker's death to the exit, for callers and health checks to hear of it


def run(config: Config, models: Sequence[str], base: Path | None, bits: int | None, settings: Settings) -> None:
    with _listen(config) as listener:
        named = name_models(models or [default_model()])
        url, service = _url(listener), Service()
        metrics = Metrics(service)
        _prepare_process()
        server = _uvicorn(create_app(config, service, metrics))
        http = Thread(target=server.run, args=([listener],), name="http", daemon=True)
        http.start()
        try:
            _on_signals(signal.default_int_handler)  # a download or conversion cleans up after itself
            log.info("Listening on %s and loading %s", url, ", ".join(named))
            loaded = load_models(named, base, bits, settings)
            _on_signals(partial(_drain, service))
            for model in loaded:
                metrics.count_passes(model)
            service.models = loaded
            _announce(url, loaded)
            _watch(service, until=lambda: service.draining or not http.is_alive())
            log.info("Stopping once the requests in hand are answered. Interrupt again to stop at once.")
            server.should_exit = True
            _watch(service, until=lambda: not http.is_alive())
        finally:
            server.should_exit = server.force_exit = True
            http.join(FAILED_SECONDS)


def _uvicorn(app: ASGIApp) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http="h11",  # it limits the size of headers
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
    )
    config.load()
    return uvicorn.Server(config)


def _on_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _drain(service: Service, number: int, frame: FrameType | None) -> None:
    service.draining = True
    _on_signals(lambda number, frame: os._exit(128 + number))


def _listen(config: Config) -> socket.socket:
    family, address = config.address
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio sets NODELAY only if it says TCP
    try:
        if _answers(family, address):
            raise OSError(errno.EADDRINUSE, "")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise KevError(f"Port {config.port} is in use. Stop what uses it, or choose another with --port.") from None
        raise KevError(
            f"Cannot listen on {config.host}, port {config.port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener


def _answers(family: socket.AddressFamily, address: tuple[Any, ...]) -> bool:
    """macOS lets one program bind loopback while another has every address, and gives the newcomer its callers."""
    host = ip_address(address[0])
    if not (address[1] and (host.is_loopback or host.is_unspecified)):
        return False
    with socket.socket(family) as probe:
        probe.settimeout(1)
        return probe.connect_ex(address) == 0


def _url(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def _prepare_process() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%dT%H:%M:%S%z")
    log.setLevel(logging.INFO)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        most = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _announce(url: str, models: Sequence[ServedModel]) -> None:
    served = ", ".join(f"{model.name} ({model.kev.manifest.precision})" for model in models)
    warning = f" {NOT_KEV}" if any(model.kev.manifest.is_demo for model in models) else ""
    log.info("Ready on %s with %s.%s", url, served, warning)
    log.info("Open that address for the playground, or give it to an SDK as TYPESAFE_BASE_URL.")


def _watch(service: Service, until: Callable[[], bool]) -> None:
    """Wait. If the worker dies or sticks meanwhile, end the process, so that it is restarted."""
    echo, ticks = Event(), 0  # ticks and not a clock, which would count a laptop's sleep
    echo.set()
    while not until():
        if echo.is_set():
            echo.clear()
            schedule(echo.set)
            ticks = 0
        time.sleep(TICK_SECONDS)
        ticks += 1
        service.stuck = ticks * TICK_SECONDS > STUCK_SECONDS
        if service.status == "failed":
            reason = "failed" if service.failure else f"has been stuck for {STUCK_SECONDS} seconds"
            log.error("Exiting: the model's worker %s.", reason, exc_info=service.failure)
            time.sleep(FAILED_SECONDS)
            os._exit(1)  # an ordinary exit would wait for that worker
