"""The server's socket."""

import errno
import socket
from ipaddress import ip_address
from typing import Any

from kev_mlx.errors import KevError
from kev_server.config import Address


def listen(where: Address) -> socket.socket:
    family, address = where.resolved
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)  # asyncio sets NODELAY only if it says TCP
    try:
        if _is_taken(family, address):
            raise OSError(errno.EADDRINUSE, "")
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
        listener.listen()
    except OSError as error:
        listener.close()
        if error.errno == errno.EADDRINUSE:
            raise KevError(f"Port {where.port} is in use. Stop what uses it, or choose another with --port.") from None
        raise KevError(
            f"Cannot listen on {where.host}, port {where.port}: {error.strerror}. Choose another --host or --port."
        ) from None
    return listener


def _is_taken(family: socket.AddressFamily, address: tuple[Any, ...]) -> bool:
    """Whether something answers there. macOS would let us bind loopback anyway, and take that program's callers."""
    host = ip_address(address[0])
    if not (address[1] and (host.is_loopback or host.is_unspecified)):
        return False
    with socket.socket(family) as probe:
        probe.settimeout(1)
        return probe.connect_ex(address) == 0


def url_of(host: str, port: int) -> str:
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
