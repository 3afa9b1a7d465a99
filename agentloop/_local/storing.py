"""Waits for a run's store, within the run's time."""

import sys
import time
from collections.abc import Callable
from typing import TypeVar

from agentloop.errors import StoreError
from agentloop.store._writer import StoreWriter
from agentloop.waiting import Overdue, Waiter

STORE_GRACE_SECONDS = 2.0

T = TypeVar("T")


async def in_store(
    writer: StoreWriter, function: Callable[[], T], waiter: Waiter, deadline: float
) -> T:
    """On a thread, where neither Ctrl-C nor a cancellation can part a write from its record."""
    if sys.is_finalizing():  # a stream was left open at exit, and no thread runs now
        return function()
    deadline = max(deadline, time.monotonic() + STORE_GRACE_SECONDS)
    try:
        # A sync run has a thread of its own anyway. Thousands of async ones share a few.
        return await waiter.run(function, deadline, None if waiter.blocking else writer.store)
    except Overdue:
        raise StoreError("The store did not answer before the run's deadline.") from None
