"""Deadlines for connections. uvicorn times only the silence after a response, and any byte restarts that clock."""

import asyncio
from collections.abc import Iterator
from typing import Any, NamedTuple

import uvicorn

IDLE_SECONDS = 150  # clients must let go first: the Python SDK does after 30 s, and Caddy after 120
READ_SECONDS = 60  # for a caller to read its response
READ_SECONDS_WHEN_STOPPING = 5
MAX_UNREAD_BYTES = 64 * 2**20  # of all responses together
SWEEP_SECONDS = 1.0


class Wait(NamedTuple):
    """What the server is waiting for a client to do."""

    connection: Any
    request: object  # the connection's latest, if it has made one
    to_read: bool  # True: read a response. False: send the next request.


async def drop_stalled_connections(server: uvicorn.Server) -> None:
    """Runs until it is cancelled."""
    since: dict[Wait, float] = {}
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        now = asyncio.get_running_loop().time()
        since = {wait: since.get(wait, now) for wait in _waits(server)}
        read_seconds, unread = READ_SECONDS_WHEN_STOPPING if server.should_exit else READ_SECONDS, 0
        for wait, began in sorted(since.items(), key=lambda item: -item[1]):  # the newest have room first
            unread += _unread_bytes(wait.connection)
            crowded_out = wait.to_read and began < now and unread > MAX_UNREAD_BYTES
            if crowded_out or now - began >= (read_seconds if wait.to_read else IDLE_SECONDS):
                wait.connection.transport.abort()


def _waits(server: uvicorn.Server) -> Iterator[Wait]:
    for connection in server.server_state.connections:
        request, to_read = getattr(connection, "cycle", None), _unread_bytes(connection) > 0
        if to_read or request is None or request.response_complete:
            yield Wait(connection, request, to_read)


def _unread_bytes(connection: Any) -> int:
    return int(connection.transport.get_write_buffer_size())
