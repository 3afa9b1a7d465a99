"""Separates thinking from text, for servers that leave a model's think tags in its reply.

Only a tag that opens the reply counts. The result does not depend on where a stream is cut.
"""

from collections.abc import Iterable

from agentloop.events import Delta, TextDelta, ThinkingDelta
from agentloop.transcript import Part, ThinkingPart

_CLOSERS = {
    "<think>": "</think>",
    "<thinking>": "</thinking>",
    "<thought>": "</thought>",  # Gemini
    "<seed:think>": "</seed:think>",
    "[THINK]": "[/THINK]",  # Mistral
    "\u25c1think\u25b7": "\u25c1/think\u25b7",  # Kimi
}
_LONE_CLOSER = "\n</think>\n"
_MAX_LEADING_SPACE = 64

Deltas = list[TextDelta | ThinkingDelta]


class ThinkTags:
    """Reads one reply's text as it comes.

    Attributes:
        closer: The tag that would end the thinking, while that goes on.
    """

    def __init__(self) -> None:
        self.closer = self._held = ""
        self._decided = self._trimming = False

    def feed(self, piece: str) -> Deltas:
        """Take more text, and give what is now known to be thinking or text."""
        text, self._held = self._held + piece, ""
        if not self._decided:
            text = self._at_start(text)
        deltas: Deltas = []
        if self.closer:
            thought, closed, text = text.partition(self.closer)
            if not closed:
                thought = self._without_start_of_closer(thought)
            deltas += self._trimmed(ThinkingDelta, thought)
            if closed:
                self.closer, self._trimming = "", True
        return deltas + self._trimmed(TextDelta, text)

    def separate(self, deltas: Iterable[Delta], *, ends_text: bool) -> list[Delta]:
        """Feed the text among one event's deltas, and pass the others on."""
        shown: list[Delta] = []
        for delta in deltas:
            shown += self.feed(delta.text) if isinstance(delta, TextDelta) else [delta]
        return [*shown, *self.finish()] if ends_text else shown

    def finish(self) -> Deltas:
        """Give what was held back because it might have become a tag."""
        text, self._held = self._held, ""
        return self._trimmed(ThinkingDelta if self.closer else TextDelta, text)

    def _at_start(self, text: str) -> str:
        start = text[:_MAX_LEADING_SPACE].lstrip() + text[_MAX_LEADING_SPACE:]
        for opener, closer in _CLOSERS.items():
            if start.startswith(opener):
                self.closer, self._decided, self._trimming = closer, True, True
                return start.removeprefix(opener)
            if opener.startswith(start):
                self._held = text
                return ""
        self._decided = True
        return text

    def _without_start_of_closer(self, thought: str) -> str:
        place = thought.rfind(self.closer[0], -len(self.closer))
        if place >= 0 and self.closer.startswith(thought[place:]):
            thought, self._held = thought[:place], thought[place:]
        return thought

    def _trimmed(self, kind: type[TextDelta | ThinkingDelta], text: str) -> Deltas:
        if text := text.lstrip() if self._trimming else text:
            self._trimming = False
            return [kind(text)]
        return []


def split_thinking(text: str, *, cut: bool) -> tuple[str, str]:
    """The thinking and the rest of a whole text. `cut` says that the reply was broken off."""
    tags = ThinkTags()
    deltas = tags.feed(text) + tags.finish()
    if tags.closer and not cut:
        return "", text  # the answer is in there somewhere
    thought = "".join(delta.text for delta in deltas if isinstance(delta, ThinkingDelta))
    rest = "".join(delta.text for delta in deltas if isinstance(delta, TextDelta))
    # Some templates open the tag in the prompt, so that the reply only closes it.
    before, closed, after = text.partition(_LONE_CLOSER)
    if rest == text and closed and "<think>" not in before and "```" not in before:
        return before, after.lstrip()
    return thought, rest


def with_thinking_apart(parts: list[Part], *, cut: bool) -> list[Part]:
    """The parts of a reply, with the thinking in its first text as a part of its own."""
    for place, part in enumerate(parts):
        if part.type == "text":
            thought, text = split_thinking(part.text, cut=cut)
            split: list[Part] = [ThinkingPart(text=thought)] if thought else []
            split += [part.model_copy(update={"text": text})] if text else []
            return [*parts[:place], *split, *parts[place + 1 :]]
    return parts
