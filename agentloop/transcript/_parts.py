"""The pieces that messages are made of."""

import mimetypes
from binascii import b2a_base64
from os import PathLike
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from agentloop.errors import ConfigurationError
from agentloop.record import Json, Record, Text, is_unset


class Source(Record):
    """A page or document that a hosted tool found or read."""

    url: Text | None = None
    title: Text | None = None


class Citation(Source):
    """A source for a piece of text. `start` and `end` index that text; None means all of it."""

    quote: Text | None = None
    start: int | None = None
    end: int | None = None


class TextPart(Record):
    """Text from the user or the model."""

    type: Literal["text"] = "text"
    text: Text
    citations: tuple[Citation, ...] = ()


class ThinkingPart(Record):
    """The model's reasoning, as far as it is readable. Signatures stay in the message's origin."""

    type: Literal["thinking"] = "thinking"
    text: Text
    redacted: bool = False


class ToolCallPart(Record):
    """The model asks for a tool. Arguments that were no JSON object are kept as `unparsed`."""

    type: Literal["tool_call"] = "tool_call"
    id: Text
    tool_name: Text
    arguments: Json = Field(default_factory=dict)
    unparsed: Text | None = None

    def with_arguments(self, arguments: Json) -> Self:
        """This call, with other arguments."""
        return self.model_copy(update={"arguments": arguments, "unparsed": None})


class HostedToolPart(Record):
    """One call of a tool that the provider ran itself, with what came of it.

    Attributes:
        found_tools: The deferred tools that a call of the kind "tool_search" has found.
    """

    type: Literal["hosted_tool"] = "hosted_tool"
    kind: Text
    id: Text = ""
    arguments: Json = Field(default_factory=dict)
    output: Text = ""
    sources: tuple[Source, ...] = ()
    is_error: bool = False
    found_tools: tuple[Text, ...] = Field(default=(), exclude_if=is_unset)


class _Media(Record):
    media_type: Text | None = None
    data: str | None = Field(default=None, repr=False, description="The content, in base64.")
    url: Text | None = None
    name: Text | None = None
    file_id: Text | None = Field(default=None, min_length=1, exclude_if=is_unset)
    provider: Text | None = Field(default=None, min_length=1, exclude_if=is_unset)

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if (self.data, self.url, self.file_id).count(None) != 2:
            raise ValueError("give either data or url, or else file_id")
        if (self.file_id is None) != (self.provider is None):
            raise ValueError("file_id goes with provider, which names where the file was uploaded")
        if self.data is not None and not self.media_type:
            raise ValueError("data needs a media_type, such as image/png")
        return self

    @classmethod
    def from_bytes(cls, content: bytes, media_type: str, name: str | None = None) -> Self:
        """Hold `content` in the transcript."""
        data = b2a_base64(content, newline=False).decode()
        return cls(media_type=media_type, data=data, name=name)

    @classmethod
    def from_path(cls, path: str | PathLike[str], media_type: str | None = None) -> Self:
        """Read a file. Its media type comes from its name, unless given."""
        file = Path(path)
        media_type = media_type or mimetypes.guess_type(file)[0]
        if media_type is None:
            raise ConfigurationError(f"Cannot tell what kind of file {file} is: pass media_type.")
        return cls.from_bytes(file.read_bytes(), media_type, file.name)

    @classmethod
    def from_upload(cls, provider: str, file_id: str, name: str | None = None) -> Self:
        """Name a file that you have uploaded to a provider, which alone can then read it."""
        return cls(provider=provider.strip().lower(), file_id=file_id, name=name)

    def as_url(self) -> str:
        """The URL, or the content as a data URL."""
        if self.file_id:
            raise ConfigurationError(f"The file {self.file_id} at {self.provider} has no URL.")
        return self.url or f"data:{self.media_type};base64,{self.data}"


class ImagePart(_Media):
    """An image, as base64 `data` with a `media_type`, or as a `url` that the provider fetches."""

    type: Literal["image"] = "image"


class DocumentPart(_Media):
    """A PDF, as base64 `data` with a `media_type`, or as a `url` that the provider fetches."""

    type: Literal["document"] = "document"


class AudioPart(_Media):
    """Sound, as base64 `data` with a `media_type`, or as a `url` that the provider fetches."""

    type: Literal["audio"] = "audio"


class VideoPart(_Media):
    """A video, as base64 `data` with a `media_type`, or as a `url` that the provider fetches."""

    type: Literal["video"] = "video"


MediaPart = ImagePart | DocumentPart | AudioPart | VideoPart
"""Any kind of file, for annotations and for `isinstance`."""

_MEDIA_CLASSES: dict[str, type[MediaPart]] = {
    "image": ImagePart,
    "audio": AudioPart,
    "video": VideoPart,
}


def media_class(media_type: str) -> type[MediaPart]:
    """The class of part for a media type, such as `AudioPart` for `audio/wav`."""
    return _MEDIA_CLASSES.get(media_type.partition("/")[0].lower(), DocumentPart)


Media = Annotated[MediaPart, Field(discriminator="type")]


class ToolResultPart(Record):
    """The answer to one tool call. It stands in the user message that follows the call.

    Attributes:
        found_tools: The deferred tools that a call of `search_tools` has found.
    """

    type: Literal["tool_result"] = "tool_result"
    call_id: Text
    tool_name: Text
    content: Text
    is_error: bool = False
    media: tuple[Media, ...] = ()
    found_tools: tuple[Text, ...] = Field(default=(), exclude_if=is_unset)

    @classmethod
    def failure(cls, call: ToolCallPart, reason: str) -> Self:
        """An error result for `call`."""
        return cls(call_id=call.id, tool_name=call.tool_name, content=reason, is_error=True)


Part = Annotated[
    TextPart | ThinkingPart | ToolCallPart | ToolResultPart | HostedToolPart | MediaPart,
    Field(discriminator="type"),
]
