"""A conversation's whole state, in a form that every provider can continue.

Invariants: the first message is the user's; results stand in the message right after their
calls, one each; and only the last turn may have calls without results.
"""

import json
from bisect import bisect
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, ValidationError

from agentloop.errors import TranscriptError, describe
from agentloop.record import Record
from agentloop.transcript._messages import Message, Prompt, StopReason
from agentloop.transcript._parts import (
    ToolCallPart,
    ToolResultPart,
)

FORMAT_VERSION = 1
OUTCOME_UNKNOWN = (
    "This call started but was interrupted, so its outcome is unknown. "
    "It may have taken effect: check before you repeat it."
)
NEVER_RAN = "This call was not run, because the user wrote a new message first."
_NOT_WAITING = "No call with the id {!r} waits for a result."


class ToolStart(Record):
    """A call is about to run. It is `withdrawn` if the run then stopped before the call began."""

    call_id: str
    withdrawn: bool = False


Entry = Message | ToolStart | ToolResultPart
"""One change to a transcript. Stores keep these, and `Transcript.apply` replays them."""


class _CallOrder:
    """Places one turn's results. It is kept while `turn` matches, or a batch would be quadratic."""

    def __init__(self, turn: list[Message]) -> None:
        calls = turn[0].tool_calls if turn else []
        results = turn[1].tool_results if len(turn) > 1 else []
        self.turn: list[Message] | None = turn
        self._waiting = {call.id: number for number, call in enumerate(calls)}
        self._taken = [self._waiting.pop(result.call_id, -1) for result in results]

    def place(self, call_id: str) -> int:
        self.turn = None  # until the result is in, in case of an interruption
        if (number := self._waiting.pop(call_id, None)) is None:
            raise TranscriptError(_NOT_WAITING.format(call_id))
        self._taken.insert(place := bisect(self._taken, number), number)
        return place


