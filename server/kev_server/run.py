"""The process. uvicorn runs on a thread; the main one loads the models, takes signals and watches the worker."""

import asyncio
import os
import resource
import signal
import socket
import time
from collections.abc import Callable, Sequence
from functools import partial
from threading import Event, Thread
from types import FrameType

import uvicorn
from prometheus_client import disable_created_metrics
from starlette.types import ASGIApp

from kev_convert.store.releases import NOT_KEV
from kev_mlx.engine.thread import schedule
from kev_server.app import build_app
from kev_server.config import Access, Address
from kev_server.connections import IDLE_SECONDS, drop_stalled_connections
from kev_server.health import Health
from kev_server.listening import listen, url_of
from kev_server.log import log, start_logging
from kev_server.models import ServedModel
from kev_server.pool import ModelPool

OPEN_FILES = 10_240  # macOS starts a process with 256, and one SDK client keeps up to 100 connections
TICK_SECONDS = 0.2
STUCK_SECONDS = 600  # a pass takes seconds on a GPU, and may take minutes on a CPU
FAILED_SECONDS = 1.5  # from the worker's death to the exit, for callers and health checks to hear of it


def run(pool: ModelPool, address: Address, access: Access, queue_tokens: int) -> None:
    with listen(address) as listener:
        url, health = url_of(*listener.getsockname()[:2]), Health(pool, starting=True)
        start_logging()
        disable_created_metrics()  # type: ignore[no-untyped-call]
        _raise_file_limit()
        server = _uvicorn(build_app(health, access, queue_tokens))
        http = Thread(target=asyncio.run, args=(_serve(server, listener),), name="http", daemon=True)
        http.start()
        try:
            _on_signals(signal.default_int_handler)  # a download or conversion cleans up after itself
            _on_hangup(pool)
            log.info("Listening on %s and loading %s", url, ", ".join(model.name for model in pool.models))
            pool.load_all()
            _on_signals(partial(_drain, health))
            health.starting = False
            _announce(url, pool.models)
            with pool.maintenance():
                _watch(health, until=lambda: health.draining or not http.is_alive())
            log.info("Stopping once the requests in hand are answered. Interrupt again to stop at once.")
            server.should_exit = True
            _watch(health, until=lambda: not http.is_alive())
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
        timeout_keep_alive=IDLE_SECONDS,
    )
    config.load()
    return uvicorn.Server(config)


async def _serve(server: uvicorn.Server, listener: socket.socket) -> None:
    sweeper = asyncio.create_task(drop_stalled_connections(server))
    await server.serve([listener])
    sweeper.cancel()


def _on_hangup(pool: ModelPool) -> None:
    """SIGHUP asks for a reload. A closing terminal sends it too, and then it means stop, except under nohup."""
    nohup, hung_up = signal.getsignal(signal.SIGHUP) == signal.SIG_IGN, False
    terminals = [descriptor for descriptor in (0, 1, 2) if os.isatty(descriptor)]

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal hung_up
        hung_up = True
        pool.reload()

    def stop_when_terminal_closes() -> None:
        """The signal can come before the terminal has gone, and can come twice."""
        while not hung_up or all(map(os.isatty, terminals)):
            time.sleep(TICK_SECONDS)
        os.kill(os.getpid(), signal.SIGTERM)

    signal.signal(signal.SIGHUP, handle)
    if terminals and not nohup:
        Thread(target=stop_when_terminal_closes, name="terminal-watcher", daemon=True).start()


def _on_signals(handler: Callable[[int, FrameType | None], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, handler)


def _drain(health: Health, number: int, frame: FrameType | None) -> None:
    health.draining = True
    _on_signals(lambda number, frame: os._exit(128 + number))


def _raise_file_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft < OPEN_FILES:
        most = OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, OPEN_FILES)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, hard))


def _announce(url: str, models: Sequence[ServedModel]) -> None:
    served = ", ".join(f"{model.name} ({model.info.manifest.precision})" for model in models)
    warning = f" {NOT_KEV}" if any(model.info.manifest.is_demo for model in models) else ""
    log.info("Ready on %s with %s.%s", url, served, warning)
    if not all(model.loaded for model in models):
        log.info("They do not fit in memory together, so they will take turns.")
    log.info("Open that address for the playground, or give it to an SDK as TYPESAFE_BASE_URL.")


def _watch(health: Health, until: Callable[[], bool]) -> None:
    """Wait. If the worker dies or sticks meanwhile, end the process, so that it is restarted."""
    heartbeat, ticks = Event(), 0  # count ticks, since a clock may run on while a laptop sleeps
    heartbeat.set()
    while not until():
        if heartbeat.is_set():
            heartbeat.clear()
            schedule(heartbeat.set)
            ticks = 0
        time.sleep(TICK_SECONDS)
        ticks += 1
        health.stuck = ticks * TICK_SECONDS > STUCK_SECONDS
        if health.status == "failed":
            reason = "failed" if health.pool.failure else f"has been stuck for {STUCK_SECONDS} seconds"
            log.error("Exiting: the model's worker %s.", reason, exc_info=health.pool.failure)
            time.sleep(FAILED_SECONDS)
            os._exit(1)  # an ordinary exit would wait for that worker
