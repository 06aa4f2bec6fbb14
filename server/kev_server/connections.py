"""Deadlines for connections. uvicorn times only the silence after a response, and any byte restarts that clock."""

import asyncio
from typing import Any, NamedTuple

import uvicorn

IDLE_SECONDS = 150  # clients must let go first: the Python SDK does after 30 s, and Caddy after 120
READ_SECONDS = 60  # for a caller to read its response
READ_SECONDS_WHEN_STOPPING = 5
MAX_UNREAD_BYTES = 64 * 2**20  # of all responses together
SWEEP_SECONDS = 1.0


class Wait(NamedTuple):
    """What the server is waiting for a client to do, and since when."""

    exchange: object  # the connection's latest request, if it has made one
    to_read: bool  # a response; otherwise, to send the next request
    since: float


async def drop_stalled_connections(server: uvicorn.Server) -> None:
    """Runs until it is cancelled."""
    waits: dict[Any, Wait] = {}
    while True:
        await asyncio.sleep(SWEEP_SECONDS)
        now, earlier = asyncio.get_running_loop().time(), waits
        waits = {}
        for connection in server.server_state.connections:
            exchange, to_read = getattr(connection, "cycle", None), _unread_bytes(connection) > 0
            if to_read or exchange is None or exchange.response_complete:
                wait = earlier.get(connection)
                waits[connection] = wait if wait and wait[:2] == (exchange, to_read) else Wait(exchange, to_read, now)

        read_seconds, unread = READ_SECONDS_WHEN_STOPPING if server.should_exit else READ_SECONDS, 0
        for connection, wait in sorted(waits.items(), key=lambda item: -item[1].since):  # the newest have room first
            unread += _unread_bytes(connection)
            crowded_out = wait.to_read and wait.since < now and unread > MAX_UNREAD_BYTES
            if crowded_out or now - wait.since >= (read_seconds if wait.to_read else IDLE_SECONDS):
                connection.transport.abort()


def _unread_bytes(connection: Any) -> int:
    return int(connection.transport.get_write_buffer_size())
