"""The asyncio form of a `Link`."""

import asyncio
import ssl
import time
from contextlib import suppress
from typing import Self, cast

from agentloop.waiting import Waiter
from agentloop.wire._history import Body
from agentloop.wire.http.links import READ_SIZE, readability

MAX_UNREAD = 2**20


class AsyncioLink(asyncio.BufferedProtocol):
    """A `Link` on the running loop."""

    _transport: asyncio.Transport

    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._buffer = memoryview(bytearray(READ_SIZE // 16))
        self._unread = bytearray()
        self._ended: OSError | bool = False
        self._reader: asyncio.Future[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._timer_at = 0.0

    @classmethod
    async def open(cls, host: str, port: int, waiter: Waiter, until: float) -> Self:
        """Connect. A name's addresses are tried side by side, and a bare address directly."""
        stagger = None if ":" in host or host.replace(".", "").isdigit() else 0.25
        async with asyncio.timeout(until - time.monotonic()):
            connect = waiter.event_loop().create_connection
            return (await connect(cls, host, port, happy_eyeballs_delay=stagger))[1]

    async def start_tls(self, context: ssl.SSLContext, host: str, until: float) -> None:
        async with asyncio.timeout(until - time.monotonic()):
            secure = await self._loop.start_tls(
                self._transport, self, context, server_hostname=host
            )
        if secure is None:
            raise ConnectionResetError("closed during the handshake")
        self._transport = secure

    async def send(self, pieces: Body, until: float) -> None:
        if self._transport.is_closing():  # what went wrong is for `receive` to say
            return
        if len(pieces) == 1:
            self._transport.write(pieces[0])
        else:  # in one call: a second write that met a hang-up would lose the answer before it
            self._transport.writelines(pieces)

    async def receive(self, until: float) -> bytes:
        while (left := until - time.monotonic()) > 0:
            if self._unread:
                data = bytes(self._unread)
                self._unread.clear()
                if len(data) > MAX_UNREAD:
                    self._transport.resume_reading()
                return data
            if isinstance(self._ended, OSError):
                raise self._ended
            if self._ended:
                return b""
            # One timer serves many reads: when it rings early, we come here and set the next.
            if self._timer is None or self._timer_at > until:
                self._stop_timer()
                self._timer, self._timer_at = self._loop.call_later(left, self._ring), until
            self._reader = self._loop.create_future()
            await self._reader
        raise TimeoutError

    def is_quiet(self) -> bool:
        return not (self._ended or self._unread or self._transport.is_closing() or self._readable())

    def close(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            if asyncio._get_running_loop() is self._loop:
                self._transport.abort()
            else:
                self._loop.call_soon_threadsafe(self._transport.abort)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self._readable = readability(transport.get_extra_info("socket").fileno())

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._unread += self._buffer[:nbytes]
        if nbytes == len(self._buffer) < READ_SIZE:  # only busy links pay for a large buffer
            self._buffer = memoryview(bytearray(READ_SIZE))
        if len(self._unread) > MAX_UNREAD:
            self._transport.pause_reading()
        self._wake()

    def connection_lost(self, exc: Exception | None) -> None:
        self._ended = exc if isinstance(exc, OSError) else True
        self._stop_timer()
        self._wake()

    def _ring(self) -> None:
        self._timer = None
        self._wake()

    def _stop_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None

    def _wake(self) -> None:
        if self._reader is not None and not self._reader.done():
            self._reader.set_result(None)
