"""One HTTP/1.1 exchange on a link. httptools, the llhttp binding that uvicorn uses, does all the
parsing."""

from collections.abc import Callable, Mapping

import httptools

from agentloop.errors import ResponseInvalid
from agentloop.wire._history import Body
from agentloop.wire.http.links import Link
from agentloop.wire.http.transport import Patience, network_error

MAX_BYTES_WITHOUT_BODY = 2**18
MAX_BYTES_JOINED = 2**20


def opening(method: str, target: str, headers: Mapping[str, str]) -> bytes:
    """A request's first line and headers, all but its length."""
    fields = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
    return f"{method} {target} HTTP/1.1\r\n{fields}".encode()


class Exchange:
    """A request, and then its `Response`."""

    on_status = on_chunk_header = on_chunk_complete = None  # the parser is slow to find them absent

    def __init__(
        self, link: Link, host: str, patience: Patience, release: Callable[[Link], None]
    ) -> None:
        self.status = 0
        self.headers: list[tuple[bytes, bytes]] = []
        self._link: Link | None = link
        self._host, self._patience, self._release = host, patience, release
        self._chunks: list[bytes] = []
        self._sent = self._complete = self._reusable = False
        self._overhead = 0
        self.on_body = self._chunks.append
        self._parser = httptools.HttpResponseParser(self)

    async def start(self, opening: bytes, body: Body) -> None:
        """Send the request, and read the response up to the end of its headers."""
        assert self._link  # noqa: S101
        size = sum(map(len, body))
        pieces: Body = [opening, b"content-length: %d\r\n\r\n" % size, *body]
        pieces = [b"".join(pieces)] if size < MAX_BYTES_JOINED else [*filter(None, pieces)]
        try:
            await self._link.send(pieces, self._patience.until())
            self._sent = True
        except OSError:
            pass  # the server may have hung up on us with an answer, such as a 413
        while not self.status:
            await self._receive()

    async def _receive(self) -> None:
        assert self._link  # noqa: S101
        try:
            data = await self._link.receive(self._patience.until())
            if not data and not self._ends_by_closing():
                raise ConnectionError("it closed before the reply was complete")
        except OSError as error:
            raise network_error("read" if self._sent else "send", self._host, error) from None
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            self._reusable = False
            if not self._complete:
                raise self._invalid("is not valid HTTP") from None
        self._complete |= not data
        self._overhead = 0 if self._chunks else self._overhead + len(data)
        if self._overhead > MAX_BYTES_WITHOUT_BODY:
            raise self._invalid("has endless headers")

    def _invalid(self, problem: str) -> ResponseInvalid:
        message = f"The reply from {self._host} {problem}."
        return ResponseInvalid(message, phase="read", request_sent=True)

    def _ends_by_closing(self) -> bool:
        names = {name.lower() for name, _ in self.headers}
        return bool(self.status) and not names & {b"content-length", b"transfer-encoding"}

    def on_message_begin(self) -> None:
        if self._complete:
            raise ValueError("a second response")

    def on_header(self, name: bytes, value: bytes) -> None:
        self.headers.append((name, value))

    def on_headers_complete(self) -> None:
        if (status := self._parser.get_status_code()) >= 200:
            self.status = status
        else:
            self.headers.clear()

    def on_message_complete(self) -> None:
        self._complete = bool(self.status)
        self._reusable = self._sent and self._complete and self._parser.should_keep_alive()

    async def read(self) -> bytes | None:
        while not self._chunks:
            if self._complete:
                return None
            await self._receive()
        data = b"".join(self._chunks)
        self._chunks.clear()
        return data

    async def close(self) -> None:
        """Hand the link back if the response was read to its end, and else drop it."""
        if link := self._link:
            self._link = None
            del self._parser  # it refers back to us
            if self._reusable:
                self._release(link)
            else:
                link.close()
