"""Clients with every interface, from logic that is written once.

A `Client` implements `exchange`. `as_client` makes one of any `LLMClient`, and a `Wrapper` stands
in front of other clients, as the retry layer does.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Generator, Iterator
from contextlib import aclosing
from typing import Any, ClassVar, Self

from agentloop.errors import ConfigurationError, ProviderTimeout, ResponseInvalid
from agentloop.events import AttemptStarted, ClientEvent, Step, TextDelta, ThinkingDelta
from agentloop.output import schema_in_prompt
from agentloop.provider import LLMClient, ModelRequest, ModelResponse, supported_hosted_tools
from agentloop.streams import AsyncStream, Flow, Stream
from agentloop.waiting import AsyncioWaiter, BlockingWaiter, Overdue, Waiter, drive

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


class Wrapper(Client):
    """A client in front of others. It goes by the first one's name, and closes them all."""

    def __init__(self, first: LLMClient, *others: LLMClient) -> None:
        self.clients = [as_client(client) for client in (first, *others)]
        self.name, self.model = self.clients[0].name, self.clients[0].model
        self.hosted_tools = frozenset.intersection(*(c.hosted_tools for c in self.clients))
        self.reports_cost = all(client.reports_cost for client in self.clients)

    def check(self, request: ModelRequest) -> None:
        """Refuse what any of the clients would."""
        for client in self.clients:
            client.check(request)

    def members(self) -> Iterator[Client]:
        """The clients behind this one."""
        for client in self.clients:
            yield from client.members()

    def close(self) -> None:
        """Close each client."""
        for client in self.clients:
            client.close()

    async def aclose(self) -> None:
        """Close each client, in async code."""
        for client in self.clients:
            await client.aclose()


def deltas_of(response: ModelResponse) -> Iterator[TextDelta | ThinkingDelta]:
    """A whole reply as deltas, for a consumer that wants a stream where there was none."""
    for part in response.content:
        if (part.type == "text" or part.type == "thinking") and part.text:
            yield TextDelta(part.text) if part.type == "text" else ThinkingDelta(part.text)


def as_client(client: LLMClient) -> Client:
    """`client`, with whatever it lacks filled in."""
    if isinstance(client, Client):
        return client
    if missing := [name for name in ("name", "model", "complete") if not hasattr(client, name)]:
        raise ConfigurationError(
            f"This {type(client).__name__} is no LLMClient: it lacks {', '.join(missing)}. "
            "Make one with build_client(Settings.from_env(os.environ, model=...))."
        )
    return _Adapted(client)


class _Adapted(Client):
    """Uses the best method that a client has, on a thread or task so that the deadline holds."""

    def __init__(self, client: Any) -> None:
        self._client, self.name, self.model = client, client.name, client.model
        self.hosted_tools = supported_hosted_tools(client)
        self.reports_cost = getattr(client, "reports_cost", False)
        self.offline = getattr(client, "offline", False)

    async def exchange(self, request: ModelRequest, call: Call) -> Steps:
        self.check(request)
        if not getattr(self._client, "native_output", False):
            request = schema_in_prompt(request)
        streams = ["stream", "astream"] if call.waiter.blocking else ["astream", "stream"]
        plain = ["complete"] if call.waiter.blocking else ["acomplete", "complete"]
        wanted = streams + plain if call.stream else plain
        method = next(name for name in wanted if callable(getattr(self._client, name, None)))
        source = (self._async if method.startswith("a") else self._blocking)(method, request)
        step = None
        try:
            async with aclosing(call.waiter.iterate(source, lambda: call.deadline)) as steps:
                async for step in steps:
                    if isinstance(step, ModelResponse):
                        for delta in deltas_of(step) if call.stream and method in plain else ():
                            yield delta
                        yield self._signed(step)
                    elif isinstance(step, ClientEvent):
                        yield step
        except Overdue:
            message = f"{self.name} did not answer before the deadline."
            raise ProviderTimeout(message, provider=self.name) from None
        if not isinstance(step, ModelResponse):
            message = f"{self.name} returned {type(step).__name__}, not a ModelResponse."
            raise ResponseInvalid(message, provider=self.name)

    def _signed(self, response: ModelResponse) -> ModelResponse:
        if response.provider and response.model:
            return response
        names = {"provider": response.provider or self.name, "model": response.model or self.model}
        return response.model_copy(update=names)

    def _blocking(self, method: str, request: ModelRequest) -> Generator[object, None, None]:
        if method == "complete":
            yield self._client.complete(request)
            return
        with self._client.stream(request) as stream:
            yield from stream
        yield stream.result

    async def _async(self, method: str, request: ModelRequest) -> AsyncGenerator[object, None]:
        if method == "acomplete":
            yield await self._client.acomplete(request)
            return
        async with self._client.astream(request) as stream:
            async for event in stream:
                yield event
        yield stream.result

    def close(self) -> None:
        if hasattr(self._client, "close"):
            self._client.close()

    async def aclose(self) -> None:
        if hasattr(self._client, "aclose"):
            await self._client.aclose()
        else:
            self.close()
