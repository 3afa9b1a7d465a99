"""A conversation's whole state: its messages, their parts, and the entries that change it."""

from agentloop.transcript._messages import Message, Origin, Prompt, StopReason, Turn, checksum
from agentloop.transcript._parts import (
    Citation,
    DocumentPart,
    HostedToolPart,
    ImagePart,
    Part,
    Source,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)
from agentloop.transcript._transcript import (
    FORMAT_VERSION,
    NEVER_RAN,
    OUTCOME_UNKNOWN,
    Entry,
    ToolStart,
    Transcript,
    final_text,
)

__all__ = [
    "FORMAT_VERSION",
    "NEVER_RAN",
    "OUTCOME_UNKNOWN",
    "Citation",
    "DocumentPart",
    "Entry",
    "HostedToolPart",
    "ImagePart",
    "Message",
    "Origin",
    "Part",
    "Prompt",
    "Source",
    "StopReason",
    "TextPart",
    "ThinkingPart",
    "ToolCallPart",
    "ToolResultPart",
    "ToolStart",
    "Transcript",
    "Turn",
    "checksum",
    "final_text",
]
