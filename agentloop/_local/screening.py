"""Keeps a reply from everyone until the `after_response` guards have seen all of it."""

import re
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from itertools import takewhile
from operator import eq

from pydantic_core import from_json, to_json

from agentloop import events
from agentloop._local.deciding import decide
from agentloop._local.family import ParentLink
from agentloop.client import Call, Client, Steps, deltas_of
from agentloop.decisions import Deny
from agentloop.errors import Blocked
from agentloop.hooks import AfterTool
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.record import Json
from agentloop.tools import result_of
from agentloop.transcript import Message, StopReason, TextPart
from agentloop.waiting import Waiter

_JSON_STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"?')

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


async def screened_whole(
    reply: ModelResponse, last: Message, guards: Guards
) -> ModelResponse | Deny:
    """Guards see a paused turn's continuation with what came before, as a secret may span both."""
    if last.stop_reason is not StopReason.PAUSED:
        return await guards(reply)
    whole = reply.model_copy(update={"content": last.content + reply.content, "origin": None})
    kept = await guards(whole)
    if isinstance(kept, Deny) or kept.content == whole.content:
        return kept if isinstance(kept, Deny) else reply
    text = kept.text[sum(takewhile(bool, map(eq, last.text, kept.text))) :]
    content = (TextPart(text=text), *kept.tool_calls)
    return reply.model_copy(update={"content": content, "origin": None})


async def screened_as_result(
    reply: ModelResponse, request: ModelRequest, above: ParentLink, waiter: Waiter
) -> ModelResponse:
    """A sub-agent's answer is its call's result, and is saved and shown before it becomes that."""
    scope = above.scope
    if reply.tool_calls or not scope.call or not reply.text.strip():
        return reply
    text = _JSON_STRING.sub(_unescaped, reply.text) if request.output_schema else reply.text
    result = result_of(scope.call, text)
    kept = await decide(AfterTool(scope.call, result), scope.family, scope.hooks, waiter)
    above.screened = kept
    if kept.content == text:
        return reply
    changes: Json = {"content": (TextPart(text=kept.content or "[withheld]"),), "origin": None}
    is_gone = kept.is_error or ("{" in text and "{" not in kept.content)
    if request.output_schema and is_gone:
        # As a refusal, it ends the sub-agent's run, and is not sent back for correction.
        above.withheld, changes["stop_reason"] = True, StopReason.REFUSAL
    return reply.model_copy(update=changes)


def _unescaped(literal: re.Match[str]) -> str:
    """A JSON string as the call's result will have it. An escape would hide a word from a guard."""
    try:
        return to_json(from_json(literal[0])).decode()
    except ValueError:
        return literal[0]
