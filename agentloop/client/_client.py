"""The base class of clients, which derives every interface from one `exchange`."""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from typing import Any, ClassVar, Self

from agentloop.errors import ConfigurationError
from agentloop.events import AttemptStarted, ClientEvent, Step, TextDelta, ThinkingDelta
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.waiting import (
    AsyncioWaiter,
    AsyncStream,
    BlockingWaiter,
    Flow,
    Stream,
    Waiter,
    drive,
)

Steps = AsyncGenerator[Step, None]


class Call:
    """The circumstances of a request, which are the same for all requests of a run.

    Attributes:
        waiter: The only thing that `exchange` may await, apart from other clients.
        stream: Whether anyone wants deltas.
        deadline: By `time.monotonic`. The exchange must have ended by then.
        memo: Where a client keeps what it wants to have again in this run, under its own key.
    """

    def __init__(self, waiter: Waiter, *, stream: bool = False, deadline: float = math.inf) -> None:
        self.waiter, self.stream, self.deadline = waiter, stream, deadline
        self.memo: dict[object, Any] = {}


class Client(ABC):
    """An `LLMClient` that also has the async and streamed calls.

    Attributes:
        hosted_tools: The kinds of hosted tool that it runs.
        reports_cost: Whether its replies carry `usage.cost_usd`.
        offline: Whether it answers from a script or a recording, and calls no model.
    """

    name: str
    model: str
    hosted_tools: frozenset[str] = frozenset()
    reports_cost = False
    offline = False
    offline_only: ClassVar[bool] = False  # for the whole process: `agentloop.testing` sets it

    @abstractmethod
    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Yield any deltas and then the response, or raise a `ProviderError`."""

    def ask(self, request: ModelRequest, call: Call) -> Steps:
        """Begin an exchange, unless a test has forbidden real calls."""
        for client in self.members() if Client.offline_only else ():
            if not client.offline:
                raise ConfigurationError(
                    f"Real model calls are forbidden here, and {client.name}:{client.model} would "
                    "make one. Use a FakeClient or a recording, or allow it with real_calls(True)."
                )
        return self.exchange(request, call)

    def check(self, request: ModelRequest) -> None:
        """Raise `ConfigurationError` for what this client would refuse to send."""
        for hosted in request.hosted_tools:
            if hosted.kind not in self.hosted_tools:
                kinds = ", ".join(sorted(self.hosted_tools)) or "none"
                raise ConfigurationError(
                    f"The provider {self.name} cannot run the hosted tool {hosted.kind} "
                    f"(it has: {kinds})."
                )

    def members(self) -> Iterator["Client"]:
        """The clients that may end up answering: this one, or those behind a wrapper."""
        yield self

    def complete(self, request: ModelRequest) -> ModelResponse:
        """Call the model."""
        return drive(self._response(request, Call(BlockingWaiter())))

    async def acomplete(self, request: ModelRequest) -> ModelResponse:
        """Call the model, in async code."""
        return await self._response(request, Call(AsyncioWaiter()))

    def stream(self, request: ModelRequest) -> Stream[ClientEvent, ModelResponse]:
        """Call the model, and iterate over its deltas. `result` is the response."""
        return Stream(*self._flow(request, Call(BlockingWaiter(), stream=True)))

    def astream(self, request: ModelRequest) -> AsyncStream[ClientEvent, ModelResponse]:
        """The same as `stream`, in async code."""
        return AsyncStream(*self._flow(request, Call(AsyncioWaiter(), stream=True)))

    def close(self) -> None:  # noqa: B027
        """Release what this client opened."""

    async def aclose(self) -> None:
        """The same as `close`, in async code."""
        self.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.aclose()

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}:{self.model}>"

    async def _response(self, request: ModelRequest, call: Call) -> ModelResponse:
        flow: Flow[ClientEvent, ModelResponse] = Flow(*self._flow(request, call))
        return await flow.finish()

    def _flow(self, request: ModelRequest, call: Call) -> tuple[Any, Any]:
        response = None

        async def events() -> AsyncGenerator[ClientEvent, None]:
            nonlocal response
            async with aclosing(self.ask(request, call)) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        response = step
                    elif not isinstance(step, AttemptStarted):
                        yield step

        return events(), lambda: response


def deltas_of(response: ModelResponse) -> Iterator[TextDelta | ThinkingDelta]:
    """A whole reply as deltas, for a consumer that wants a stream where there was none."""
    for part in response.content:
        if (part.type == "text" or part.type == "thinking") and part.text:
            yield TextDelta(part.text) if part.type == "text" else ThinkingDelta(part.text)
