"""HTTP to a System One server, with the retries that it asks for."""

import asyncio
import time
from contextlib import suppress
from email.utils import parsedate_to_datetime

import httpx2

from kev_mlx.errors import KevError

ROUTE = "/v1/systemone"
DEFAULT_MODEL = "jev-latest"  # the SDKs' default, which every server must accept
FINGERPRINT_HEADER = "x-kev-fingerprint"
TIMEOUT = httpx2.Timeout(600, connect=10)  # a long state takes minutes
ATTEMPTS = 4
ATTEMPTS_WHEN_BUSY = 20
FIRST_WAIT, LONGEST_WAIT = 0.5, 300
BUSY = (429, 503, 529)
REFUSED = (400, 413, 422)  # the request's own fault
LOOPBACK = ("localhost", "127.0.0.1", "::1")


class Connection:
    def __init__(
        self,
        url: str,
        key: str | None,
        concurrency: int = 1,
        *,
        retry: bool = True,
        transport: httpx2.AsyncBaseTransport | None = None,
    ) -> None:
        root, key = _root(url), (key or "").strip()
        if not (key.isascii() and key.isprintable()):
            raise KevError("The API key holds a character that cannot be sent in a header.")
        self.url, self._retry = str(root.copy_with(username=None, password=None)).rstrip("/"), retry
        self._client = httpx2.AsyncClient(
            base_url=root,
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=TIMEOUT,
            limits=httpx2.Limits(max_connections=concurrency, max_keepalive_connections=concurrency),
            transport=transport,
            trust_env=not (root.scheme == "http" and root.host in LOOPBACK),  # or HTTP_PROXY gets the text and key
        )

    async def aclose(self) -> None:
        await self._client.aclose()

    async def send(self, method: str, path: str, body: bytes | None = None) -> httpx2.Response:
        """Send a request, retrying while the failure may be temporary. Returns the last response."""
        attempt = 0
        while True:
            wait, attempt = min(30.0, FIRST_WAIT * 2**attempt), attempt + 1
            try:
                response = await self._client.request(method, path, content=body)
            except httpx2.RequestError as error:
                if attempt >= ATTEMPTS or not self._retry:
                    raise KevError(f"No answer from {self.url}: {str(error) or type(error).__name__}") from None
                await asyncio.sleep(wait)
                continue
            status, asked = response.status_code, _asked_wait(response.headers)
            passing = status in (408, *BUSY) or (status >= 500 and status != 501)
            limit = ATTEMPTS_WHEN_BUSY if status in BUSY and asked is not None else ATTEMPTS
            wait = wait if asked is None else asked
            if not (passing and self._retry) or attempt >= limit or wait > LONGEST_WAIT:
                return response
            await asyncio.sleep(wait)


def _root(url: str) -> httpx2.URL:
    with suppress(httpx2.InvalidURL):
        root = httpx2.URL(url.strip().rstrip("/").removesuffix(ROUTE).removesuffix("/v1"))
        if root.scheme in ("http", "https") and root.host and not root.query:
            return root
    raise KevError("--url must be a server's address, such as http://127.0.0.1:8009.")


def _asked_wait(headers: httpx2.Headers) -> float | None:
    """The seconds that the server asks us to wait, if it says. Retry-After may be a number or a date."""
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after-ms"]) / 1000)
    with suppress(KeyError, ValueError):
        return max(0, float(headers["retry-after"]))
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
