"""A client that answers from a script."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import is_dataclass
from itertools import count
from typing import Any

from pydantic import BaseModel
from pydantic_core import to_json

from agentloop.provider import ModelRequest, ModelResponse, StopReason, Usage
from agentloop.record import Json, Record
from agentloop.transcript import Part, TextPart, ToolCallPart

Scripted = (
    str
    | Part
    | BaseModel
    | Json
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
    `ModelResponse`, an exception to raise, or a function from the request to any of these. A
    pydantic model, a dataclass or a dict is sent as JSON. Unless a reply is given whole, it reports
    10 input and 5 output tokens.
    """

    native_output = True
    offline = True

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
            content=tuple(map(_as_part, pieces)),
            stop_reason=StopReason.END_TURN,
            usage=Usage(input_tokens=10, output_tokens=5),
            model=self.model,
            provider=self.name,
        )


def _as_part(piece: Any) -> Any:
    if isinstance(piece, str):
        return TextPart(text=piece)
    if isinstance(piece, Record):
        return piece
    if isinstance(piece, BaseModel | dict) or is_dataclass(piece):
        return TextPart(text=to_json(piece, by_alias=True).decode())
    raise TypeError(
        f"FakeClient cannot reply with {piece!r:.80}. Give it text, call(...), a pydantic model, "
        "a dict, a ModelResponse, an exception, or a plain function of the request."
    )
