"""The base class of clients, which derives every interface from one `exchange`."""

import json
import math
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing
from copy import copy
from typing import Any, Protocol, Self, TypeVar

from pydantic import JsonValue

from agentloop.errors import ConfigurationError
from agentloop.events import (
    ClientEvent,
    Delta,
    ShownDeltas,
    Step,
    TextDelta,
    ThinkingDelta,
    ToolCallDelta,
    UsageReported,
)
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.transcript import Transcript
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

T = TypeVar("T")

SHARE_BEFORE_GIVING_WAY = 0.8


class Conversation(Protocol):
    """What a client may know and keep of the run that calls it. Any thread may use it."""

    @property
    def id(self) -> str | None:
        """Whose notes these are. A fork has a copy of the notes, and another id."""

    @property
    def transcript(self) -> Transcript:
        """The run's transcript, to read."""

    @property
    def notes(self) -> Mapping[str, JsonValue]:
        """What was kept, by this run or an earlier one, in any process."""

    def note(self, key: str, value: JsonValue) -> None:
        """Keep a note, or remove it with None. Once the run has ended, this does nothing."""

    def save(self) -> None:
        """Block until all that was noted is in the run's store, or raise `StoreError`."""

    def check_spending(self) -> None:
        """Raise if the run may spend no more. Call this before sending what was held back."""


class Call:
    """The circumstances of a request, which are the same for all requests of a run.

    Times are those of `time.monotonic`.

    Attributes:
        waiter: The only thing that `exchange` may await, apart from other clients.
        stream: Whether anyone wants deltas.
        deadline: The exchange must have ended by then.
        review: Set while the run has `after_response` guards. It gives a reply as they leave it,
            or raises `Blocked`. A wrapper that keeps replies must keep that one, and no deltas.
        conversation: Set in a run.
        send: Set by a wrapper that has its own way to the provider, such as a batch API. A
            `WireClient` then makes no request: it calls this with each attempt's body and headers,
            and gets the reply's JSON or a `ProviderError`.
    """

    conversation: Conversation | None = None
    send: Callable[[bytes, Mapping[str, str]], Awaitable[Any]] | None = None
    review: Callable[[ModelResponse], Awaitable[ModelResponse]] | None = None

    def __init__(self, waiter: Waiter, *, stream: bool = False, deadline: float = math.inf) -> None:
        self.waiter, self.stream, self.deadline = waiter, stream, deadline
        self._give_way_at = math.inf
        self._states: dict[tuple[object, type], Any] = {}

    def state(self, owner: object, kind: type[T]) -> T:
        """The `kind()` that `owner` keeps for the rest of this run. It must be only a cache."""
        if (owner, kind) not in self._states:
            self._states[owner, kind] = kind()
        state: T = self._states[owner, kind]
        return state

    def replace(self, waiter: Waiter, deadline: float) -> "Call":
        """A call of the same run, with its `state`, for another thread or task."""
        other = copy(self)
        other.waiter, other.deadline, other._give_way_at = waiter, deadline, math.inf
        return other

    @property
    def give_way_at(self) -> float:
        """When the rest of the time is due to a later attempt. Without one, the deadline."""
        return min(self._give_way_at, self.deadline)

    def leaving_time(self) -> "Call":
        """This call for an attempt that another can follow, and which leaves it some time."""
        now, other = self.now(), self.replace(self.waiter, self.deadline)
        other._give_way_at = now + SHARE_BEFORE_GIVING_WAY * (self.give_way_at - now)
        return other

    def give_up_at(self, heard_at: float) -> float:
        """When to stop waiting for a provider that last showed a sign of life at `heard_at`.

        One that keeps sending has until the deadline. After `give_way_at`, a quarter of the time
        that was kept for later attempts counts as silence.
        """
        if self.give_way_at == self.deadline:
            return self.deadline
        silent_at = heard_at + (self.deadline - self.give_way_at) / 4
        return min(max(self.give_way_at, silent_at), self.deadline)

    def now(self) -> float:
        """Read the clock."""
        return time.monotonic()

    async def sleep_until(self, moment: float) -> None:
        """Wait."""
        await self.waiter.sleep(moment - self.now())


class Client(ABC):
    """An `LLMClient` that also has the async and streamed calls.

    Attributes:
        hosted_tools: The kinds of hosted tool that it runs.
        host: The server that it calls, if that is not the provider's own and so has other prices.
        reports_cost: Whether its replies carry `usage.cost_usd`.
        offline: Whether it answers from a script or a recording, and calls no model.
        default_deadline_seconds: The deadline of an agent that names none.
        searches_tools: Whether it is given the deferred tools that have not been found.
    """

    name: str
    model: str
    hosted_tools: frozenset[str] = frozenset()
    host: str | None = None
    reports_cost = False
    offline = False
    default_deadline_seconds: float | None = 600.0
    searches_tools = False

    @abstractmethod
    def exchange(self, request: ModelRequest, call: Call) -> Steps:
        """Yield any deltas and then the response, or raise a `ProviderError`."""

    def ask(self, request: ModelRequest, call: Call) -> Steps:
        """Begin an exchange. Callers use this, so that a test can forbid real calls here."""
        return self.exchange(self.narrow(request), call)

    def narrow(self, request: ModelRequest) -> ModelRequest:
        """The request as `exchange` is given it."""
        return request if self.searches_tools else request.without_deferred()

    def check(self, request: ModelRequest) -> None:
        """Raise `ConfigurationError` for what this client would refuse to send."""
        for hosted in request.hosted_tools:
            # A script or a recording has no API that a declaration could be for.
            if hosted.kind not in self.hosted_tools and not (self.offline and hosted.declarations):
                apis = " and ".join(hosted.declarations)
                advice = f" It is declared for the API {apis} only." if apis else ""
                kinds = ", ".join(sorted(self.hosted_tools)) or "none"
                raise ConfigurationError(
                    f"The provider {self.name} cannot run the hosted tool {hosted.kind} "
                    f"(it has: {kinds}).{advice}"
                )

    def has_outstanding(self, call: Call) -> bool:
        """Whether an earlier run of `call.conversation` left a reply here, as in a batch."""
        return False

    async def late_usage(self, template: ModelRequest, call: Call) -> AsyncIterator[UsageReported]:
        """Yield, once only, what was billed after `call.conversation` had been given up.

        A run asks this for its earlier sub-agents. `template` is a request without messages.
        """
        return
        yield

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
            shown = ShownDeltas()
            async with aclosing(self.ask(request, call)) as steps:
                async for arrived in steps:
                    for step in shown.follow(arrived):
                        if isinstance(step, ModelResponse):
                            response = step
                        elif isinstance(step, ClientEvent):
                            yield step

        return events(), lambda: response


def deltas_of(response: ModelResponse) -> Iterator[Delta]:
    """A whole reply as deltas, for a consumer that wants a stream where there was none."""
    for part in response.content:
        if (part.type == "text" or part.type == "thinking") and part.text:
            yield TextDelta(part.text) if part.type == "text" else ThinkingDelta(part.text)
    for index, call in enumerate(response.tool_calls):
        text = call.unparsed or json.dumps(call.arguments, ensure_ascii=False, default=str)
        yield ToolCallDelta(text, index, call.tool_name, call.id)
