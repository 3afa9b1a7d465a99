"""Where a run is shown. This plain screen only ever adds text, so it suits any terminal or pipe."""

from contextlib import AbstractContextManager, nullcontext
from typing import Any, TextIO

from agentloop.run_streams import RunStream
from agentloop_console.terminal import note, say


class Screen:
    """Streams the model's text to `file`. With None it shows none: a pipe cannot take text back.

    Attributes:
        draft: What the user typed during a run, and has not sent.
    """

    def __init__(self, file: TextIO | None) -> None:
        self._file = file
        self.draft = ""
        self._last_character = ""

    @property
    def shows_text(self) -> bool:
        """Whether the user sees the model's text as it arrives."""
        return self._file is not None

    def during(self, stream: RunStream[Any]) -> AbstractContextManager[None]:
        """Whatever must be on the screen while this run goes on."""
        return nullcontext()

    def write(self, text: str) -> None:
        """Show the next piece of the model's text."""
        if self._file and text:
            # A CR waits for the next piece, which may start with its LF.
            text = f"\r{text}" if self._last_character == "\r" else text
            self._last_character = text[-1]
            say(text.removesuffix("\r"), file=self._file, nl=False)

    def end_text(self) -> None:
        """Finish the text under way, so that a line can follow it."""
        if self._last_character not in ("", "\n"):
            say(file=self._file)
        self._last_character = ""

    def show_progress(self, call_id: str, line: str) -> None:
        """Show what a tool has reported."""
        self.end_text()
        note(line)

    def set_status(self, key: str, line: str | None) -> None:
        """Show a line until it is replaced, or removed with None, if this screen can do that."""
