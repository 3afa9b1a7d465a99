"""The four ways to run an agent or call a client, so that one test can cover them all."""

import asyncio
from typing import Any, NamedTuple

from agentloop.agent import Agent
from agentloop.client import as_client
from agentloop.provider import LLMClient, ModelRequest, ModelResponse
from agentloop.summary import ConversationResult
from agentloop.transcript import Prompt, Transcript
from agentloop.waiting import AsyncStream, Stream


class Mode(NamedTuple):
    """Sync or async, plain or streamed. A streamed mode adds what it sees to `events`."""

    is_async: bool
    streamed: bool

    def __str__(self) -> str:
        return f"{'async' if self.is_async else 'sync'}-{'streamed' if self.streamed else 'plain'}"

    def run(
        self,
        agent: Agent,
        start: Prompt | Transcript = "Hello",
        *,
        events: list[Any] | None = None,
        **options: Any,
    ) -> ConversationResult[Any]:
        """Run an agent to its end."""
        methods = agent.run_result, agent.stream, agent.arun_result, agent.astream
        result: ConversationResult[Any] = self._finish(methods, start, events, options)
        return result

    def complete(
        self, client: LLMClient, request: ModelRequest, *, events: list[Any] | None = None
    ) -> ModelResponse:
        """Make one call of a client."""
        whole = as_client(client)
        methods = whole.complete, whole.stream, whole.acomplete, whole.astream
        response: ModelResponse = self._finish(methods, request, events, {})
        return response

    def _finish(self, methods: Any, argument: Any, events: list[Any] | None, options: Any) -> Any:
        begun = methods[2 * self.is_async + self.streamed](argument, **options)
        seen = [] if events is None else events
        if isinstance(begun, AsyncStream):
            return asyncio.run(_collect(begun, seen))
        if isinstance(begun, Stream):
            with begun:
                seen.extend(begun)
            return begun.result
        return asyncio.run(begun) if self.is_async else begun


async def _collect(stream: AsyncStream[Any, Any], seen: list[Any]) -> Any:
    async with stream:
        async for event in stream:
            seen.append(event)
    return stream.result


MODES = tuple(Mode(is_async, streamed) for is_async in (False, True) for streamed in (False, True))
"""For `pytest.mark.parametrize("mode", MODES, ids=str)`."""
