"""How sync and async runs wait: the waiters, their threads, and the streams that they drive."""

from agentloop.waiting._streams import AsyncStream, Flow, Stream
from agentloop.waiting._waiters import (
    AsyncioWaiter,
    BlockingWaiter,
    Job,
    Overdue,
    Waiter,
    as_async,
    drive,
    running_loop,
)

__all__ = [
    "AsyncStream",
    "AsyncioWaiter",
    "BlockingWaiter",
    "Flow",
    "Job",
    "Overdue",
    "Stream",
    "Waiter",
    "as_async",
    "drive",
    "running_loop",
]
