"""The server's settings, checked before anything is loaded."""

import re
import socket
from dataclasses import dataclass, field
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from kev_mlx.errors import KevError

HOST, PORT = "127.0.0.1", 8009
QUEUE_TOKENS = 262_144
ORIGIN = re.compile(r"[a-z][a-z0-9+.-]*://[a-z0-9_.:\[\]-]+")  # exactly as a browser writes it
KEY = re.compile(r"[!-~]+")  # what every client can put in a header


@dataclass(frozen=True)
class Address:
    """Where the server listens."""

    host: str
    port: int

    @cached_property
    def resolved(self) -> tuple[socket.AddressFamily, tuple[Any, ...]]:
        """IPv4 comes first when a name has both."""
        try:
            found = socket.getaddrinfo(self.host, self.port, type=socket.SOCK_STREAM)
        except (socket.gaierror, UnicodeError):
            raise KevError(f"--host {self.host!r} is not an address or a known name. Try 127.0.0.1.") from None
        family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
        return family, address

    @cached_property
    def loopback(self) -> bool:
        return ip_address(self.resolved[1][0]).is_loopback

    @cached_property
    def _names(self) -> set[str]:
        machine = socket.gethostname().lower()
        short = machine.partition(".")[0]
        return {"localhost", self.host.lower(), *(() if self.loopback else (machine, short, f"{short}.local"))}

    def accepts_host(self, host_header: str) -> bool:
        """Against DNS rebinding: a site can point its own name at this machine, but cannot fake a bare address."""
        try:
            name = urlsplit(f"//{host_header}").hostname or ""
            return name in self._names or ip_address(name).is_loopback or not self.loopback
        except ValueError:
            return False


@dataclass(frozen=True, kw_only=True)
class Access:
    """Who may call."""

    address: Address | None = None  # None inside another app, which knows its own names
    key: str | None = field(default=None, repr=False)
    no_key: bool = False
    origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.key and not KEY.fullmatch(self.key):
            raise KevError("The key (KEV_API_KEY) may hold only ASCII letters, digits and punctuation, with no spaces.")
        if self.key and self.no_key:
            raise KevError("--no-key was given, but so was a key, in KEV_API_KEY or --key-file. Remove one of them.")
        for origin in self.origins:
            if not ORIGIN.fullmatch(origin):
                raise KevError(
                    f"--allow-origin cannot be {origin!r}. Give a scheme and a host in lower case, with no path or "
                    "wildcard, such as https://app.example.com or http://localhost:3000."
                )
        if self.address and not (self.address.loopback or self.key or self.no_key):
            raise KevError(
                f"--host {self.address.host} lets other machines connect. Set KEV_API_KEY to a secret for them to "
                "send, or add --no-key to let in everyone who can reach this one."
            )


def read_key(file: Path) -> str:
    """An empty file is an error, or it would open the server to everyone."""
    if key := file.read_text(encoding="utf-8-sig", errors="replace").strip():
        return key
    raise KevError(f"{file} holds no key.")


def absolute(path: str | Path) -> str:
    """A link is not followed: it names the model, and may be moved to a newer one."""
    return str(Path(path).expanduser().absolute())
