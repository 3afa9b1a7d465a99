"""Gathers calls into batches, and submits each batch on a thread of its own.

No batch is submitted before each of its conversations has stored its ticket. So whenever a process
dies, every item that may be paid for is known to its conversation.
"""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field

from agentloop.client import Call
from agentloop.errors import ContextLengthExceeded, ProviderError, StoreError
from agentloop_batch.api import BatchApi, Headers
from agentloop_batch.tickets import Ticket, TicketHolder

# An item's id, and the JSON around its body.
ITEM_OVERHEAD_BYTES = 128
# Calls that keep arriving hold a batch back for this many times `gather_seconds`, at the most.
MAX_GATHERING = 30


@dataclass(eq=False)
class Item:
    """A call on its way into a batch.

    Attributes:
        ticket: Set once the batch exists, or may exist.
        error: Why the item was not submitted; or, with a ticket, why that is not known.
        abandoned: Its run waits no longer.
        gathering: Its batch still takes items.
    """

    body: bytes = field(repr=False)
    holder: TicketHolder
    call: Call
    ticket: Ticket | None = None
    error: Exception | None = None
    done: bool = False
    abandoned: bool = False
    gathering: bool = True

    def finish(self, ticket: Ticket | None, error: Exception | None = None) -> None:
        """Tell the run."""
        self.body, self.ticket, self.error, self.done = b"", ticket, error, True
        self.call.waiter.wake()


@dataclass(eq=False)
class _OpenBatch:
    """A batch that still takes items."""

    headers: Headers = field(repr=False)
    cancellable: bool
    items: list[Item] = field(default_factory=list)
    size_bytes: int = 0
    joined_at: float = field(default_factory=time.monotonic)
    closed: threading.Event = field(default_factory=threading.Event)


class Submitter:
    """The batches that one process is putting together.

    Calls with the same headers share one. Those that may cancel it are kept apart from the rest.
    """

    def __init__(
        self,
        connect: Callable[[Headers], BatchApi],
        gather_seconds: float,
        max_items: int,
        max_bytes: int,
    ) -> None:
        self._connect, self._gather_seconds = connect, gather_seconds
        self._max_items, self._max_bytes = max_items, max_bytes
        self._open: dict[tuple[Headers, bool], _OpenBatch] = {}
        self._lock = threading.Lock()

    def add(self, item: Item, headers: Headers) -> None:
        """Put an item in the next batch. It is finished once that has been submitted."""
        size = len(item.body) + ITEM_OVERHEAD_BYTES
        if size > self._max_bytes:
            message = f"The request has {size:,} bytes, and a batch takes {self._max_bytes:,}."
            raise ContextLengthExceeded(message, request_sent=False)
        kind = headers, item.call.give_way_at < item.call.deadline
        with self._lock:
            if kind in self._open and self._open[kind].size_bytes + size > self._max_bytes:
                self._close(self._open[kind])
            if kind not in self._open:
                self._open[kind] = batch = _OpenBatch(*kind)
                name = "agentloop-batch"
                threading.Thread(target=self._serve, args=(batch,), name=name, daemon=True).start()
            batch = self._open[kind]
            batch.items.append(item)
            batch.size_bytes, batch.joined_at = batch.size_bytes + size, time.monotonic()
            if len(batch.items) >= self._max_items:
                self._close(batch)

    def withdraw(self, item: Item) -> bool:
        """Take an item back if its batch is still being gathered, and say whether it was."""
        with self._lock:
            item.abandoned = item.gathering
            return item.abandoned

    def _close(self, batch: _OpenBatch) -> None:
        if not batch.closed.is_set():
            del self._open[batch.headers, batch.cancellable]
            batch.closed.set()
            for item in batch.items:
                item.gathering = False

    def _serve(self, batch: _OpenBatch) -> None:
        latest = time.monotonic() + MAX_GATHERING * self._gather_seconds
        while (left := min(batch.joined_at + self._gather_seconds, latest) - time.monotonic()) > 0:
            if batch.closed.wait(left):
                break
        with self._lock:
            self._close(batch)
        try:
            with self._connect(batch.headers) as api:
                if tickets := _stored_tickets(batch.items, batch.cancellable):
                    _submit(api, tickets)
        except Exception as error:  # no run may be left waiting, whatever went wrong
            for item in batch.items:
                if not item.done:
                    item.finish(None, copy(error))


def _stored_tickets(items: list[Item], cancellable: bool) -> dict[Item, Ticket]:
    """Give each item that is still wanted its ticket, and have that stored.

    A ticket has the batch's size, by which it may have to be found. So if one item drops out, the
    others get new tickets.
    """
    while items := [item for item in items if not (item.abandoned or item.done)]:
        label, now = f"agentloop_{os.urandom(12).hex()}", time.time()
        tickets = {
            item: Ticket(
                label=label, number=number, size=len(items), sent_at=now, cancellable=cancellable
            )
            for number, item in enumerate(items)
        }
        for item, ticket in tickets.items():
            item.holder.keep(ticket)
        if any(item.abandoned for item in items):  # its run may have ended without the ticket
            continue
        for item in items:
            try:
                if item.call.conversation:
                    item.call.conversation.check_spending()
                item.holder.save()
            except Exception as error:
                item.holder.discard()
                item.finish(None, error)
        if not any(item.done for item in items):
            return tickets
    return {}


def _submit(api: BatchApi, tickets: dict[Item, Ticket]) -> None:
    label = next(iter(tickets.values())).label
    try:
        batch = api.submit(label, [item.body for item in tickets])
    except ProviderError as error:
        # After a server's error or a lost reply, the batch may exist all the same.
        refused = not error.request_sent or error.status_code in range(300, 500)
        for item, ticket in tickets.items():
            if refused:
                item.holder.discard()
            item.finish(None if refused else ticket, copy(error))
        return
    for item, ticket in tickets.items():
        ticket = ticket.model_copy(update={"batch_id": batch.id})
        item.holder.keep(ticket)
        # The earlier ticket is enough to find the batch, and the run's next save tries again.
        with suppress(StoreError):
            item.holder.save()
        item.finish(ticket)
