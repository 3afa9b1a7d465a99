"""Moves values of any size in payloads that Temporal accepts.

A long value goes into a workflow as signals, each holding a piece, and a short reference takes its
place. It comes out through queries, a page at a time, which leave nothing in the history.
"""

import asyncio
import logging
import uuid
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel
from pydantic_core import to_json
from temporalio.api.common.v1 import Payload
from temporalio.client import WorkflowHandle
from temporalio.common import RawValue
from temporalio.service import RPCError, RPCStatusCode

from agentloop.record import Record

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
    parcel: str
    size: int


def pack(value: object) -> RawValue:
    """A short value as JSON. This bypasses the client's converter, but not its codec."""
    return RawValue(Payload(metadata={"encoding": b"json/plain"}, data=to_json(value)))


def unpack(kind: type[M], packed: RawValue) -> M:
    """The opposite of `pack`."""
    return kind.model_validate_json(packed.payload.data)


class Parcel:
    """A value of any size, on its way to a workflow. `label` stands for it once it is posted."""

    def __init__(self, value: BaseModel) -> None:
        self.label, self._key, self._rest = pack(value), uuid.uuid4().hex, b""
        self.size = len(content := self.label.payload.data)
        if self.size > PIECE_BYTES:
            self.label, self._rest = pack(_Reference(parcel=self._key, size=self.size)), content

    async def post(self, handle: Handle) -> None:
        """Send the pieces, if there are any."""
        for start in range(0, len(self._rest), PIECE_BYTES):
            await handle.signal("piece", args=[self._key, self._rest[start : start + PIECE_BYTES]])


class Inbox(dict[str, bytearray]):
    """The pieces that a workflow has received, by key."""

    def has(self, label: RawValue) -> bool:
        """Whether all of a parcel is here."""
        reference = _reference(label)
        return reference is None or len(self.get(reference.parcel, b"")) >= reference.size

    def take(self, kind: type[M], label: RawValue) -> M:
        """Open a parcel."""
        if reference := _reference(label):
            return kind.model_validate_json(self.pop(reference.parcel))
        return unpack(kind, label)


def _reference(label: RawValue) -> _Reference | None:
    return unpack(_Reference, label) if label.payload.data.startswith(b'{"parcel":') else None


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
