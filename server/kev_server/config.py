"""The server's settings, checked before anything is loaded."""

import re
import socket
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_address
from typing import Any

from kev_mlx.errors import KevError

ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")  # exactly as a browser writes it
KEY = re.compile(r"[!-~]+")  # what every client can put in a header


@dataclass(frozen=True, kw_only=True)
class Config:
    host: str
    port: int
    key: str | None = field(repr=False)
    waive_key: bool
    origins: tuple[str, ...]
    queue_tokens: int

    def __post_init__(self) -> None:
        if self.key and not KEY.fullmatch(self.key):
            raise KevError("KEV_API_KEY may hold only ASCII letters, digits and punctuation, with no spaces.")
        if self.key and self.waive_key:
            raise KevError("--no-key was given, but KEV_API_KEY is set. Remove one of them.")
        for origin in self.origins:
            if not ORIGIN.fullmatch(origin):
                raise KevError(
                    f"--allow-origin cannot be {origin!r}. Give a scheme and a host in lower case, with no path or "
                    "wildcard, such as https://app.example.com or http://localhost:3000."
                )
        if not (self.loopback or self.key or self.waive_key):
            raise KevError(
                f"--host {self.host} lets other machines connect. Set KEV_API_KEY to a secret for them to send, "
                "or add --no-key to let in everyone who can reach this one."
            )

    @cached_property
    def address(self) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
        """Where to listen. IPv4 comes first when a name has both."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError):
            raise KevError(f"--host {self.host!r} is not an address or a known name. Try 127.0.0.1.") from None
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, address

    @property
    def loopback(self) -> bool:
        return ip_address(self.address[1][0]).is_loopback
