"""A request's body: received within limits, then decompressed and parsed."""

import asyncio
import gzip
import io
import json
import re
import sys
import zlib
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kev_mlx.errors import BusyError, Problem, RequestError
from kev_mlx.protocol.values import MAX_DEPTH

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MAX_BODY_BYTES = 4 * 2**20  # as sent, and again once decompressed
MAX_HELD_BYTES = 16 * MAX_BODY_BYTES  # of all the requests in hand
SMALL_BODY_BYTES = 32 * 2**10  # tokenized in milliseconds
MAX_CONTAINERS = 250_000  # arrays and objects; 4 MiB can hold two million, and parsing those stops every thread
STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"?', re.DOTALL)
UPLOAD_SECONDS = 60
LINGER_SECONDS = 5
DECODERS: dict[str, Callable[[io.BytesIO], io.BufferedIOBase]] = {
    "gzip": lambda file: gzip.GzipFile(fileobj=file),
    "zstd": zstd.ZstdFile,
}


def parse_json(content: bytes) -> Any:
    """Parse with the standard library, which reads numbers and repeated keys as they were read in training."""
    if _brackets(content) > MAX_CONTAINERS and _brackets(STRING.sub(b"", content)) > MAX_CONTAINERS:
        raise HTTPException(413, f"The body is over the limit of {MAX_CONTAINERS:,} arrays and objects.")
    try:
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise RequestError(Problem((error.pos,), f"Invalid JSON: {error}", "json_invalid")) from None
    except RecursionError:
        raise RequestError(Problem((), f"Nested deeper than the limit of {MAX_DEPTH} levels")) from None
    except UnicodeDecodeError:
        raise HTTPException(400, "The body is not UTF-8 text.") from None
    except ValueError:
        digits = sys.get_int_max_str_digits()
        raise HTTPException(400, f"The body holds an integer of more than {digits:,} digits.") from None


def _brackets(content: bytes) -> int:
    return content.count(b"[") + content.count(b"{")


class BodyReader:
    """Receives bodies and counts the bytes held. A small body always gets in, whatever the large ones take."""

    def __init__(self) -> None:
        self._held = 0
        self._decompressor = ThreadPoolExecutor(1, "decompressor")

    @asynccontextmanager
    async def read(self, request: Request) -> AsyncIterator[bytes]:
        """The body, decompressed. It counts against the limit until the block ends."""
        encoding, size = _check_headers(request.headers), 0

        def resize(new_size: int, when: str) -> None:
            nonlocal size
            self._held += new_size - size
            size = new_size
            if size > MAX_BODY_BYTES:
                raise _too_large(when)
            if size > SMALL_BODY_BYTES and self._held > MAX_HELD_BYTES:
                raise BusyError(retry_after=1)

        try:
            body = await _receive(request, resize)
            if encoding != "identity":
                body = await self._decompress(body, encoding)
                resize(len(body), "once decompressed")
            yield body
        finally:
            self._held -= size

    async def _decompress(self, sent: bytes, encoding: str) -> bytes:
        def decompress(most: int) -> bytes:
            try:
                with DECODERS[encoding](io.BytesIO(sent)) as file:
                    return file.read(most + 1)
            except (gzip.BadGzipFile, zlib.error, zstd.ZstdError, EOFError):
                raise HTTPException(400, f"The body is not valid {encoding} data.") from None

        if len(sent) <= SMALL_BODY_BYTES and len(body := decompress(SMALL_BODY_BYTES)) <= SMALL_BODY_BYTES:
            return body
        return await asyncio.wrap_future(self._decompressor.submit(decompress, MAX_BODY_BYTES))


async def _receive(request: Request, on_growth: Callable[[int, str], None]) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(UPLOAD_SECONDS):
            async for chunk in request.stream():
                body += chunk
                on_growth(len(body), "as sent")
    except TimeoutError:
        raise HTTPException(408, f"The body did not arrive within {UPLOAD_SECONDS} seconds.") from None
    return bytes(body)


def _check_headers(headers: Headers) -> str:
    """Refuse what can be refused unread, and return the encoding."""
    media_type = headers.get("content-type", "application/json").partition(";")[0].strip().lower()
    if media_type.startswith("multipart/"):
        message = "Kev reads text only, so it cannot take images or other assets. Send JSON, not multipart data"
        raise RequestError(Problem((), message, "unsupported"))
    if media_type != "application/json" and not media_type.endswith("+json"):
        raise RequestError(Problem((), "Send the header Content-Type: application/json", "content_type"))
    encoding = ", ".join(headers.getlist("content-encoding")).lower() or "identity"
    if encoding not in ("identity", *DECODERS):
        raise HTTPException(415, "Content-Encoding must be zstd, gzip or absent.", {"accept-encoding": "zstd, gzip"})
    if int(headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise _too_large("as sent")
    return encoding


def _too_large(when: str) -> HTTPException:
    return HTTPException(413, f"The body is over the limit of {MAX_BODY_BYTES:,} bytes, {when}.")


@dataclass
class LingeringClose:
    """Closing a connection in mid-upload resets it, and the caller never reads why. So discard the upload first.

    uvicorn does that itself on a connection that is kept alive.
    """

    app: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or Headers(scope=scope).get("connection", "").lower() != "close":
            return await self.app(scope, receive, send)
        uploading = True

        async def receive_and_note() -> Message:
            nonlocal uploading
            message = await receive()
            uploading = message.get("more_body", False)
            return message

        async def send_and_linger(message: Message) -> None:
            if uploading and message["type"] == "http.response.body":
                await send({**message, "more_body": True})
                with suppress(TimeoutError):
                    async with asyncio.timeout(LINGER_SECONDS):
                        while uploading:
                            await receive_and_note()
                message = {"type": "http.response.body"}
            await send(message)

        return await self.app(scope, receive_and_note, send_and_linger)
