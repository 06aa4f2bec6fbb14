"""Who may call: whoever has the key or, when there is none, anyone but a web page of another site."""

import socket
from collections.abc import Collection
from hmac import compare_digest
from ipaddress import ip_address
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from kev_server.config import Config
from kev_server.errors import error_response

NO_KEY = "The API key is missing or wrong. Send the server's KEV_API_KEY as 'Authorization: Bearer KEY'."
FOREIGN_HOST = "Without a key, this server answers only to its own address. To use another name, set KEV_API_KEY."
FOREIGN_ORIGIN = "Pages of other sites may not use this server. To let one, name it with --allow-origin."


class Guard:
    def __init__(self, app: ASGIApp, config: Config, keyless_paths: Collection[str]) -> None:
        self._app, self._config, self._keyless_paths = app, config, keyless_paths
        self._names = {"localhost", config.host.lower()}
        if not config.loopback:
            machine = socket.gethostname().lower()
            short = machine.partition(".")[0]
            self._names |= {machine, short, f"{short}.local"}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(scope["path"], Headers(scope=scope))
        await (error_response(refusal) if refusal else self._app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> HTTPException | None:
        if key := self._config.key:
            sent = headers.get("authorization", "").encode()
            if path in self._keyless_paths or compare_digest(sent, f"Bearer {key}".encode()):
                return None
            return HTTPException(401, NO_KEY, {"www-authenticate": "Bearer"})
        host, origin = headers.get("host", "localhost"), headers.get("origin")  # HTTP/1.0 needs no Host
        if not self._is_own(host):
            return HTTPException(403, FOREIGN_HOST)
        if origin not in (None, f"http://{host}", f"https://{host}", *self._config.origins):
            return HTTPException(403, FOREIGN_ORIGIN)
        return None

    def _is_own(self, host: str) -> bool:
        """A site can point its own name at this machine, and so pass for the same origin. A bare address cannot."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            return name in self._names or ip_address(name).is_loopback or not self._config.loopback
        except ValueError:
            return False
