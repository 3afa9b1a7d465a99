"""Moves values of any size in payloads that Temporal accepts.

A long value goes into a workflow as signals, each holding a piece, and a short reference takes its
place. It comes out through queries, a page at a time, which leave nothing in the history.
"""

import asyncio
import json
import logging
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from pydantic import AliasChoices, BaseModel, Field
from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowHandle
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from agentloop.record import Record
from agentloop_temporal.steps import Delta

logger = logging.getLogger("agentloop.temporal")

PIECE_BYTES = 500_000  # Temporal warns at 512 KiB, and refuses at 2 MiB

Handle = WorkflowHandle[Any, Any]
M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")

_PASSING = {
    RPCStatusCode.CANCELLED,
    RPCStatusCode.DEADLINE_EXCEEDED,
    RPCStatusCode.FAILED_PRECONDITION,  # no worker has polled lately
    RPCStatusCode.RESOURCE_EXHAUSTED,
    RPCStatusCode.UNAVAILABLE,
}


class _Reference(Record):
    pieces_key: str = Field(validation_alias=AliasChoices("pieces_key", "parcel"))
    size: int


def pack(value: object) -> RawValue:
    """A short value as JSON. This bypasses the client's converter, but not its codec."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=to_json(value)))


def unpack(kind: type[M], packed: RawValue) -> M:
    """The opposite of `pack`."""
    return load(kind, packed.payload.data)


def load(kind: type[M], text: str | bytes | bytearray) -> M:
    """Read a record. Pydantic's own parser refuses arguments as deeply nested as a reply's."""
    return kind.model_validate(json.loads(text))


class ChunkedPayload:
    """A value of any size, on its way to a workflow. `payload` stands for it once it is posted."""

    def __init__(self, value: BaseModel) -> None:
        self.payload, self._key, self._rest = pack(value), uuid.uuid4().hex, b""
        self.size = len(content := self.payload.payload.data)
        if self.size > PIECE_BYTES:
            self.payload = pack(_Reference(pieces_key=self._key, size=self.size))
            self._rest = content

    async def post(self, handle: Handle) -> None:
        """Send the pieces, if there are any."""
        for start in range(0, len(self._rest), PIECE_BYTES):
            await handle.signal("piece", args=[self._key, self._rest[start : start + PIECE_BYTES]])


class Pieces(dict[str, bytearray]):
    """The pieces that a workflow has received, by key."""

    def has(self, packed: RawValue) -> bool:
        """Whether all of a `ChunkedPayload` is here."""
        reference = _reference(packed)
        return reference is None or len(self.get(reference.pieces_key, b"")) >= reference.size

    def take(self, kind: type[M], packed: RawValue) -> M:
        """Read a `ChunkedPayload`, and forget its pieces."""
        if reference := _reference(packed):
            return load(kind, self.pop(reference.pieces_key))
        return unpack(kind, packed)


def _reference(packed: RawValue) -> _Reference | None:
    is_reference = packed.payload.data.startswith((b'{"pieces_key":', b'{"parcel":'))
    return unpack(_Reference, packed) if is_reference else None


async def patiently(handle: Handle, ask: Callable[[], Awaitable[T]]) -> T:
    """Ask until there is an answer: a query needs a worker to be up."""
    while True:
        try:
            return await ask()
        except RPCError as error:
            if error.status not in _PASSING:
                raise
            logger.warning("Still waiting for a worker to answer for %r: %s", handle.id, error)
            await asyncio.sleep(1)


async def read_lines(handle: Handle, log: str, start: int, end: int) -> list[bytes]:
    """Read part of one of a workflow's logs."""
    text, missing = bytearray(), end - start
    while missing > 0:
        query = partial(handle.query, "read", args=[log, start, end, len(text)], result_type=bytes)
        page = await patiently(handle, query)
        if not page:  # a new execution has yet to receive the journal
            await asyncio.sleep(0.1)
        text += page
        missing -= page.count(b"\n")
    return bytes(text).splitlines()


async def missing_lines(handle: Handle, log: str, known: int, delta: Delta) -> list[str]:
    """The lines of a log from number `known` on: from the delta, and before that by query."""
    first = delta.end - len(delta.tail)
    fetched = await read_lines(handle, log, known, first)
    return [*(line.decode() for line in fetched), *delta.tail[max(known - first, 0) :]]


async def read_input(handle: Handle, delta: Delta | None) -> Any:
    """The value that `Dispatcher.input` gave this delta for."""
    if delta is None:
        return None
    return json.loads((await missing_lines(handle, "inputs", delta.end - 1, delta))[0])
