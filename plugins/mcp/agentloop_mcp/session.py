"""One life of a connection: it starts or reaches the server, lists its tools, and says why not."""

import logging
import math
import os
from collections import deque
from contextlib import AsyncExitStack
from threading import Thread
from typing import TextIO

import anyio
import httpx2
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client import Transport
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import Tool

from agentloop_mcp.config import Server

logger = logging.getLogger("agentloop.mcp")

MAX_MESSAGE = 100 * 2**20
# These libraries log URLs, and a URL can hold a key.
_URL_LOGGERS = ("httpx2", "mcp.client.streamable_http", "mcp.client.sse")


class Session:
    """Once `settled` is set, there is a `client` or a `failure`. Setting `ended` closes it."""

    def __init__(self, name: str, server: Server) -> None:
        self._name, self._server = name, server
        self.settled, self.ended = anyio.Event(), anyio.Event()
        self.client: Client | None = None
        self.tools: list[Tool] = []
        self.failure = "it was closed."
        self._last_words: deque[str] = deque(maxlen=10)
        self._refusal: int | None = None

    async def hold(self, start_seconds: float) -> None:
        """Keep the session open. The SDK must be entered and left in one task, which is this."""
        try:
            with anyio.fail_after(start_seconds) as limit:
                async with AsyncExitStack() as stack:
                    # By the time that a result could be refused, the tool has had its effect.
                    client = Client(await self._transport(stack), validate_tool_results=False)
                    self.tools = await _list_tools(await stack.enter_async_context(client))
                    self.client, limit.deadline = client, math.inf
                    self.settled.set()
                    await self.ended.wait()
        except Exception as error:
            said = "".join(f"\n  {line}" for line in list(self._last_words))
            self.failure = self._explain(error, start_seconds) + (said and f" It wrote:{said}")
        finally:
            self.ended.set()
            self.settled.set()

    async def _transport(self, stack: AsyncExitStack) -> Transport:
        server = self._server
        if server.command:
            launch = StdioServerParameters(
                command=server.command, args=server.args, env=server.env, cwd=server.cwd or None
            )
            return stdio_client(launch, self._error_pipe(stack))
        for library in map(logging.getLogger, _URL_LOGGERS):
            library.addFilter(self._scrub_record)
            stack.callback(library.removeFilter, self._scrub_record)
        if server.type == "sse":
            return sse_client(server.url, server.headers, max_sse_event_size=MAX_MESSAGE)
        http = httpx2.AsyncClient(
            headers=server.headers,
            timeout=httpx2.Timeout(30, read=None),  # the tool's timeout and the deadline apply
            event_hooks={"response": [self._note_status]},
        )
        return streamable_http_client(
            server.url,
            http_client=await stack.enter_async_context(http),
            max_sse_event_size=MAX_MESSAGE,
            keep_open_on_network_error=True,
        )

    def _error_pipe(self, stack: AsyncExitStack) -> TextIO:
        """The server's stderr. It must be drained, or the server blocks once it is full."""
        ours, theirs = os.pipe()
        reader = Thread(target=self._read_errors, args=(ours,), name="agentloop-mcp", daemon=True)
        reader.start()
        stack.callback(reader.join, 1.0)
        return stack.enter_context(open(theirs, "w"))

    def _read_errors(self, pipe: int) -> None:
        with open(pipe, encoding="utf-8", errors="replace") as stream:
            while line := stream.readline(2**16):
                if text := self._shown(line.rstrip()):
                    self._last_words.append(text)
                    logger.debug("%s: %s", self._name, text)

    def _shown(self, text: str) -> str:
        return "".join(c if c.isprintable() else " " for c in self._server.scrub(text)[:500])

    def _scrub_record(self, record: logging.LogRecord) -> bool:
        if (clean := self._server.scrub(record.getMessage())) != record.getMessage():
            record.msg, record.args = clean, ()
        return True

    async def _note_status(self, response: httpx2.Response) -> None:
        """The SDK reports every refusal in the same words, without its status."""
        if response.request.method == "POST":
            self._refusal = response.status_code if response.is_error else None

    def _explain(self, error: BaseException, start_seconds: float) -> str:
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        if isinstance(error, TimeoutError):
            return f"it did not list its tools within {start_seconds:g} seconds."
        if isinstance(error, OSError) and self._server.command:
            if self._server.cwd and not os.path.isdir(self._server.cwd):
                return 'its "cwd" is not a folder.'
            program, *rest = self._server.command.split()
            advice = ' If "command" holds arguments, move them to "args".' if rest else ""
            return f"{program!r} cannot be run: {error.strerror}.{advice}"
        if self._refusal:
            return f'it answered HTTP {self._refusal}. Check its "url", "type" and "headers".'
        if isinstance(error, MCPError):
            error = error.__cause__ or error
        return self._shown(f"{str(error).rstrip('.')} ({type(error).__name__}).")


async def _list_tools(client: Client) -> list[Tool]:
    tools: dict[str, Tool] = {}
    cursor, seen = None, set[str]()
    while client.server_capabilities.tools is not None:
        page = await client.list_tools(cursor=cursor)
        tools |= {tool.name: tool for tool in page.tools}
        if not (cursor := page.next_cursor):
            break
        if cursor in seen:
            raise ValueError("its list of tools never ends")
        seen.add(cursor)
    return list(tools.values())
