"""The floor for anything on httpx: a hand loop on a stack of one-connection transports."""

import ssl
from collections.abc import AsyncIterator, Iterator
from typing import Any

import httpx

from contenders.hand_loop import HEADERS, PATH, AsyncLoop, SyncLoop


class Stack:
    def __init__(self, url: str) -> None:
        self.url = httpx.URL(url + PATH)
        self.idle: list[Any] = []
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # unused, so it needs no certificates

    def take(self, kind: type[Any]) -> Any:
        return self.idle.pop() if self.idle else kind(verify=self.tls)

    def request(self, body: bytes) -> httpx.Request:
        extensions = {"timeout": httpx.Timeout(60).as_dict()}
        return httpx.Request("POST", self.url, headers=HEADERS, content=body, extensions=extensions)


class Sync(Stack, SyncLoop):
    def post(self, body: bytes) -> bytes:
        return b"".join(self.post_stream(body))

    def post_stream(self, body: bytes) -> Iterator[bytes]:
        transport = self.take(httpx.HTTPTransport)
        yield from transport.handle_request(self.request(body)).iter_bytes()
        self.idle.append(transport)


class Async(Stack, AsyncLoop):
    async def post(self, body: bytes) -> bytes:
        return b"".join([data async for data in self.post_stream(body)])

    async def post_stream(self, body: bytes) -> AsyncIterator[bytes]:
        transport = self.take(httpx.AsyncHTTPTransport)
        response = await transport.handle_async_request(self.request(body))
        async for data in response.aiter_bytes():
            yield data
        self.idle.append(transport)
