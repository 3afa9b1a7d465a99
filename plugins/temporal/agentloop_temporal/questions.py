"""Any question to the deciding hooks, and any answer, as JSON.

A request is as long as the transcript and holds secrets, and a typed answer is the user's own
object. Neither travels: the worker has both, and the workflow has a stand-in.
"""

from collections.abc import Callable, Mapping
from typing import Any

from agentloop.decisions import Allow, Ask, Deny
from agentloop.hooks import QUESTIONS, Question
from agentloop.provider import ModelRequest, ModelResponse
from agentloop.record import Json, Record
from agentloop.transcript import Message, ToolCallPart, ToolResultPart
from agentloop_temporal.faults import Fault

_KINDS: dict[str, type[Record]] = {
    "allow": Allow,
    "ask": Ask,
    "deny": Deny,
    "message": Message,
    "response": ModelResponse,
    "call": ToolCallPart,
    "result": ToolResultPart,
}
_KEPT_ON_THE_WORKER = ("request", "output")


def write_question(question: Question[Any]) -> Json:
    """The fields of a question that the worker lacks."""
    fields = vars(question).items()
    return {name: write_value(value) for name, value in fields if name not in _KEPT_ON_THE_WORKER}


def read_question(hook: str, fields: Json, kept: Mapping[str, Callable[[], Any]]) -> Question[Any]:
    """The question for a hook. `kept` makes each field that did not travel."""
    kind = QUESTIONS[hook]
    own = {name: make() for name, make in kept.items() if name in kind.__annotations__}
    return kind(**own, **{name: read_value(value) for name, value in fields.items()})


def write_value(value: object) -> Any:
    """A field or an answer. A record is tagged with its kind, since several kinds look alike."""
    if isinstance(value, list):
        return list(map(write_value, value))
    if isinstance(value, ModelRequest):
        return {"request": None}
    if isinstance(value, BaseException):
        return {"error": Fault.of(value).model_dump(mode="json")}
    for tag, kind in _KINDS.items():
        if isinstance(value, kind):
            return {tag: value.model_dump(mode="json", include=set(kind.model_fields))}
    return value


def read_value(written: Any, request: ModelRequest | None = None) -> Any:
    """The opposite of `write_value`, with `request` in the place of any request."""
    if isinstance(written, list):
        return list(map(read_value, written))
    if not isinstance(written, dict):
        return written
    ((tag, fields),) = written.items()
    if tag == "request":
        return request
    if tag == "error":
        return Fault.model_validate(fields).error()
    return _KINDS[tag].model_validate(fields)
