"""Carries out a run in this process: the loop's `Runtime`, on a client, hooks and a store."""

import os
import sys
import time
from collections.abc import Awaitable, Callable, Collection
from contextvars import copy_context
from functools import partial
from inspect import isawaitable
from operator import attrgetter
from typing import Any, TypeVar

from agentloop._local.tool_job import LocalToolJob
from agentloop.client import Call, Client, Steps
from agentloop.decisions import Verdict
from agentloop.errors import ConfigurationError, ProviderError, StoreError
from agentloop.events import Event
from agentloop.hooks import Hooks, Registry, logged
from agentloop.loop import NO_PRICE, Cancelled, Ledger, ToolJob
from agentloop.provider import ModelRequest, ModelResponse, Usage
from agentloop.record import Json
from agentloop.scope import CURRENT, Scope
from agentloop.store._journal import Journal
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.tools import AnyTool
from agentloop.transcript import Entry, ToolCallPart, Transcript
from agentloop.waiting import Job, Overdue

WATCHER_GRACE_SECONDS = 0.2
MAX_WATCHER_SECONDS = 5.0
STORE_GRACE_SECONDS = 2.0

T = TypeVar("T")

_is_done = attrgetter("done")


class LocalRuntime:
    """One run's surroundings. `Runtime` says what each method does."""

    def __init__(
        self,
        client: Client,
        call: Call,
        context: ConversationContext,
        registry: Registry,
        ledger: Ledger,
        *,
        deps: object = None,
        journal: Journal | None = None,
        parent: Scope | None = None,
    ) -> None:
        self._client, self._call, self._waiter, self._context = client, call, call.waiter, context
        self._ledger, self._deps, self._journal, self._parent = ledger, deps, journal, parent
        self.now = time.monotonic
        self._stuck: list[Job[None]] = []
        self._hooks = Hooks(registry, context)

    def new_id(self) -> str:
        return new_id()

    def check(self) -> None:
        if self._parent and self._parent.cancelled:
            raise Cancelled

    async def open(self, transcript: Transcript) -> None:
        for client in self._client.members() if self._ledger.needs_prices else ():
            trial = Usage(input_tokens=1, output_tokens=1)
            if not client.reports_cost and self._price(client.name, client.model, trial) is None:
                raise ConfigurationError(NO_PRICE.format(f"{client.name}:{client.model}"))
        if self._journal:
            current = await self._in_store(partial(self._journal.open, transcript))
            transcript.messages[:] = current.messages
            transcript.started_calls[:] = current.started_calls

    def record(self, entry: Entry) -> None:
        if self._journal:
            self._journal.unsaved.append(entry)

    async def save(self) -> None:
        if self._journal and self._journal.unsaved:
            await self._in_store(self._journal.flush)

    async def close(
        self, summarise: Callable[[StoreError | None], ConversationSummary], patient: bool
    ) -> None:
        if self._journal and sys.is_finalizing():  # a stream left open at exit: no thread runs now
            self._journal.close(summarise)
        elif self._journal:
            await self._in_store(partial(self._journal.close, summarise), patient)

    async def _in_store(self, function: Callable[[], T], patient: bool = True) -> T:
        """On a thread, where neither Ctrl-C nor a cancellation can part a write from its record."""
        deadline = max(self._call.deadline if patient else 0, self.now() + STORE_GRACE_SECONDS)
        try:
            return await self._waiter.run(function, deadline)
        except Overdue:
            raise StoreError("The store did not answer before the run's deadline.") from None

    async def notify(self, *events: Event) -> None:
        if not self._hooks.registry:
            return
        # Every plain watcher is called before anything is awaited, so no cancellation skips one.
        if unfinished := [it for event in events for it in self._hooks.watch(event)]:
            job = self._waiter.start_task(partial(_await_watchers, unfinished))
            deadline = max(self._call.deadline, self.now() + WATCHER_GRACE_SECONDS)
            # Once a watcher is stuck, the run stops waiting for any: they go on in the background.
            deadline = 0 if self._stuck else min(deadline, self.now() + MAX_WATCHER_SECONDS)
            if not await self._waiter.until(lambda: job.done, deadline):
                self._stuck.append(job)

    async def prepare_request(self, request: ModelRequest) -> ModelRequest:
        if "prepare_request" not in self._hooks.registry:
            return request
        return await self._hooks.prepare_request(request, self._decide)

    async def before_tool(self, call: ToolCallPart) -> Verdict | None:
        if "before_tool" not in self._hooks.registry:
            return None
        return await self._hooks.before_tool(call, self._decide)

    async def recover(self, request: ModelRequest, error: ProviderError) -> bool:
        return await self._hooks.recover(request, error, self._decide)

    async def _decide(self, hook: Callable[[], Any]) -> Any:
        """In a copy of the context, so that no Ctrl-C can leave the scope set in the caller's."""
        scope, context = self._scope("", self._call.deadline), copy_context()
        context.run(CURRENT.set, scope)
        try:
            if not isawaitable(answer := context.run(hook)):
                return answer
            job = context.run(self._waiter.start_task, lambda: answer)
            return await self._waiter.finish(job, self._call.deadline)
        finally:
            scope.open = False

    def _scope(self, call_id: str, deadline: float) -> Scope:
        return Scope(self._context, call_id, deadline, self._ledger, self._hooks, self._parent)

    def estimate_cost(self, response: ModelResponse) -> float | None:
        if self._parent is None and "estimate_cost" not in self._hooks.registry:
            return None
        # The name that was asked for comes first: servers answer under dated or internal ones.
        members = self._client.members()
        asked = [client.model for client in members if client.name == response.provider]
        for model in dict.fromkeys([*(asked if len(asked) == 1 else ()), response.model]):
            if (cost := self._price(response.provider, model, response.usage)) is not None:
                return cost
        return None

    def _price(self, provider: str, model: str, usage: Usage) -> float | None:
        cost, scope = self._hooks.estimate_cost(provider, model, usage), self._parent
        while cost is None and scope:
            cost, scope = scope.hooks.estimate_cost(provider, model, usage), scope.parent
        return cost

    def ask(self, request: ModelRequest) -> Steps:
        return self._client.ask(request, self._call)

    def start_tool(
        self, tool: AnyTool, call: ToolCallPart, arguments: Json, deadline: float
    ) -> ToolJob:
        if tool.deps_parameter and self._deps is not None:
            arguments["deps"] = self._deps
        return LocalToolJob(tool, call, arguments, self._scope(call.id, deadline), self._waiter)

    async def wait(self, jobs: Collection[ToolJob], deadline: float) -> None:
        parent, waiter = self._parent, self._waiter
        await waiter.until(
            lambda: any(map(_is_done, jobs)) or (parent and parent.cancelled), deadline
        )


def new_id() -> str:
    """A random id for a conversation or a call."""
    return os.urandom(12).hex()


async def _await_watchers(unfinished: list[Awaitable[Any]]) -> None:
    for awaitable in unfinished:
        with logged(getattr(awaitable, "__name__", "watching this event")):
            await awaitable
