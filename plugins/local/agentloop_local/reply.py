"""Splits a model's output, as it comes, into thinking, text and tool calls.

The result does not depend on where the pieces are cut, and the deltas add up to the parts.
"""

import re
from collections.abc import Iterator, Sequence

from agentloop.events import TextDelta, ThinkingDelta
from agentloop.transcript import Part, TextPart, ThinkingPart
from agentloop_local.syntax import Syntax

THINK, END_THINK, PYTHON_TAG = "<think>", "</think>", "<|python_tag|>"

_BARE_CALL = re.compile(r'\{\s*("type"[^,]*,\s*)?"name"\s*:\s*"[^"]*"\s*,\s*"parameters"')

Deltas = Iterator[TextDelta | ThinkingDelta]


class Reply:
    """One reply, while it is being written.

    Args:
        syntax: How calls are written, or None if there are no tools to call.
        stop_sequences: They end the text, but not thinking or a call.
        thinking: Whether the prompt has opened the model's thinking already.

    Attributes:
        stopped: Whether a stop sequence came.
        calling: Whether a call has begun. All that follows is markup.
    """

    def __init__(
        self, syntax: Syntax | None, stop_sequences: Sequence[str] = (), *, thinking: bool = False
    ) -> None:
        self._syntax, self._opener = syntax, syntax.opener if syntax else ""
        self._marks = [mark for mark in (self._opener, *stop_sequences) if mark]
        self._read = self._in_thinking if thinking else self._at_start
        self._held = self._thinking = self._text = ""
        self.stopped = self.calling = self._last = False

    def feed(self, piece: str) -> list[TextDelta | ThinkingDelta]:
        """Take more output, and give what is now known to be thinking or text."""
        self._held += piece
        return [] if self.stopped or self.calling else [d for d in self._read() if d.text]

    def finish(self, *, cut: bool = False) -> list[TextDelta | ThinkingDelta]:
        """Give what was held back, unless the reply was `cut` where a call may have begun."""
        start = self._opener or '{"name"'
        if cut and self._syntax and not self.calling and start.startswith(self._held[: len(start)]):
            self._held = ""
        self._last = True
        return self.feed("")

    def parts(self, max_calls: int | None = None) -> list[Part]:
        """The content of the finished reply."""
        parts: list[Part] = [ThinkingPart(text=self._thinking)] if self._thinking.strip() else []
        parts += [TextPart(text=self._text)] if self._text else []
        if self.calling and self._syntax:
            parts += list(self._syntax.read(self._held))[:max_calls]
        return parts

    def _at_start(self) -> Deltas:
        self._held = self._held.lstrip()
        if self._held.startswith(THINK):
            self._held, self._read = self._held.removeprefix(THINK), self._in_thinking
            yield from self._read()
        elif self._last or not (THINK.startswith(self._held) or PYTHON_TAG.startswith(self._held)):
            self._held = self._held.removeprefix(PYTHON_TAG)
            bare = self._syntax and not self._opener and self._held.startswith("{")
            self._read = self._in_json if bare else self._in_text
            yield from self._read()

    def _in_thinking(self) -> Deltas:
        text, mark = self._take([END_THINK])
        text = text if self._thinking else text.lstrip()
        self._thinking += text
        yield ThinkingDelta(text)
        if mark:
            self._read = self._at_start
            yield from self._read()

    def _in_json(self) -> Deltas:
        """Where calls have no opener, only its fields tell a call from an answer in JSON."""
        self.calling = _BARE_CALL.match(self._held) is not None
        if self._last and not self.calling:
            yield from self._in_text()

    def _in_text(self) -> Deltas:
        text, mark = self._take(self._marks)
        self._text += text
        self.calling = bool(mark) and mark == self._opener
        self.stopped = bool(mark) and not self.calling
        yield TextDelta(text)

    def _take(self, marks: Sequence[str]) -> tuple[str, str]:
        """Remove the held text up to a mark, or up to what may become one. Give it and the mark."""
        held = self._held
        for start in range(len(held)):
            for mark in marks:
                if held.startswith(mark, start):
                    self._held = held[start + len(mark) :]
                    return held[:start], mark
                if not self._last and mark.startswith(held[start : start + len(mark)]):
                    self._held = held[start:]
                    return held[:start], ""
        self._held = ""
        return held, ""
