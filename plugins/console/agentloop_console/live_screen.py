"""The screen of `chat`: finished Markdown scrolls up, and what is under way stays at the bottom."""

import shutil
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from prompt_toolkit.formatted_text import StyleAndTextTuples

from agentloop.run_streams import RunStream
from agentloop_console import markdown
from agentloop_console.screen import Screen
from agentloop_console.steering import FAINT, SteeringLine
from agentloop_console.terminal import plain

PREVIEW_LINES = 8
PREVIEW_CHARACTERS = 2000
STATUS_LINES = 8


class LiveScreen(Screen):
    """It needs a terminal that can move its cursor."""

    def __init__(self) -> None:
        super().__init__(sys.stderr)
        self._blocks, self._preview = markdown.Blocks(), ""
        self._statuses: dict[str, str] = {}
        self._line: SteeringLine | None = None

    @contextmanager
    def during(self, stream: RunStream[Any]) -> Iterator[None]:
        """Keep the input line open."""
        line = self._line = SteeringLine(stream, self._under_way, self.set_status)
        try:
            with line.opened(self.draft):
                yield
        finally:
            self.draft = "\n".join(filter(None, line.unsent))
            self._line = None
            self._statuses.clear()

    def write(self, text: str) -> None:
        """Print the blocks that this piece finishes, and show the rest as it is."""
        self._preview = (self._preview + text)[-PREVIEW_CHARACTERS:]
        for block in self._blocks.add(text):
            self._print(block)
        self._preview = self._preview[max(len(self._preview) - self._blocks.length, 0) :]
        self._redraw()

    def end_text(self) -> None:
        """Print the last block."""
        self._preview = ""
        self._print(self._blocks.finish())

    def show_progress(self, call_id: str, line: str) -> None:
        """Each report takes the place of the one before."""
        self.set_status(call_id, line)

    def set_status(self, key: str, line: str | None) -> None:
        """Show a line above the input line, or with None remove it."""
        if line is None:
            self._statuses.pop(key, None)
        else:
            self._statuses[key] = line
        self._redraw()

    def _print(self, block: str) -> None:
        if block.strip():
            print(f"{markdown.render(block)}\n", file=sys.stderr, flush=True)

    def _redraw(self) -> None:
        if line := self._line:
            line.redraw()

    def _under_way(self) -> StyleAndTextTuples:
        width, height = shutil.get_terminal_size()
        room = max(height // 3, 1)
        text = plain(self._preview.replace("\r", "")).split("\n")
        preview = [row for line in text for row in textwrap.wrap(line, max(width - 1, 1))]
        statuses = list(self._statuses.copy().values())
        return [
            *(("", f"{row}\n") for row in preview[-min(PREVIEW_LINES, room) :]),
            *((FAINT, f"{row[: width - 1]}\n") for row in statuses[-min(STATUS_LINES, room) :]),
        ]
