"""The threads that blocking work runs on, so that whoever waits for it can stop waiting.

They are daemons, unlike those of `concurrent.futures`: a tool that never returns must not keep
the process alive. They are made on first use, and again in a forked child.
"""

from __future__ import annotations

import os
import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

IDLE_SECONDS = 10.0
THREADS_IN_A_LANE = 8

Work = tuple[Callable[[], object], Callable[[], object]]


class _Workers:
    def __init__(self) -> None:
        self.idle: list[SimpleQueue[Work]] = []
        self.loops: list[tuple[threading.Thread, AbstractEventLoop]] = []
        self.lane_threads: Counter[int] = Counter()
        self.lane_queues: dict[int, deque[Work]] = {}
        self.lock = threading.RLock()  # the garbage collector may end a run while we hold it


@cache
def _workers(process_id: int) -> _Workers:
    return _Workers()


def submit(work: Callable[[], object], then: Callable[[], object]) -> None:
    """Run `work` on a free thread or a new one. `then` follows once that thread is free again."""
    idle = _workers(os.getpid()).idle
    try:
        inbox = idle.pop()
    except IndexError:
        inbox = SimpleQueue()
        threading.Thread(target=_serve, args=(inbox, idle), name="agentloop", daemon=True).start()
    inbox.put((work, then))


def submit_in_lane(lane: object, work: Callable[[], object], then: Callable[[], object]) -> None:
    """The same as `submit`, but work waits its turn while `lane` has all its threads."""
    workers, key = _workers(os.getpid()), id(lane)

    def drain() -> None:
        while True:
            with workers.lock:
                if not (queue := workers.lane_queues.get(key)):
                    workers.lane_queues.pop(key, None)
                    workers.lane_threads -= Counter([key])
                    return
                next_work, next_then = queue.popleft()
            next_work()
            next_then()

    with workers.lock:
        workers.lane_queues.setdefault(key, deque()).append((work, then))
        if workers.lane_threads[key] < THREADS_IN_A_LANE:
            submit(drain, lambda: None)
            workers.lane_threads[key] += 1


def _serve(inbox: SimpleQueue[Work], idle: list[SimpleQueue[Work]]) -> None:
    while True:
        try:
            work, then = inbox.get(timeout=IDLE_SECONDS)
        except Empty:
            with suppress(ValueError):  # not idle: someone is about to hand us work
                return idle.remove(inbox)
            continue
        work()
        idle.append(inbox)
        then()
        del work, then


def background_loop() -> AbstractEventLoop:
    """The event loop on which blocking runs await things.

    It is the same loop each time, so async tools can keep connections on it. Code that blocks
    that loop with a run of its own gets the next one.
    """
    import asyncio

    workers = _workers(os.getpid())
    with workers.lock:
        threads = [thread for thread, _ in workers.loops]
        current = threading.current_thread()
        depth = threads.index(current) + 1 if current in threads else 0
        if depth == len(threads):
            loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, name="agentloop-loop", daemon=True)
            thread.start()
            workers.loops.append((thread, loop))
        return workers.loops[depth][1]
