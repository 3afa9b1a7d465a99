"""The client. The one that it wraps encodes, decodes and retries, and we send each attempt."""

import math
import os
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from copy import copy
from functools import cache, partial
from typing import NamedTuple

from pydantic_core import from_json, to_json

from agentloop.client import Call, Client, Steps, Wrapper, deltas_of
from agentloop.errors import Blocked, ConfigurationError, ProviderError, ProviderTimeout
from agentloop.events import RetryScheduled, UsageReported
from agentloop.provider import LLMClient, ModelRequest, ModelResponse, Usage
from agentloop.retry import Retry, attempts
from agentloop.transcript import Message
from agentloop.waiting import Overdue
from agentloop.wire import Json, WireClient
from agentloop_batch.api import BatchApi, BatchStatus, Outcome, batch_headers
from agentloop_batch.collecting import Collector, logger
from agentloop_batch.submitting import Item, Submitter
from agentloop_batch.tickets import Ticket, TicketHolder

PROVIDERS = ("anthropic", "openai", "compatible")


class Superseded(ProviderError):
    """A call's conversation went on without its reply, which is counted and not used."""


class _Queues(NamedTuple):
    submitter: Submitter
    collector: Collector


class Batched(Wrapper):
    """Gathers the model calls of all the runs that use it into the provider's batches.

    An agent with this client has no deadline, unless it is given one.

    Args:
        client: For the provider `anthropic`, `openai` or `compatible`, as `build_client` gives it.
            Its retries apply to each item that fails or expires.
        gather_seconds: A batch is submitted once no call has joined it for this long.
        poll_seconds: The wait between two looks at a batch.
        max_items: The most calls in a batch, if that is below the provider's limit.
        on_progress: Called at each look at a batch, on that batch's thread.
    """

    def __init__(
        self,
        client: LLMClient,
        *,
        gather_seconds: float = 2.0,
        poll_seconds: float = 30.0,
        max_items: int | None = None,
        on_progress: Callable[[BatchStatus], object] | None = None,
    ) -> None:
        super().__init__(client)
        self.default_deadline_seconds = None
        self._note_key = f"batch {self.name}:{self.model}"
        self._wire, api = _sender_and_api(self.clients[0])
        _check_positive(
            gather_seconds=gather_seconds,
            poll_seconds=poll_seconds,
            max_items=api.max_items if max_items is None else max_items,
        )
        items = min(max_items or api.max_items, api.max_items)
        connect = partial(api, self._wire)
        # A forked child has none of its parent's threads.
        self._queues_of = cache(
            lambda process_id: _Queues(
                Submitter(connect, gather_seconds, items, api.max_bytes),
                Collector(connect, poll_seconds, on_progress),
            )
        )
        self._queues_of(os.getpid())

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Wait for the call's reply, in the batch of an earlier run or else in a new one."""
        inner = copy(call)
        holder = TicketHolder(call.conversation, self._note_key)
        batched = _BatchedCall(self._wire, self._queues_of(os.getpid()), holder, call)
        inner.stream, inner.send = False, batched.send
        ask = Retry(partial(self.clients[0].ask, request, inner), 0.0)
        if holder.found and not holder.is_current:
            first = batched.count_superseded(holder.found, request)
            flow = attempts(first, lambda error: ask if type(error) is Superseded else None, inner)
        else:
            flow = ask.attempt()
        try:
            async with aclosing(flow) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        response = step.model_copy(update={"usage": _discounted(step.usage)})
                        continue
                    if isinstance(step, RetryScheduled):
                        batched.settle(step.error)
                    yield step
        except Exception as error:
            batched.settle(error)
            raise
        await _run_guards(response, call)
        for delta in deltas_of(response) if call.stream else ():
            yield delta
        try:
            yield response
        finally:  # only now, so that no store ever lacks both the ticket and the reply
            batched.settle()

    def has_outstanding(self, call: Call) -> bool:
        """Whether the conversation has a ticket for this provider and model."""
        return TicketHolder(call.conversation, self._note_key).found is not None

    async def late_usage(self, template: ModelRequest, call: Call) -> AsyncIterator[UsageReported]:
        """Count an item that was left in a batch, if that has ended. If not, the ticket stays."""
        holder, wire = TicketHolder(call.conversation, self._note_key), self._wire
        if holder.found is None:
            return
        request = template.model_copy(update={"messages": (Message.from_prompt("Any."),)})
        headers = batch_headers(wire.encode(request).headers)
        look = partial(self._queues_of(os.getpid()).collector.look, holder.found, headers)
        try:
            outcome = await call.waiter.run(look, call.deadline)
        except (ProviderError, Overdue) as error:
            logger.warning("Looking for a left item failed with %s.", type(error).__name__)
            return
        if usage := _usage_in(outcome, wire):
            yield UsageReported(wire.name, wire.model, _discounted(usage))
        if outcome is not None:
            holder.discard()


