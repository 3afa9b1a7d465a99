"""Reads an httpx response of either kind, sync or async, within the limits on its size."""

from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing

import httpx

from agentloop.errors import AgentLoopError, ProviderError, ResponseInvalid
from agentloop.waiting import as_async
from agentloop.wire.http._failures import past_limit
from agentloop.wire.http._transport import slices

MAX_REPLY_BYTES = 100 * 2**20
# httpx inflates all that it is given at once, and gzip can make a thousand bytes of one.
COMPRESSED_SLICE_BYTES = 2**10
# zlib hoards whatever follows the end of its data, in quadratic time.
MAX_BYTES_THAT_INFLATE_TO_NOTHING = 2**21


class HttpResponse:
    """A response whose body is still to be read. Header names are in lower case.

    Args:
        response: From a `Transport`.
        is_async: Whether it must be read on an event loop.
        on_bytes: Called whenever some of the body arrives. It may raise to stop the reading.
        explain: Makes a typed error of what httpx raises.
    """

    def __init__(
        self,
        response: httpx.Response,
        is_async: bool,
        on_bytes: Callable[[], None],
        explain: Callable[[Exception], ProviderError],
    ) -> None:
        self.status, self.headers = response.status_code, dict(response.headers.items())
        self._response, self._is_async = response, is_async
        self._on_bytes, self._explain = on_bytes, explain
        self._size = self._fruitless_bytes = 0
        self._pieces = self._read()

    async def read(self) -> bytes:
        """The next piece of the body, or nothing at its end."""
        try:
            piece = await anext(self._pieces, b"")
        except AgentLoopError:
            raise
        except Exception as error:
            raise self._explain(error) from None
        self._size += len(piece)
        self._fruitless_bytes = 0
        self._check_progress()
        return piece

    async def read_all(self) -> bytes:
        """The whole body."""
        pieces = []
        while piece := await self.read():
            pieces.append(piece)
        return b"".join(pieces)

    async def aclose(self) -> None:
        """Free the connection."""
        await self._pieces.aclose()
        if self._response.is_closed:
            return
        if self._is_async:
            await self._response.aclose()
        else:
            self._response.close()

    def _check_progress(self) -> None:
        self._on_bytes()
        if max(self._size, self._response.num_bytes_downloaded) > MAX_REPLY_BYTES:
            raise past_limit(f"The reply is larger than {MAX_REPLY_BYTES >> 20} MiB.")

    async def _read(self) -> AsyncGenerator[bytes, None]:
        response = self._response
        encoding = self.headers.get("content-encoding", "").strip().lower()
        if encoding not in ("", "identity") and not response.is_stream_consumed:
            if encoding not in ("gzip", "deflate"):  # the others have no bound on their growth
                raise ResponseInvalid(f"The reply's encoding is {encoding}, and we asked for gzip.")
            content = self._async_slices() if self._is_async else self._blocking_slices()
            response = httpx.Response(200, headers={"content-encoding": encoding}, content=content)
        source = response.aiter_bytes() if self._is_async else response.iter_bytes()
        async with aclosing(as_async(source)) as pieces:  # type: ignore[arg-type, var-annotated]
            async for piece in pieces:
                yield piece

    def _blocking_slices(self) -> Iterator[bytes]:
        for chunk in self._response.iter_raw():
            yield from self._slices(chunk)

    async def _async_slices(self) -> AsyncGenerator[bytes, None]:
        async for chunk in self._response.aiter_raw():
            for piece in self._slices(chunk):
                yield piece

    def _slices(self, chunk: bytes) -> Iterator[bytes]:
        self._check_progress()
        if self._fruitless_bytes > MAX_BYTES_THAT_INFLATE_TO_NOTHING:
            raise ResponseInvalid("The compressed reply goes on after its end.")
        self._fruitless_bytes += len(chunk)
        return slices(chunk, COMPRESSED_SLICE_BYTES)
