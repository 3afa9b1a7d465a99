"""Reaches a server over stdio or HTTP, and explains a failure without showing credentials."""

import logging
import os
from collections import deque
from contextlib import AsyncExitStack
from threading import Thread
from typing import Any, TextIO

import httpx2
from mcp import MCPError, StdioServerParameters, stdio_client
from mcp.client import Transport
from mcp.client.oauth import OAuthError
from mcp.client.sse import sse_client
from mcp.client.streamable_http import streamable_http_client

from agentloop.secret import scrub
from agentloop_mcp import oauth
from agentloop_mcp.config import ServerConfig

logger = logging.getLogger("agentloop.mcp")

MAX_MESSAGE = 100 * 2**20
# These libraries log URLs, and a URL can hold a key.
_URL_LOGGERS = ("httpx2", "mcp.client.streamable_http", "mcp.client.sse")


class Transports:
    """Opens one server's transports. `error_status` is that of the last POST, if it failed."""

    def __init__(self, name: str, server: ServerConfig) -> None:
        self._name, self._server = name, server
        self.error_status: int | None = None
        self._stderr_tail: deque[str] = deque(maxlen=10)
        self._tokens: deque[str] = deque(maxlen=10)

    def stdio(self, stack: AsyncExitStack) -> Transport:
        """Start the server's program."""
        server = self._server
        launch = StdioServerParameters(
            command=server.command, args=server.args, env=server.env, cwd=server.cwd or None
        )
        self._stderr_tail.clear()
        return stdio_client(launch, self._error_pipe(stack))

    async def http(self, stack: AsyncExitStack, auth: httpx2.Auth | None, sse: bool) -> Transport:
        """Streamable HTTP, or with `sse` the older transport."""

        def make_client(*_: Any, **__: Any) -> httpx2.AsyncClient:
            return httpx2.AsyncClient(
                headers=self._server.headers,
                auth=auth,
                timeout=httpx2.Timeout(30, read=None),  # the tool's timeout and the deadline apply
                event_hooks={"response": [self._note_exchange]},
            )

        url, self.error_status = self._server.url, None
        if sse:
            return sse_client(url, httpx_client_factory=make_client, max_sse_event_size=MAX_MESSAGE)
        return streamable_http_client(
            url,
            http_client=await stack.enter_async_context(make_client()),
            max_sse_event_size=MAX_MESSAGE,
            keep_open_on_network_error=True,
        )

    def scrub_logs(self, stack: AsyncExitStack) -> None:
        """Keep this server's credentials out of the libraries' logs until `stack` closes."""
        for library in map(logging.getLogger, _URL_LOGGERS):
            library.addFilter(self._scrub_record)
            stack.callback(library.removeFilter, self._scrub_record)

    def scrub(self, text: str) -> str:
        """Hide the config's credentials, and the tokens that were sent."""
        return self._server.scrub(scrub(text, list(self._tokens)))

    def explain(self, error: BaseException) -> str:
        """Why the server could not be opened, with the end of its stderr."""
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        stderr = "".join(f"\n  {line}" for line in list(self._stderr_tail))
        return self._cause(error) + (f" It wrote:{stderr}" if stderr else "")

    def _cause(self, error: BaseException) -> str:
        if isinstance(error, TimeoutError):
            return str(error)
        if isinstance(error, OAuthError):
            return self._shown(oauth.explain(error, self._name))
        if isinstance(error, OSError) and self._server.command:
            if self._server.cwd and not os.path.isdir(self._server.cwd):
                return 'its "cwd" is not a folder.'
            program, *rest = self._server.command.split()
            advice = ' If "command" holds arguments, move them to "args".' if rest else ""
            return f"{program!r} cannot be run: {error.strerror}.{advice}"
        if self.error_status:
            return f'it answered HTTP {self.error_status}. Check its "url", "type" and "headers".'
        if isinstance(error, MCPError):
            error = error.__cause__ or error
        return self._shown(f"{str(error).rstrip('.')} ({type(error).__name__}).")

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
                    self._stderr_tail.append(text)
                    logger.debug("%s: %s", self._name, text)

    def _shown(self, text: str) -> str:
        return "".join(c if c.isprintable() else " " for c in self.scrub(text)[:500])

    def _scrub_record(self, record: logging.LogRecord) -> bool:
        if (clean := self.scrub(record.getMessage())) != record.getMessage():
            record.msg, record.args = clean, ()
        return True

    async def _note_exchange(self, response: httpx2.Response) -> None:
        """The SDK reports every HTTP error in the same words, without its status."""
        token = response.request.headers.get("Authorization", "").rpartition(" ")[2]
        if token not in self._tokens:
            self._tokens.append(token)
        if response.request.method == "POST":
            self.error_status = response.status_code if response.is_error else None