class _BatchedCall:
    """The attempts of one model call, each as an item of a batch."""

    def __init__(self, wire: WireClient, queues: _Queues, holder: TicketHolder, call: Call) -> None:
        self._wire, self._queues, self._holder, self._call = wire, queues, holder, call
        self._earlier_ticket = holder.found if holder.is_current else None
        self._collected = False

    async def send(self, body: bytes, headers: Mapping[str, str]) -> Json:
        """The reply to one attempt."""
        earlier, self._earlier_ticket = self._earlier_ticket, None
        outcome = await self._collect(earlier, headers) if earlier else None
        if outcome is None:
            item = await self._submit(_without_streaming(body), headers)
            outcome = await self._collect(item.ticket, headers) if item.ticket else None
            if outcome is None:
                raise item.error or ProviderError("The provider has lost the batch.")
        if isinstance(outcome, ProviderError):
            raise outcome
        return outcome

    async def count_superseded(self, ticket: Ticket, request: ModelRequest) -> Steps:
        """An attempt that only counts the reply to a call which is no longer wanted."""
        wire, error = self._wire, Superseded("The conversation went on without this reply.")
        outcome = await self._collect(ticket, wire.encode(request).headers)
        error.provider, error.model, error.usage = wire.name, wire.model, _usage_in(outcome, wire)
        raise error
        yield  # an attempt is a generator

    def settle(self, error: Exception | None = None) -> None:
        """The run counts an attempt. If its result is in, the ticket has served its purpose."""
        if isinstance(error, ProviderError) and error.usage:
            error.usage = _discounted(error.usage)
        if self._collected:
            self._holder.discard()
        self._collected = False

    async def _submit(self, body: bytes, headers: Mapping[str, str]) -> Item:
        item, call = Item(body, self._holder, self._call), self._call
        self.settle()
        try:
            self._queues.submitter.add(item, batch_headers(headers))
            in_time = await call.waiter.until(lambda: item.done, call.give_way_at)
            if not in_time and self._queues.submitter.withdraw(item):
                message = "The time ran out while the batch was being gathered."
                raise ProviderTimeout(message, request_sent=False)
            if not await call.waiter.until(lambda: item.done, call.deadline):
                raise ProviderTimeout("The deadline passed before the batch was submitted.")
        finally:
            item.abandoned = not item.done
        return item

    async def _collect(self, ticket: Ticket, headers: Mapping[str, str]) -> Outcome | None:
        try:
            collector = self._queues.collector
            outcome = await collector.collect(ticket, batch_headers(headers), self._call)
        except TimeoutError:
            message = "The batch has not ended. Resume the conversation to collect its reply."
            raise ProviderTimeout(message, phase="read", request_sent=True) from None
        except ProviderError as error:
            error.outstanding = True
            raise
        self._collected = True
        return outcome


async def _run_guards(response: ModelResponse, call: Call) -> None:
    """Have a reply judged while its ticket stands, so that a run which stops meanwhile keeps it.

    The run remembers the verdict, and acts on it when it is given the reply.
    """
    try:
        if call.review and not response.failure():
            await call.review(response)
    except Blocked:
        if call.now() >= call.deadline:  # a guard that ran out of time has not judged
            raise


def _usage_in(outcome: Outcome | None, wire: WireClient) -> Usage | None:
    with suppress(LookupError, TypeError, AttributeError):
        if isinstance(outcome, dict) and (usage := wire.codec.usage(outcome)):
            return wire.endpoint.attributed(usage)
    return None


def _sender_and_api(client: Client) -> tuple[WireClient, type[BatchApi]]:
    sender, *others = client.members()
    if others:
        raise ConfigurationError(
            "Batched takes one provider's client. To fall back, write Fallback(Batched(a), b)."
        )
    if not isinstance(sender, WireClient) or sender.name not in PROVIDERS:
        raise ConfigurationError(
            f"The provider {sender.name} has no batch API that Batched knows. "
            "Use anthropic, openai or compatible."
        )
    # Each SDK takes a second to import.
    api: type[BatchApi]
    if sender.name == "anthropic":
        from agentloop_batch.anthropic_api import AnthropicBatches

        api = AnthropicBatches
    else:
        from agentloop_batch.openai_api import OpenAIBatches

        api = OpenAIBatches
    api.check(sender)
    return sender, api


def _check_positive(**values: float) -> None:
    for name, value in values.items():
        if not (isinstance(value, int | float) and 0 < value < math.inf):
            raise ConfigurationError(f"{name} must be a number above 0, not {value!r}.")


def _without_streaming(body: bytes) -> bytes:
    """A codec may ask for a stream to keep a long reply's connection alive. A batch refuses one."""
    if b'"stream":true' not in body:
        return body
    fields = from_json(body)
    return to_json({name: fields[name] for name in fields if not name.startswith("stream")})


def _discounted(usage: Usage) -> Usage:
    """Prices go by the tier, which OpenAI's replies do not give as "batch"."""
    return usage.model_copy(update={"service_tier": "batch"})
