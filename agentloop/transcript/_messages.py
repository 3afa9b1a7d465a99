"""Messages, and the origins that let a provider have its own turns back as it wrote them."""

import zlib
from collections.abc import Sequence
from enum import StrEnum
from typing import Any, Literal, Self

from pydantic import Field, JsonValue, model_validator

from agentloop.errors import TranscriptError
from agentloop.record import Json, Record
from agentloop.transcript._parts import (
    MediaPart,
    Part,
    TextPart,
    ToolCallPart,
    ToolResultPart,
)


class StopReason(StrEnum):
    """Why the model stopped. A reason that no member covers is `UNKNOWN`."""

    END_TURN = "end_turn"
    TOOL_USE = "tool_use"
    MAX_TOKENS = "max_tokens"
    STOP_SEQUENCE = "stop_sequence"
    REFUSAL = "refusal"
    ERROR = "error"
    PAUSED = "paused"
    UNKNOWN = "unknown"


def checksum(content: Sequence[Part]) -> int:
    """Identify content. Defaults are left out, so that a new field changes no stored value."""
    total = 0
    for part in content:
        total = zlib.crc32(part.__pydantic_serializer__.to_json(part, exclude_defaults=True), total)
    return total


class Origin(Record):
    """An assistant turn as its API wrote it, replayed to the same provider, API and model.

    Attributes:
        raw: The turn's wire form: a list of items, for the providers that use `agentloop.wire`.
        state: What later requests must echo, such as a container id.
        checksum: Of the content that `raw` stands for. It is filled in for you.
    """

    provider: str
    api: str
    model: str
    raw: Any = Field(repr=False)
    state: Json = Field(default_factory=dict)
    checksum: int | None = None

    @property
    def author(self) -> tuple[str, str, str]:
        """The provider, API and model."""
        return self.provider, self.api, self.model


class Turn(Record):
    """Content, tied to the origin that it came with."""

    content: tuple[Part, ...]
    origin: Origin | None = None

    @model_validator(mode="after")
    def _seal_origin(self) -> Self:
        if self.origin is not None and self.origin.checksum is None:
            sealed = self.origin.model_copy(update={"checksum": checksum(self.content)})
            self.__dict__["origin"] = sealed
        return self

    def without_stale_origin(self) -> Self:
        """This turn, less its origin if that still holds what was edited out of the content."""
        if self.origin is None or self.intact_origin():
            return self
        return self.model_copy(update={"origin": None})

    @property
    def text(self) -> str:
        """The text parts, joined."""
        return "".join([part.text for part in self.content if part.type == "text"])

    @property
    def tool_calls(self) -> list[ToolCallPart]:
        """The calls of local tools, in order."""
        return [part for part in self.content if part.type == "tool_call"]

    @property
    def found_tools(self) -> list[str]:
        """The deferred tools that searches in this turn have found, ours or the provider's."""
        searches = (p for p in self.content if p.type == "tool_result" or p.type == "hosted_tool")
        return [name for part in searches for name in part.found_tools]

    def intact_origin(self) -> Origin | None:
        """The origin, unless the content has been edited since it was made."""
        intact = self.origin is not None and self.origin.checksum == checksum(self.content)
        return self.origin if intact else None


class Message(Turn):
    """One turn.

    Attributes:
        stop_reason: Why the model stopped.
        id: Unique in its conversation. A transcript gives one to each message that has none.
        metadata: Yours. It is stored with the message, and sent to no provider.
        generated: agentloop wrote this user message, as it does to correct a typed answer.
        interrupted: The run was cancelled in the middle of this reply.
    """

    role: Literal["user", "assistant"]
    stop_reason: StopReason | None = None
    id: str | None = None
    metadata: dict[str, JsonValue] = Field(default_factory=dict)
    generated: bool = False
    interrupted: bool = False

    @classmethod
    def from_prompt(
        cls, prompt: "Prompt", *, id: str | None = None, metadata: Json | None = None
    ) -> Self:
        """A user message from text, or from a list of text and media."""
        if isinstance(prompt, cls):
            if not prompt.written_by_user:
                raise TranscriptError("A message that serves as a prompt must be the user's own.")
            id, metadata = id or prompt.id, metadata or prompt.metadata
            prompt = prompt.content  # type: ignore[assignment]
        pieces: Sequence[Any] = prompt if isinstance(prompt, list | tuple) else [prompt]
        if not all(isinstance(p, str | TextPart | MediaPart) for p in pieces):
            raise TranscriptError("A prompt is text, or a list of text and media parts.")
        parts = [TextPart(text=piece) if isinstance(piece, str) else piece for piece in pieces]
        if not any(part.type != "text" or part.text.strip() for part in parts):
            raise TranscriptError("The prompt is empty.")
        return cls(role="user", content=tuple(parts), id=id, metadata=metadata or {})

    @property
    def written_by_user(self) -> bool:
        """Whether this is a prompt, and neither tool results nor words of ours."""
        return self.role == "user" and not (self.generated or self.tool_results)

    @property
    def tool_results(self) -> list[ToolResultPart]:
        """The results in this message, in order."""
        return [part for part in self.content if part.type == "tool_result"]


Prompt = str | Sequence[str | TextPart | MediaPart] | Message
"""What a user says: text, a list of text and media, or a message with its own id and metadata."""


def joined(paused: Message, rest: Message) -> Message:
    """A paused turn and its continuation, as one message."""
    first, second, origin = paused.intact_origin(), rest.intact_origin(), None
    if first and second and first.author == second.author:
        if isinstance(first.raw, list) and isinstance(second.raw, list):
            whole = {"raw": first.raw + second.raw, "state": first.state | second.state}
            origin = second.model_copy(update={**whole, "checksum": None})
    content = paused.content + rest.content
    return Message.model_validate(
        vars(rest) | {"id": paused.id, "content": content, "origin": origin}
    )


def from_version_1(message: Message) -> Message:
    """Version 1 stored our corrections as the user's words. Only their text tells them apart."""
    if message.role == "user" and message.text.startswith("That answer does not fit the schema:"):
        return message.model_copy(update={"generated": True})
    return message
