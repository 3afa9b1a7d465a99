"""An HTTP server on 127.0.0.1 that answers from a script, and can fail as real servers do."""

import json
import socket
import ssl
import struct
import threading
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any, Literal, Self


@dataclass(frozen=True)
class Received:
    """A request as it arrived. Header names are in lower case."""

    method: str
    path: str
    headers: Mapping[str, str]
    body: bytes

    @property
    def json(self) -> Any:
        """The body, parsed."""
        return json.loads(self.body)


@dataclass(frozen=True)
class Reply:
    """One scripted response.

    Attributes:
        body: Bytes, text, or a value to send as JSON.
        chunks: In place of `body`: pieces to send one by one. They may be endless.
        raw: Send `chunks` as they are, with no status line, headers or framing.
        delay_seconds: The wait before anything is sent.
        gap_seconds: The wait after each chunk.
        end: Finish properly; or, before the body is complete, close, reset, or fall silent.
    """

    body: Any = b""
    status: int = 200
    headers: Mapping[str, str] = field(default_factory=dict)
    chunks: Iterable[bytes] | None = None
    raw: bool = False
    delay_seconds: float = 0.0
    gap_seconds: float = 0.0
    end: Literal["finish", "close", "reset", "hang"] = "finish"

    @classmethod
    def sse(cls, events: Iterable[Any], **options: Any) -> Self:
        """A stream. An event is a value to send as JSON, text for its data, or raw bytes."""
        headers = {"content-type": "text/event-stream", **options.pop("headers", {})}
        return cls(chunks=[_frame(event) for event in events], headers=headers, **options)

    def pieces(self) -> list[bytes]:
        """The body as it is sent: its chunks, or one piece."""
        return [_encoded(self.body)] if self.chunks is None else list(self.chunks)

    def in_pieces(self, chunks: Iterable[bytes], **changes: Any) -> Self:
        """This reply with other chunks for its body."""
        return replace(self, body=b"", chunks=chunks, headers=self._headers(), **changes)

    def _headers(self) -> dict[str, str]:
        implied = {} if isinstance(self.body, bytes | str) else {"content-type": "application/json"}
        return implied | {name.lower(): value for name, value in self.headers.items()}


def altered(scripted: Any, change: Callable[[Reply], Reply]) -> Callable[[Received], Reply]:
    """A scripted reply with a change, such as a fault, that is made once the request is known."""
    return lambda request: change(_resolved(scripted, request))


def _resolved(scripted: Any, request: Received) -> Reply:
    reply = scripted(request) if callable(scripted) else scripted
    return reply if isinstance(reply, Reply) else Reply(reply)


def _encoded(body: Any) -> bytes:
    if isinstance(body, bytes):
        return body
    return (body if isinstance(body, str) else json.dumps(body)).encode()


def _frame(event: Any) -> bytes:
    if isinstance(event, bytes):
        return event
    name = f"event: {event['type']}\n" if isinstance(event, dict) and "type" in event else ""
    data = event if isinstance(event, str) else json.dumps(event, ensure_ascii=False)
    return f"{name}data: {data}\n\n".encode()


class ScriptedServer:
    """Serves inside `with`, at `url`, and keeps what it was sent in `requests`.

    Args:
        *replies: In order: each a `Reply`, a body for one, or a function from `Received` to either.
        default: The reply once those are used up. Without it, that is a 400.
        tls: A server context, to serve https.
    """

    def __init__(
        self, *replies: Any, default: Any = None, tls: ssl.SSLContext | None = None
    ) -> None:
        self.replies = deque(replies)
        self.default = default
        self.requests: list[Received] = []
        self.connections = 0
        self.errors: list[Exception] = []
        self._tls = tls
        self._open: set[socket.socket] = set()
        self._stopping = threading.Event()

    def add(self, *replies: Any) -> None:
        """Extend the script."""
        self.replies.extend(replies)

    @property
    def open_connections(self) -> int:
        """How many connections the clients have not yet been seen to close."""
        return len(self._open)

    def __enter__(self) -> Self:
        self._server = _Server(("127.0.0.1", 0), _Handler)
        self._server.script = self
        self.url = f"{'https' if self._tls else 'http'}://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.005,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        self._server.shutdown()
        self._server.server_close()
        for connection in list(self._open):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)
        if self.errors:
            raise self.errors[0]

    def _answer(self, request: Received) -> Reply:
        self.requests.append(request)
        try:
            reply = self.replies.popleft()
        except IndexError:
            reply = self.default or Reply({"error": {"message": "The script has ended."}}, 400)
        try:
            return _resolved(reply, request)
        except Exception as error:  # raised again as the server stops, where the test can see it
            self.errors.append(error)
            return Reply({"error": {"message": f"The script failed: {error!r}"}}, 400)


class _Server(ThreadingHTTPServer):
    request_queue_size = 1024
    script: ScriptedServer

    def finish_request(self, request: Any, client_address: Any) -> None:
        script = self.script
        with suppress(OSError):
            request = script._tls.wrap_socket(request, server_side=True) if script._tls else request
            script.connections += 1
            script._open.add(request)
            try:
                super().finish_request(request, client_address)
            finally:
                script._open.discard(request)
                request.close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: _Server

    def do_POST(self) -> None:
        script, length = self.server.script, int(self.headers.get("content-length", 0))
        headers = {name.lower(): value for name, value in self.headers.items()}
        if len(body := self.rfile.read(length)) < length:
            self.close_connection = True
            return
        reply = script._answer(Received(self.command, self.path, headers, body))
        self.close_connection = reply.raw or reply.end != "finish"
        script._stopping.wait(reply.delay_seconds)
        self._send(reply, script._stopping.wait)
        if reply.end == "hang":
            self.connection.recv(1)
        elif reply.end == "reset":
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    do_GET = do_POST  # noqa: N815

    def _send(self, reply: Reply, stopping_within: Callable[[float], bool]) -> None:
        body, headers = _encoded(reply.body), reply._headers()
        if not reply.raw:
            if reply.chunks is None:
                headers.setdefault("content-length", str(len(body) + (reply.end != "finish")))
            else:
                headers["transfer-encoding"] = "chunked"
            fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
            self.wfile.write(f"HTTP/1.1 {reply.status} Scripted\r\n{fields}\r\n".encode() + body)
        for chunk in filter(None, reply.chunks or ()):
            self.wfile.write(chunk if reply.raw else b"%x\r\n%b\r\n" % (len(chunk), chunk))
            if stopping_within(reply.gap_seconds):
                return
        if reply.chunks is not None and reply.end == "finish" and not reply.raw:
            self.wfile.write(b"0\r\n\r\n")

    def log_message(self, format: str, *args: Any) -> None:
        pass