class Transcript(Record):
    """The messages so far. Save it with `model_dump_json`, and load it with `model_validate_json`.

    Attributes:
        started_calls: The ids of pending calls that have begun to run.
    """

    __slots__ = ("_order",)  # no private attribute, since those are compared and copied
    model_config = ConfigDict(frozen=False)

    version: Literal[1] = 1
    messages: list[Message] = Field(default_factory=list)
    started_calls: list[str] = Field(default_factory=list)

    @classmethod
    def model_validate_json(cls, json_data: str | bytes | bytearray, **options: Any) -> Self:
        """Load a saved transcript, or raise `TranscriptError` with the reason why not."""
        try:
            saved = json.loads(json_data.encode() if isinstance(json_data, str) else json_data)
        except (ValueError, RecursionError) as error:
            raise TranscriptError(f"The transcript is not valid JSON: {error}") from None
        version = saved.get("version") if isinstance(saved, dict) else None
        if isinstance(version, int) and version > FORMAT_VERSION:
            raise TranscriptError(
                f"The transcript has format version {version}, and this agentloop reads up to "
                f"version {FORMAT_VERSION}. Upgrade agentloop."
            )
        try:
            transcript = cls.model_validate(saved, **options)
        except ValidationError as error:
            raise TranscriptError(f"The transcript is damaged: {describe(error)}") from None
        transcript.check_invariants()
        return transcript

    def add_user_message(self, prompt: Prompt) -> None:
        """Append the user's next message. Calls still pending are answered as not run."""
        message = Message.from_prompt(prompt)
        for result in self.closing_results():
            self.apply(result)
        self.apply(message)

    def pending_tool_calls(self) -> list[ToolCallPart]:
        """The calls of the last assistant turn that have no result yet."""
        if not self.messages:
            return []
        last = self.messages[-1]
        if last.role == "assistant" or len(self.messages) == 1:
            return last.tool_calls
        answered = {result.call_id for result in last.tool_results}
        return [call for call in self.messages[-2].tool_calls if call.id not in answered]

    def closing_results(self) -> list[ToolResultPart]:
        """Results that give up the pending calls, and say truly whether each had started."""
        started = self.started_calls
        return [
            ToolResultPart.failure(call, OUTCOME_UNKNOWN if call.id in started else NEVER_RAN)
            for call in self.pending_tool_calls()
        ]

    def apply(self, entry: Entry) -> None:
        """Make one change. A paused turn and its continuation become one message."""
        messages, started = self.messages, self.started_calls
        if isinstance(entry, ToolStart):
            others = [call_id for call_id in started if call_id != entry.call_id]
            started[:] = others if entry.withdrawn else sorted([*others, entry.call_id])
        elif isinstance(entry, Message):
            paused = messages and messages[-1].stop_reason is StopReason.PAUSED
            if paused and entry.role == "assistant":
                messages[-1] = _joined(messages[-1], entry)
            else:
                messages.append(entry)
            started.clear()
        else:
            self._add_result(entry)
            if entry.call_id in started:
                started.remove(entry.call_id)

    def _add_result(self, result: ToolResultPart) -> None:
        messages = self.messages
        if messages and messages[-1].role == "assistant":
            if result.call_id not in [call.id for call in messages[-1].tool_calls]:
                raise TranscriptError(_NOT_WAITING.format(result.call_id))
            messages.append(Message(role="user", content=(result,)))
            return
        turn = messages[-2:]
        order: _CallOrder | None = getattr(self, "_order", None)
        if order is None or order.turn != turn:
            order = _CallOrder(turn)
            object.__setattr__(self, "_order", order)
        place = order.place(result.call_id)
        content = (*turn[-1].content[:place], result, *turn[-1].content[place:])
        messages[-1] = turn[-1].model_copy(update={"content": content})
        order.turn = messages[-2:]

    def check_invariants(self) -> None:
        """Raise `TranscriptError`, naming the message, if no provider could continue from here."""
        waiting: list[str] = []
        for index, message in enumerate(self.messages):
            if problem := _problem(message, waiting, index, index == len(self.messages) - 1):
                raise TranscriptError(f"Message {index} of the transcript {problem}.")
            waiting = [call.id for call in message.tool_calls]


_ALLOWED_PARTS = {
    "user": {"text", "tool_result", "image", "document"},
    "assistant": {"text", "thinking", "tool_call", "hosted_tool", "image", "document"},
}


def _problem(message: Message, waiting: list[str], index: int, is_last: bool) -> str | None:
    calls = [call.id for call in message.tool_calls]
    answers = [result.call_id for result in message.tool_results]
    if index == 0 and message.role != "user":
        return "must be the user's"
    if not message.content:
        return "is empty"
    if misplaced := {part.type for part in message.content} - _ALLOWED_PARTS[message.role]:
        return f"has the role {message.role}, and so cannot hold a {min(misplaced)} part"
    if "" in calls or len(set(calls)) < len(calls):
        return "has a tool call whose id is blank or repeated"
    if stray := set(answers).difference(waiting):
        return f"has a result for {min(stray)!r}, which the message before it did not call"
    if len(set(answers)) < len(answers):
        return "has two results for one call"
    if len(answers) < len(waiting) and not (is_last and message.role == "user"):
        return f"lacks a result for the call {min(set(waiting).difference(answers))!r}"
    return None


def _joined(paused: Message, rest: Message) -> Message:
    first, second, origin = paused.intact_origin(), rest.intact_origin(), None
    if first and second and first.author == second.author:
        if isinstance(first.raw, list) and isinstance(second.raw, list):
            whole = {"raw": first.raw + second.raw, "state": first.state | second.state}
            origin = second.model_copy(update={**whole, "checksum": None})
    content = paused.content + rest.content
    return Message(role="assistant", content=content, origin=origin, stop_reason=rest.stop_reason)


def final_text(transcript: Transcript) -> str:
    """The text of the last assistant message, or "" if there is none."""
    return next((m.text for m in reversed(transcript.messages) if m.role == "assistant"), "")
