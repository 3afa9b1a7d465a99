"""Reads lines from the user. Only one reader can have the keyboard at a time."""

import sys
from collections.abc import Awaitable, Callable
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.key_binding import KeyBindings
from prompt_toolkit.output import create_output

from agentloop_console.terminal import one_line

borrowed_readers: list[Callable[[str], Awaitable[str]]] = []
"""While an input line stays open through a run, the function that asks a question in it."""


def line_editor(keys: KeyBindings | None = None, **settings: Any) -> PromptSession[str]:
    """An editor in which Enter sends, and Alt-Enter adds a line."""
    keys = keys or KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    return PromptSession(key_bindings=keys, **settings)


async def read_line(prompt: str) -> str:
    """Ask during a run. Unlike `input`, this stops reading when the call that asked is cancelled.

    Raises:
        EOFError: The user pressed Ctrl-C or Ctrl-D.
    """
    if borrowed_readers:
        return await borrowed_readers[-1](one_line(prompt))
    editor = line_editor(output=create_output(sys.stderr), interrupt_exception=EOFError)
    return await editor.prompt_async(
        one_line(prompt), handle_sigint=False, set_exception_handler=False
    )
