"""What makes a list of messages one that every provider can continue.

The first message is the user's; results stand in the message right after their calls, one each;
and only the last turn may have calls without results.
"""

from collections.abc import Sequence

from agentloop.errors import TranscriptError
from agentloop.transcript._messages import Message

_MEDIA = ("image", "document", "audio", "video")
_ALLOWED_PARTS = {
    "user": {"text", "tool_result", *_MEDIA},
    "assistant": {"text", "thinking", "tool_call", "hosted_tool", *_MEDIA},
}


def check_messages(messages: Sequence[Message]) -> None:
    """Raise `TranscriptError`, naming the first message that breaks a rule."""
    waiting: list[str] = []
    for index, message in enumerate(messages):
        if problem := _problem(message, waiting, index, index == len(messages) - 1):
            raise TranscriptError(f"Message {index} of the transcript {problem}.")
        waiting = [call.id for call in message.tool_calls]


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
