"""The server without a socket, for httpx2 clients such as TypeSafe's and OpenAI's SDKs."""

import asyncio
import weakref
from concurrent.futures import Future
from threading import Thread

import httpx2

from kev_mlx.engine.thread import require_mlx_thread
from kev_mlx.kev import Kev
from kev_server.app import create_app


class InProcessTransport(httpx2.BaseTransport, httpx2.AsyncBaseTransport):
    """Hands every request to the server's app, whatever its host. Any number of clients, sync or async, may share it.

    Nothing times out and no queue fills: a call returns when the model has answered.
    """

    def __init__(self, kev: Kev) -> None:
        self._asgi = httpx2.ASGITransport(create_app(kev, queue_tokens=None))
        # A loop of its own serves sync callers too, even those inside a running loop, as in a notebook.
        self._loop = loop = asyncio.new_event_loop()
        Thread(target=_run, args=(loop,), name="kev-transport", daemon=True).start()
        weakref.finalize(self, loop.call_soon_threadsafe, loop.stop)

    def handle_request(self, request: httpx2.Request) -> httpx2.Response:
        future = self._send(request, request.read())
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, nobody wants the rest

    async def handle_async_request(self, request: httpx2.Request) -> httpx2.Response:
        return await asyncio.wrap_future(self._send(request, await request.aread()))

    def _send(self, request: httpx2.Request, body: bytes) -> Future[httpx2.Response]:
        require_mlx_thread()  # a forked child has no loop thread either, and would wait for ever
        # A base URL that is left over from a gateway has a path before the API's own.
        path = "".join(request.url.path.rpartition("/v1/")[1:])
        local = httpx2.Request(request.method, request.url.copy_with(path=path), headers=request.headers, content=body)

        async def exchange() -> httpx2.Response:
            response = await self._asgi.handle_async_request(local)
            return httpx2.Response(response.status_code, headers=response.headers, content=await response.aread())

        return asyncio.run_coroutine_threadsafe(exchange(), self._loop)


def _run(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
