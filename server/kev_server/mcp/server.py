"""The protocol, on standard input and output.

This uses the SDK's low-level server: the high-level one would decode a state that happens to look like JSON.
"""

import asyncio
import json
from contextlib import aclosing
from importlib.metadata import version
from itertools import count
from typing import TYPE_CHECKING, Any

import httpx2
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.stdio import stdio_server

from kev_mlx.clients.connection import Connection
from kev_mlx.errors import KevError
from kev_server.config import Access
from kev_server.log import start_logging
from kev_server.mcp import descriptions
from kev_server.mcp.tools import CONCURRENCY, Tools

if TYPE_CHECKING:
    from kev_server.pool import ModelPool

PROGRESS_SECONDS = 5  # many clients restart their timeout at each sign of life, and a first download takes minutes
READ_ONLY = types.ToolAnnotations(read_only_hint=True, open_world_hint=False)
TOOLS = [
    types.Tool(
        name="decide", description=descriptions.DECIDE, input_schema=descriptions.DECIDE_SCHEMA, annotations=READ_ONLY
    ),
    types.Tool(
        name="decide_many",
        description=descriptions.DECIDE_MANY,
        input_schema=descriptions.DECIDE_MANY_SCHEMA,
        annotations=READ_ONLY,
    ),
]


def serve_remote(url: str, key: str | None, model: str | None) -> None:
    asyncio.run(_serve(Tools(Connection(url, key, CONCURRENCY), model)))


def serve_local(pool: "ModelPool") -> None:
    """Serve a model in this process. Nothing is downloaded or loaded until a tool is called."""
    from kev_server.app import build_app
    from kev_server.health import Health

    start_logging()
    transport = httpx2.ASGITransport(build_app(Health(pool), Access(), queue_tokens=None))
    server = Connection("http://localhost", None, retry=False, transport=transport)
    [model] = pool.models
    tools = Tools(server, model.name, local_failure=lambda: pool.failure or (not model.loaded and model.load_error))
    with pool.maintenance():
        asyncio.run(_serve(tools))


def mcp_server(tools: Tools) -> Server[Any]:
    handlers = {"decide": tools.decide, "decide_many": tools.decide_many}

    async def list_tools(context: ServerRequestContext[Any], params: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=TOOLS)

    async def call_tool(
        context: ServerRequestContext[Any], params: types.CallToolRequestParams
    ) -> types.CallToolResult:
        if params.name not in handlers:
            raise MCPError(types.INVALID_PARAMS, f"Unknown tool. There are: {', '.join(handlers)}.")
        progress = asyncio.create_task(_report_progress(context))
        try:
            result = await handlers[params.name](params.arguments or {})
        except KevError as error:
            return types.CallToolResult(content=[types.TextContent(text=str(error))], is_error=True)
        finally:
            progress.cancel()
        text = json.dumps(result, ensure_ascii=False, separators=(",", ":"))
        return types.CallToolResult(content=[types.TextContent(text=text)], structured_content=result)

    return Server(
        "kev-mlx",
        version=version("kev-mlx"),
        instructions=descriptions.INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )


async def _report_progress(context: ServerRequestContext[Any]) -> None:
    for seconds in count(PROGRESS_SECONDS, PROGRESS_SECONDS):
        await asyncio.sleep(PROGRESS_SECONDS)
        await context.session.report_progress(seconds, message="Loading the model, or answering")


async def _serve(tools: Tools) -> None:
    server = mcp_server(tools)
    async with aclosing(tools.server), stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())
