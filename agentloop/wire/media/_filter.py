"""Chooses the media that a request holds.

The choice depends only on the messages and the rules, so any process makes the same one. Within
a run each message is read once, and stays the same object until one of its files is left out.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from operator import is_

from pydantic_core import to_json

from agentloop.errors import ConfigurationError
from agentloop.transcript import MediaPart, Message, Part, ToolResultPart
from agentloop.wire.media._file import MediaFile, inspect
from agentloop.wire.media._rules import MediaRules, reason_to_refuse

# The rest of a request's bytes is kept for the system prompt and the tools.
_SHARE_FOR_MESSAGES = 0.95
_NO_ROOM = "the request has no room for it. Get it again if you need it"


@dataclass(eq=False)
class Attachment:
    """A file in the conversation, with the indexes of its message and its part."""

    file: MediaFile
    message: int
    part: int
    from_tool: bool
    left_out: str | None = None


class MediaFilter:
    """Filters the messages of one run.

    Args:
        declared: The codec's rules, by which a user's own media is refused.
        rules: The same, with what refusals have taught.
        refused: The keys of files that the server has refused.

    Attributes:
        sent: The files that the latest request holds, oldest first.
    """

    def __init__(self, declared: MediaRules, rules: MediaRules, refused: tuple[int, ...]) -> None:
        self._declared, self._rules, self._refused = declared, rules, frozenset(refused)
        self._reset()

    def _reset(self) -> None:
        self.sent: list[Attachment] = []
        self._seen: tuple[Message, ...] = ()
        self._messages: list[Message] = []
        self._originals: dict[int, Message] = {}
        self._files: dict[int, list[Attachment]] = {}
        self._measured = self._text_bytes = self._media_bytes = 0

    def apply(self, messages: tuple[Message, ...]) -> tuple[Message, ...]:
        """The messages to send: the very tuple given, if it holds no media."""
        if len(messages) < len(self._seen) or not all(map(is_, self._seen, messages)):
            self._reset()
        try:
            for message in messages[len(self._seen) :]:
                self._add(message)
        except BaseException:
            self._reset()
            raise
        self._seen = messages
        return tuple(self._messages) if self._files else messages

    def request_bytes(self) -> int:
        """About how large the messages are. Text is measured only when this is first asked."""
        for message in self._messages[self._measured :]:
            if message.origin:
                self._text_bytes += len(to_json(message.origin.raw, fallback=str))
                continue
            for part in message.content:
                if not isinstance(part, MediaPart):
                    self._text_bytes += len(part.model_dump_json(exclude={"media"}).encode())
        self._measured = len(self._messages)
        return self._text_bytes + self._media_bytes

    def _add(self, message: Message) -> None:
        index = len(self._messages)
        self._messages.append(message)
        files: list[Attachment] = []
        for place, part in enumerate(message.content if message.role == "user" else ()):
            if part.type == "tool_result":
                files += [Attachment(inspect(each), index, place, True) for each in part.media]
            elif isinstance(part, MediaPart):
                files.append(Attachment(inspect(part), index, place, False))
        if files:
            self._files[index], self._originals[index] = files, message
            for attachment in files:
                self._admit(attachment)
            self._rewrite(index)
        if self.sent:
            before = list(self.sent)
            self._make_room(index)
            for changed in {attachment.message for attachment in before if attachment.left_out}:
                self._rewrite(changed)

    def _admit(self, attachment: Attachment) -> None:
        file = attachment.file
        if attachment.from_tool:
            refused = "the provider refused it" if file.key in self._refused else None
            attachment.left_out = reason_to_refuse(file, self._rules) or refused
        elif reason := reason_to_refuse(file, self._declared):
            raise ConfigurationError(
                f"The {_label(file)} in message {attachment.message + 1} cannot be sent: {reason}. "
                "Replace it, or send its content as text."
            )
        if not attachment.left_out:
            self.sent.append(attachment)
            self._media_bytes += file.size

    def _make_room(self, newest: int) -> None:
        rules = self._rules
        max_files, (many, max_side) = rules.max_files, rules.many_images
        if len(self.sent) > many:
            large = [each for each in self.sent if max(each.file.sides, default=0) > max_side]
            if any(each.message == newest or not each.from_tool for each in large):
                max_files = min(max_files, many)
            else:
                for each in large:
                    self._leave_out(each)
        if rules.max_request_bytes < math.inf:
            limit = rules.max_request_bytes * _SHARE_FOR_MESSAGES
            self._shrink(self.request_bytes, limit, newest)
        self._shrink(lambda: len(self.sent), max_files, newest)

    def _shrink(self, measure: Callable[[], int], limit: float, newest: int) -> None:
        """Go down to half the limit. The model has yet to see the newest files: they only fit."""
        if measure() > limit:
            for attachment in [each for each in self.sent if each.from_tool]:
                if measure() <= (limit if attachment.message == newest else limit / 2):
                    break
                self._leave_out(attachment)

    def _leave_out(self, attachment: Attachment) -> None:
        attachment.left_out = _NO_ROOM
        self.sent.remove(attachment)
        self._media_bytes -= attachment.file.size

    def _rewrite(self, index: int) -> None:
        message = self._originals[index]
        parts: list[Part] = list(message.content)
        by_part: dict[int, list[Attachment]] = {}
        for attachment in self._files[index]:
            by_part.setdefault(attachment.part, []).append(attachment)
        for place, files in by_part.items():
            part = parts[place]
            parts[place] = _noted(part, files) if part.type == "tool_result" else files[0].file.part
        self._messages[index] = message.model_copy(update={"content": tuple(parts)})


def _noted(result: ToolResultPart, files: list[Attachment]) -> ToolResultPart:
    notes = [f"[The {_label(f.file)} is not shown: {f.left_out}.]" for f in files if f.left_out]
    content = "\n".join(filter(None, (result.content, *notes)))
    media = tuple(attachment.file.part for attachment in files if not attachment.left_out)
    return result.model_copy(update={"content": content, "media": media})


def _label(file: MediaFile) -> str:
    part = file.part
    name = part.name or (None if file.damaged else part.url or part.file_id)
    return f"{part.type} {name[:200]!r}" if name else part.type
