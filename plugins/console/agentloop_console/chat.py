"""The `chat` command: turn after turn in a terminal."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from prompt_toolkit import PromptSession
from prompt_toolkit.history import InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings

from agentloop.errors import AgentLoopError, ConfigurationError
from agentloop_console.failures import error_message
from agentloop_console.inputs import PromptPart, read_prompt
from agentloop_console.session import Session, open_session
from agentloop_console.terminal import is_interactive, note, one_line, reserved_stdout, say

RECALLED_CONVERSATIONS = 10
MAX_RECALLED = 2000
KEYS = "Alt-Enter adds a line, Ctrl-C stops a turn, /continue takes it up again, Ctrl-D leaves."


def chat(*, id: str | None, attach: tuple[str, ...], **options: Any) -> None:
    """Talk until the user leaves."""
    if not is_interactive():
        raise ConfigurationError("chat needs a terminal. In a pipe or script, use agentloop run.")
    attachments = read_prompt((), attach, piped=False)
    with reserved_stdout() as out, open_session(id, **options) as session:
        client = session.agent.client
        note(f"Talking to {one_line(f'{client.name}:{client.model}')}.\n{KEYS}")
        if session.has_work():
            note("The last turn did not finish: /continue goes on with it.", fg="yellow")
        for line in _lines(session):
            if line.strip() != "/continue":
                _take_turn(session, [*attachments, line], out)
                attachments = []
            elif session.has_work():
                _take_turn(session, [], out)
            else:
                note("There is nothing to continue.")
        if session.saved:
            note(f"To come back: {session.command('chat')}")


def _take_turn(session: Session, prompt: list[PromptPart], out: TextIO) -> None:
    try:
        outcome = session.turn(prompt, out if out.isatty() else sys.stderr, {})
    except KeyboardInterrupt:  # a second one, while the turn was stopping
        return
    except AgentLoopError as error:
        note(f"Error: {error_message(error)}", fg="red")
        return
    if outcome.result and not out.isatty():
        say(outcome.result.text, file=out)
    outcome.print_status()


def _lines(session: Session) -> Iterator[str]:
    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline())
    history = InMemoryHistory(list(_earlier_prompts(session)))
    editor: PromptSession[str] = PromptSession("you> ", history=history, key_bindings=keys)
    while True:
        note("")
        try:
            line = editor.prompt()
        except KeyboardInterrupt:
            continue
        except EOFError:
            return
        if line.strip() in ("/exit", "/quit"):
            return
        if line.strip():
            yield line


def _earlier_prompts(session: Session) -> Iterator[str]:
    """History comes from the store, so that deleting a conversation leaves no copy behind."""
    transcripts = [session.transcript]
    if archive := session.archive:
        for each in archive.store.conversations(limit=RECALLED_CONVERSATIONS):
            with suppress(AgentLoopError):
                transcripts += [archive.store.load(each.id)] if each.id != session.id else []
    for transcript in reversed(transcripts):
        for message in transcript.messages:
            if message.written_by_user and 0 < len(message.text) <= MAX_RECALLED:
                yield message.text
