"""Who may call: whoever has the key or, when there is none, anyone but a web page of another site."""

from collections.abc import Collection
from dataclasses import dataclass
from hmac import compare_digest

from starlette._utils import get_route_path
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send

from kev_server.config import Access
from kev_server.formats import error_response

NO_KEY = "The API key is missing or wrong. Send the server's KEV_API_KEY as 'Authorization: Bearer KEY'."
FOREIGN_HOST = "Without a key, this server answers only to its own address. To use another name, set KEV_API_KEY."
FOREIGN_ORIGIN = "Pages of other sites may not use this server. To let one, name it with --allow-origin."


@dataclass
class Guard:
    app: ASGIApp
    access: Access
    keyless_paths: Collection[str]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = scope["type"] == "http" and self._refusal(get_route_path(scope), Headers(scope=scope))
        await (error_response(refusal, scope) if refusal else self.app)(scope, receive, send)

    def _refusal(self, path: str, headers: Headers) -> HTTPException | None:
        if key := self.access.key:
            sent = headers.get("authorization", "").encode()
            if path in self.keyless_paths or compare_digest(sent, f"Bearer {key}".encode()):
                return None
            return HTTPException(401, NO_KEY, {"www-authenticate": "Bearer"})
        host, origin = headers.get("host", "localhost"), headers.get("origin")  # HTTP/1.0 needs no Host
        if self.access.address and not self.access.address.accepts_host(host):
            return HTTPException(403, FOREIGN_HOST)
        if origin not in (None, f"http://{host}", f"https://{host}", *self.access.origins):
            return HTTPException(403, FOREIGN_ORIGIN)
        return None
