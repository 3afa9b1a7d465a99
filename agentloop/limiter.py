"""Keeps the model calls of many agents, threads and event loops under shared limits."""

import math
import time
from collections import OrderedDict, deque
from contextlib import aclosing
from copy import copy
from threading import RLock

from agentloop._tokens import request_tokens
from agentloop.client import Call, Client, Steps, Wrapper, as_client
from agentloop.errors import ConfigurationError, ProviderTimeout, RateLimited
from agentloop.provider import LLMClient, ModelRequest, ModelResponse
from agentloop.retry import MAX_RETRY_AFTER_SECONDS
from agentloop.waiting import Waiter

MINUTE = 60.0
PAUSE_SECONDS = 1.0


class _Ticket:
    """One attempt's place in the queue, and then its share of the last minute."""

    expires_at: float | None = None
    counted = False

    def __init__(self, waiter: Waiter, tokens: int) -> None:
        self.waiter, self.tokens = waiter, tokens


class Limiter:
    """Limits for the clients that it wraps, within one process. Attempts go first come, first
    served, and a 429 for one holds them all back.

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
        self._concurrent, self._requests_allowed, self._tokens_allowed = limits
        self._lock = RLock()  # the garbage collector may end a dropped stream while we hold it
        self._queue: OrderedDict[_Ticket, None] = OrderedDict()
        self._last_minute: deque[_Ticket] = deque()
        self._running = self._tokens = self._changes = 0
        self._paused_until = 0.0

    def wrap(self, client: LLMClient) -> Client:
        """`client` under these limits. They apply beneath its retries, to each attempt."""
        whole = as_client(client)
        if not isinstance(whole, Wrapper):
            return _Limited(whole, self)
        whole = copy(whole)
        whole.clients = [self.wrap(inner) for inner in whole.clients]
        return whole

    async def _exchange(self, client: Client, request: ModelRequest, call: Call) -> Steps:
        guess = request_tokens(request) if self._tokens_allowed < math.inf else 0
        ticket = _Ticket(call.waiter, guess)
        used = guess
        try:
            await self._wait_for_turn(ticket, call.deadline, client.name)
            async with aclosing(client.exchange(request, call)) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        used = step.usage.total_tokens or guess
                    yield step
        except RateLimited as error:
            pause = PAUSE_SECONDS if error.retry_after is None else error.retry_after
            resume_at = time.monotonic() + min(pause, MAX_RETRY_AFTER_SECONDS)
            self._paused_until, used = max(self._paused_until, resume_at), 0
            raise
        finally:
            self._leave(ticket, used)

    async def _wait_for_turn(self, ticket: _Ticket, deadline: float, provider: str) -> None:
        with self._lock:
            self._queue[ticket] = None
        while True:
            with self._lock:
                seen, free_at = self._changes, self._try_to_admit(ticket)
            if free_at is None:
                return
            if time.monotonic() >= deadline:
                message = "The deadline passed while the call waited in the limiter."
                raise ProviderTimeout(message, provider=provider, request_sent=False)
            await ticket.waiter.until(lambda: self._changes != seen, min(free_at, deadline))  # noqa: B023

    def _try_to_admit(self, ticket: _Ticket) -> float | None:
        """None if the attempt may begin, or else when to look again."""
        now, recent = time.monotonic(), self._last_minute
        while recent and (recent[0].expires_at or 0) <= now:
            expired = recent.popleft()
            expired.counted = False
            self._tokens -= expired.tokens
        if next(iter(self._queue)) is not ticket or self._running >= self._concurrent:
            return math.inf
        if now < self._paused_until:
            return self._paused_until
        # A request larger than the whole allowance goes alone, or it would never go.
        too_many_tokens = self._tokens + ticket.tokens > self._tokens_allowed
        if recent and (too_many_tokens or len(recent) >= self._requests_allowed):
            return recent[0].expires_at
        ticket.expires_at, ticket.counted = now + MINUTE, True
        recent.append(ticket)
        self._running += 1
        self._tokens += ticket.tokens
        del self._queue[ticket]
        self._wake_first()
        return None

    def _leave(self, ticket: _Ticket, tokens: int) -> None:
        with self._lock:
            self._queue.pop(ticket, None)
            self._running -= ticket.expires_at is not None
            self._tokens += tokens - ticket.tokens if ticket.counted else 0
            ticket.tokens = tokens
            self._wake_first()

    def _wake_first(self) -> None:
        self._changes += 1
        if self._queue:
            next(iter(self._queue)).waiter.wake()


class _Limited(Wrapper):
    def __init__(self, client: Client, limiter: Limiter) -> None:
        super().__init__(client)
        self._limiter = limiter

    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        return self._limiter._exchange(self.clients[0], request, call)
