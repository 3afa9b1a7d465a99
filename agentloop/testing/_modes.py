"""The four ways to run an agent or call a client, so that one test can cover them all."""

import asyncio
from typing import Any, NamedTuple, TypeVar

from agentloop.agent import Agent
from agentloop.client import as_client
from agentloop.provider import LLMClient, ModelRequest, ModelResponse
from agentloop.summary import ConversationResult
from agentloop.transcript import Prompt, Transcript
from agentloop.waiting import AsyncStream, Stream

T = TypeVar("T")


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
        if self.streamed:
            stream = agent.astream if self.is_async else agent.stream
            return _read(stream(start, **options), events)
        if self.is_async:
            return asyncio.run(agent.arun_result(start, **options))
        return agent.run_result(start, **options)

    def complete(
        self, client: LLMClient, request: ModelRequest, *, events: list[Any] | None = None
    ) -> ModelResponse:
        """Make one call of a client."""
        whole = as_client(client)
        if self.streamed:
            stream = whole.astream if self.is_async else whole.stream
            return _read(stream(request), events)
        return asyncio.run(whole.acomplete(request)) if self.is_async else whole.complete(request)


def _read(stream: Stream[Any, T] | AsyncStream[Any, T], events: list[Any] | None) -> T:
    seen = [] if events is None else events
    if isinstance(stream, AsyncStream):
        return asyncio.run(_aread(stream, seen))
    with stream:
        seen.extend(stream)
    return stream.result


async def _aread(stream: AsyncStream[Any, T], seen: list[Any]) -> T:
    async with stream:
        async for event in stream:
            seen.append(event)
    return stream.result


MODES = tuple(Mode(is_async, streamed) for is_async in (False, True) for streamed in (False, True))
"""For `pytest.mark.parametrize("mode", MODES, ids=str)`."""
