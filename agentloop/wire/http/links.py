"""A TCP connection whose every wait ends by a given time, and its blocking form."""

from __future__ import annotations

import select
import socket
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Protocol, Self, TypeVar

from agentloop.waiting import Waiter
from agentloop.wire._history import Body

if TYPE_CHECKING:
    import ssl

READ_SIZE = 2**16

T = TypeVar("T")


class Link(Protocol):
    """Bytes both ways. Failures are `OSError`s, and times are those of `time.monotonic`."""

    async def start_tls(self, context: ssl.SSLContext, host: str, until: float) -> None:
        """Shake hands, and encrypt from here on."""

    async def send(self, pieces: Body, until: float) -> None:
        """Send all of each piece, of which none is empty."""

    async def receive(self, until: float) -> bytes:
        """The next bytes, or none once the peer has closed."""

    def is_quiet(self) -> bool:
        """Whether the link is open with nothing unread, as an idle one must be."""

    def close(self) -> None:
        """Drop the link at once. Any thread may call this."""


def readability(descriptor: int) -> Callable[[], object]:
    """A test of whether a socket has bytes, or its end, waiting."""
    if sys.platform == "win32":  # elsewhere, select fails on descriptors above 1023
        return lambda: select.select([descriptor], [], [], 0)[0]
    poll = select.poll()
    poll.register(descriptor, select.POLLIN)
    return partial(poll.poll, 0)


class BlockingLink:
    """A `Link` that blocks its thread."""

    def __init__(self, connected: socket.socket) -> None:
        self._socket, self._readable = connected, readability(connected.fileno())
        connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    @classmethod
    async def open(cls, host: str, port: int, waiter: Waiter, until: float) -> Self:
        """Connect on a thread, because looking up a name has no timeout of its own."""
        # Half the time for each address, so that one which swallows packets leaves time for more.
        seconds = max((until - time.monotonic()) / 2, 0.001)
        address = host.encode("ascii"), port
        return await waiter.run(lambda: cls(socket.create_connection(address, seconds)), until)  # type: ignore[arg-type]

    async def start_tls(self, context: ssl.SSLContext, host: str, until: float) -> None:
        self._socket = secure = context.wrap_socket(
            self._socket, server_hostname=host, do_handshake_on_connect=False
        )
        self._persist(secure.do_handshake, False, until)

    async def send(self, pieces: Body, until: float) -> None:
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                rest = rest[self._persist(self._socket.send, rest, until) :]

    async def receive(self, until: float) -> bytes:
        return self._persist(self._socket.recv, READ_SIZE, until)

    def _persist(self, action: Callable[..., T], argument: object, until: float) -> T:
        """Wait a second at a time, which saves setting the socket's timeout for each read."""
        while (left := until - time.monotonic()) > 0:
            if (step := min(left, 1.0)) != self._socket.gettimeout():
                self._socket.settimeout(step)
            try:
                return action(argument)
            except TimeoutError as error:
                if error.errno:  # the system's own timeout: the connection is dead
                    raise
        raise TimeoutError

    def is_quiet(self) -> bool:
        return not self._readable()

    def close(self) -> None:
        self._socket.close()

    __del__ = close  # for a link that opens after its caller has stopped waiting
