"""Keeps the model calls of many agents, threads and event loops under shared limits."""

import math
import os
import time
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from contextlib import aclosing
from copy import copy
from functools import cache
from itertools import islice
from threading import RLock, get_ident

from agentloop._tokens import request_tokens
from agentloop.client import Call, Client, Steps, Wrapper, as_client
from agentloop.errors import ConfigurationError, ProviderError, ProviderTimeout, RateLimited
from agentloop.provider import LLMClient, ModelRequest, ModelResponse
from agentloop.retry import MAX_RETRY_AFTER_SECONDS
from agentloop.waiting import Waiter

__all__ = ["Limiter"]

MINUTE = 60.0
PAUSE_SECONDS = 1.0


class _Ticket:
    """One attempt's place in the queue, and then its share of the last minute."""

    expires_at: float | None = None
    counted = False

    def __init__(self, waiter: Waiter, tokens: int) -> None:
        self.waiter, self.tokens = waiter, tokens
        self.thread, self.blocks = get_ident(), waiter.blocked_threads()


class _Queue:
    """The attempts of one process."""

    def __init__(self, concurrent: float, requests: float, tokens: float) -> None:
        self._concurrent = concurrent
        self._requests_allowed, self._tokens_allowed = requests, tokens
        self._lock = RLock()  # the garbage collector may end a dropped stream while we hold it
        self._waiting: OrderedDict[_Ticket, None] = OrderedDict()
        self._running: set[_Ticket] = set()
        self._last_minute: deque[_Ticket] = deque()
        self._by_thread: Counter[int] = Counter()
        # These block a thread that has other attempts. Waiting for those would be a deadlock.
        self._overtaking: set[_Ticket] = set()
        self._tokens = self._changes = 0
        self._paused_until = 0.0

    async def wait_for_turn(self, ticket: _Ticket, deadline: float) -> bool:
        """False if the deadline came first."""
        with self._lock:
            if any(self._by_thread[thread] for thread in ticket.blocks):
                self._overtaking.add(ticket)
            self._waiting[ticket] = None
            self._by_thread[ticket.thread] += 1
        while True:
            with self._lock:
                seen, free_at = self._changes, self._try_to_admit(ticket)
            if free_at is None or time.monotonic() >= deadline:
                return free_at is None
            await ticket.waiter.until(lambda: self._changes != seen, min(free_at, deadline))  # noqa: B023

    def _is_next(self, ticket: _Ticket) -> bool:
        first, running = next(iter(self._waiting)), len(self._running)
        if ticket in self._overtaking:
            first = next(t for t in self._waiting if t is ticket or t.thread not in ticket.blocks)
            running = sum(other.thread not in ticket.blocks for other in self._running)
        return first is ticket and running < self._concurrent

    def _try_to_admit(self, ticket: _Ticket) -> float | None:
        """None if the attempt may begin, or else when to look again."""
        now, recent = time.monotonic(), self._last_minute
        while recent and (recent[0].expires_at or 0) <= now:
            expired = recent.popleft()
            expired.counted = False
            self._tokens -= expired.tokens
        if not self._is_next(ticket):
            return math.inf
        if now < self._paused_until:
            return self._paused_until
        # A request larger than the whole allowance goes alone, or it would never go.
        too_many_tokens = self._tokens + ticket.tokens > self._tokens_allowed
        if recent and (too_many_tokens or len(recent) >= self._requests_allowed):
            return recent[0].expires_at
        ticket.expires_at, ticket.counted = now + MINUTE, True
        recent.append(ticket)
        self._running.add(ticket)
        self._tokens += ticket.tokens
        self._dequeue(ticket)
        return None

    def leave(self, ticket: _Ticket, tokens: int) -> None:
        """End an attempt, or its wait, with the tokens that it used. Only the first call counts."""
        with self._lock:
            if ticket not in self._running and ticket not in self._waiting:
                return
            self._running.discard(ticket)
            self._by_thread[ticket.thread] -= 1
            if not self._by_thread[ticket.thread]:
                del self._by_thread[ticket.thread]
            self._tokens += tokens - ticket.tokens if ticket.counted else 0
            ticket.tokens = tokens
            self._dequeue(ticket)

    def pause(self, seconds: float | None) -> None:
        """Hold all attempts back, after a 429."""
        seconds = PAUSE_SECONDS if seconds is None else min(seconds, MAX_RETRY_AFTER_SECONDS)
        self._paused_until = max(self._paused_until, time.monotonic() + seconds)

    def _dequeue(self, ticket: _Ticket) -> None:
        self._waiting.pop(ticket, None)
        self._overtaking.discard(ticket)
        self._changes += 1
        for following in (*islice(self._waiting, 1), *self._overtaking):
            following.waiter.wake()


class Limiter:
    """Limits for the clients that it wraps, within one process. Attempts go first come, first
    served, and a 429 for one holds them all back. Calls that go in a batch are not limited.

    Args:
        concurrent: The most attempts under way at once.
        requests_per_minute: The most attempts begun in any 60 seconds.
        tokens_per_minute: The same for tokens. An attempt counts as a guess at its input until
            its usage is known.
    """

    def __init__(
        self,
        *,
        concurrent: int | None = None,
        requests_per_minute: int | None = None,
        tokens_per_minute: int | None = None,
    ) -> None:
        limits = [
            math.inf if n is None else n
            for n in (concurrent, requests_per_minute, tokens_per_minute)
        ]
        if min(limits) < 1:
            raise ConfigurationError("Each limit of a Limiter must be at least 1.")
        self._counts_tokens = tokens_per_minute is not None
        # A forked child has none of its parent's attempts, and may have copied a lock that is held.
        self._queue_of = cache(lambda process_id: _Queue(*limits))
        self._queue_of(os.getpid())

    def wrap(self, client: LLMClient) -> Client:
        """`client` under these limits. They apply beneath its retries, to each attempt."""
        whole = as_client(client)
        if not isinstance(whole, Wrapper):
            return _Limited(whole, self._queue_of, counts_tokens=self._counts_tokens)
        whole = copy(whole)
        whole.clients = [self.wrap(inner) for inner in whole.clients]
        return whole


class _Limited(Wrapper):
    def __init__(
        self, client: Client, queue_of: Callable[[int], _Queue], *, counts_tokens: bool
    ) -> None:
        super().__init__(client)
        self._queue_of, self._counts_tokens = queue_of, counts_tokens

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        # A batch API has limits of its own, and an item would hold its place here for hours.
        return self._send(request, call) if call.send else self._send_in_turn(request, call)

    def _send(self, request: ModelRequest, call: Call) -> Steps:
        return self.clients[0].exchange(self.clients[0].narrow(request), call)

    async def _send_in_turn(self, request: ModelRequest, call: Call) -> Steps:
        tokens = request_tokens(request) if self._counts_tokens else 0
        queue, ticket = self._queue_of(os.getpid()), _Ticket(call.waiter, tokens)
        try:
            if not await queue.wait_for_turn(ticket, call.deadline):
                message = "The deadline passed while the call waited in the limiter."
                raise ProviderTimeout(message, provider=self.name, request_sent=False)
            if call.conversation:
                call.conversation.check_spending()
            async with aclosing(self._send(request, call)) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        # Before the reply's guards run, since one of them may need a turn too.
                        queue.leave(ticket, step.usage.total_tokens or tokens)
                    yield step
        except ProviderError as error:
            if isinstance(error, RateLimited):
                queue.pause(error.retry_after)
                tokens = 0
            if error.usage:
                tokens = error.usage.total_tokens
            raise
        finally:
            queue.leave(ticket, tokens)
