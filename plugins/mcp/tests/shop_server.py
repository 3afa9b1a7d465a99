"""A real MCP server for the tests: `shop_server.py stdio`, or `http` or `sse` with a port."""

import asyncio
import os
import socket
import sys

import uvicorn
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Image
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import BaseModel

server = MCPServer("shop", log_level="CRITICAL")
waits = {"begun": 0, "cancelled": 0}


class Order(BaseModel):
    id: int
    items: list[str]


@server.tool(annotations=ToolAnnotations(read_only_hint=True))
def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@server.tool(annotations=ToolAnnotations(idempotent_hint=True))
def order(id: int) -> Order:
    return Order(id=id, items=["tea"])


@server.tool()
def photo(size: int) -> Image:
    return Image(data=b"x" * size, format="png")


@server.tool()
def refuse(reason: str) -> str:
    raise ToolError(reason)


@server.tool()
def identity(context: Context) -> dict:
    headers = dict(context.headers or {})
    return {"pid": os.getpid(), "env": dict(os.environ), "headers": headers, "waits": waits}


@server.tool()
async def wait() -> str:
    waits["begun"] += 1
    try:
        await asyncio.Event().wait()
    finally:
        waits["cancelled"] += 1


@server.tool()
def die() -> str:
    os._exit(1)


if sys.argv[1] == "stdio":
    server.run()
else:
    listener = socket.create_server(("127.0.0.1", int(sys.argv[2])))
    print(listener.getsockname()[1], flush=True)
    app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])
