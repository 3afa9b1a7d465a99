"""Keeps a reply from everyone until the `after_response` guards have seen all of it."""

from collections.abc import Awaitable, Callable
from contextlib import aclosing

from agentloop import events
from agentloop.client import Call, Client, Steps, deltas_of
from agentloop.decisions import Deny
from agentloop.errors import Blocked
from agentloop.provider import ModelRequest, ModelResponse

Guards = Callable[[ModelResponse], Awaitable[ModelResponse | Deny]]


async def screened(client: Client, request: ModelRequest, call: Call, guards: Guards) -> Steps:
    """The steps of a call, with the deltas and the reply that the guards leave."""
    seen: ModelResponse | None = None
    verdict: ModelResponse | Deny = Deny()

    async def review(response: ModelResponse) -> ModelResponse:
        """A recorder may have asked already, and the guards see each reply once."""
        nonlocal seen, verdict
        if seen is None or seen.content is not response.content:
            seen, verdict = response, await guards(response)
        if isinstance(verdict, Deny):
            raise Blocked.of("reply", verdict.reason)
        kept = {name: getattr(verdict, name) for name in ("content", "origin", "stop_reason")}
        return response.model_copy(update=kept)

    call = call.replace(call.waiter, call.deadline)
    call.review = review
    async with aclosing(client.ask(request, call)) as steps:
        async for step in steps:
            if isinstance(step, ModelResponse):
                yield events.UsageReported(step.provider, step.model, step.usage)
                step = await review(step)
                for delta in deltas_of(step) if call.stream else ():
                    yield delta
            elif isinstance(step, events.Delta):
                continue
            yield step
