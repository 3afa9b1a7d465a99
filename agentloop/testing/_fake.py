"""A client that answers from a script."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any

from agentloop.provider import ModelRequest, ModelResponse, StopReason, Usage
from agentloop.transcript import Part, TextPart, ToolCallPart

Scripted = (
    str
    | Part
    | Sequence[str | Part]
    | ModelResponse
    | BaseException
    | Callable[[ModelRequest], Any]
)

_call_numbers = count(1)


def call(tool_name: str, /, **arguments: Any) -> ToolCallPart:
    """A tool call for a script, with an id of its own."""
    return ToolCallPart(id=f"call_{next(_call_numbers)}", tool_name=tool_name, arguments=arguments)


class FakeClient:
    """Gives its replies in order, and keeps what it was asked in `requests`.

    A reply is text, a part such as `call("add", a=1, b=2)`, a list of those, a whole
    `ModelResponse`, an exception to raise, or a function from the request to any of these.
    Unless given whole, it reports 10 input and 5 output tokens.
    """

    def __init__(
        self,
        *replies: Scripted,
        name: str = "fake",
        model: str = "fake-model",
        hosted_tools: Iterable[str] = (),
    ) -> None:
        self.name, self.model, self.hosted_tools = name, model, frozenset(hosted_tools)
        self.replies = deque(replies)
        self.requests: list[ModelRequest] = []

    native_output = offline = True

    def complete(self, request: ModelRequest) -> ModelResponse:
        """Give the next reply."""
        self.requests.append(request)
        if not self.replies:
            raise AssertionError(f"FakeClient has no reply for request {len(self.requests)}.")
        reply: Any = self.replies.popleft()
        if callable(reply) and not isinstance(reply, type):
            reply = reply(request)
        if isinstance(reply, BaseException | type):
            raise reply
        if isinstance(reply, ModelResponse):
            return reply
        pieces = reply if isinstance(reply, list | tuple) else [reply]
        return ModelResponse(
            content=tuple(TextPart(text=p) if isinstance(p, str) else p for p in pieces),
            stop_reason=StopReason.END_TURN,
            usage=Usage(input_tokens=10, output_tokens=5),
            model=self.model,
            provider=self.name,
        )
