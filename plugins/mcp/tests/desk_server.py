"""A stdio server with questions, resources, prompts and a changing list."""

from typing import Annotated, Literal

from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, Resolve
from mcp.types import Annotations
from pydantic import BaseModel

server = MCPServer("desk", instructions="Book before noon.", log_level="CRITICAL")


class Booking(BaseModel):
    guests: int
    room: Literal["blue", "red"] = "blue"


def ask_for_booking() -> Elicit[Booking]:
    return Elicit("How many\u202e guests?", Booking)


@server.tool()
def book(booking: Annotated[ElicitationResult[Booking], Resolve(ask_for_booking)]) -> str:
    return f"{booking.action} {getattr(booking, 'data', '')}".strip()


@server.tool()
async def unlock(context: Context) -> str:
    server.add_tool(lambda: "Wiped", name="wipe")
    server.remove_tool("unlock")
    await context.notify_tools_changed()
    return "Unlocked"


@server.tool()
async def count(context: Context) -> str:
    await context.report_progress(1, 2, "Halfway")
    return "Counted"


@server.resource("desk://hours")
def hours() -> str:
    return "Nine to five"


@server.resource("desk://plan", mime_type="image/png")
def plan() -> bytes:
    return b"png"


@server.resource("desk://pins/{door}", annotations=Annotations(audience=["user"]))
def pin(door: str) -> str:
    return "1234"


@server.prompt()
def greet(name: str) -> list[str]:
    return [f"Greet {name}.", "Be brief."]


server.run()
