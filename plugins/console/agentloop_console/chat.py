"""The `chat` command: turn after turn in a terminal."""

import os
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, TextIO

from prompt_toolkit.history import InMemoryHistory

from agentloop.errors import AgentLoopError, ConfigurationError
from agentloop_console import slash_commands
from agentloop_console.failures import error_message
from agentloop_console.inputs import PromptPart, read_prompt
from agentloop_console.keyboard import line_editor
from agentloop_console.live_screen import LiveScreen
from agentloop_console.screen import Screen
from agentloop_console.session import Session, open_session
from agentloop_console.terminal import is_interactive, note, reserved_stdout, say

RECALLED_CONVERSATIONS = 10
MAX_RECALLED_CHARACTERS = 2000


def chat(*, id: str | None, attach: tuple[str, ...], plain: bool, **options: Any) -> None:
    """Talk until the user leaves."""
    if not is_interactive():
        raise ConfigurationError("chat needs a terminal. In a pipe or script, use agentloop run.")
    attachments = read_prompt((), attach, piped=False)
    with reserved_stdout() as out, open_session(id, **options) as session:
        is_plain = plain or os.environ.get("TERM") in ("dumb", "unknown")
        screen = Screen(sys.stderr) if is_plain else LiveScreen()
        slash_commands.describe_model(session)
        note("/help lists the commands and keys. Ctrl-D leaves.")
        if session.has_work():
            note("The last turn did not finish: /continue goes on with it.", fg="yellow")
        _Chat(session, screen, out, attachments).run()
        if session.saved:
            note(f"To come back: {session.command('chat')}")


class _Chat:
    """If stdout is no terminal, `out` also gets each answer."""

    def __init__(
        self, session: Session, screen: Screen, out: TextIO, attachments: list[PromptPart]
    ) -> None:
        self._session, self._screen, self._out = session, screen, out
        self._attachments = attachments
        self._editor = line_editor(history=InMemoryHistory(list(_earlier_prompts(session))))

    def run(self) -> None:
        while True:
            try:
                note("")
                draft, self._screen.draft = self._screen.draft, ""
                self._handle(self._editor.prompt("you> ", default=draft))
            except KeyboardInterrupt:  # at the prompt, or a second one while a turn was stopping
                continue
            except EOFError:
                return
            except AgentLoopError as error:
                note(f"Error: {error_message(error)}", fg="red")

    def _handle(self, line: str) -> None:
        if not slash_commands.is_command(line):
            if line.strip():
                attachments, self._attachments = self._attachments, []
                self._take_turn([*attachments, slash_commands.unescaped(line)])
            return
        name, argument = slash_commands.parse(line)
        if function := slash_commands.COMMANDS[name].function:
            function(self._session, argument)
        elif name == "/exit":
            raise EOFError
        elif self._session.has_work():
            self._take_turn([])
        else:
            note("There is nothing to continue.")

    def _take_turn(self, prompt: list[PromptPart]) -> None:
        turn = self._session.turn(prompt, self._screen, {})
        if turn.result and not self._out.isatty():
            say(turn.result.text, file=self._out)
        turn.print_status()
        if self._session.transcript.inbox:
            note("What you typed is saved, and the model reads it when the turn goes on.")


def _earlier_prompts(session: Session) -> Iterator[str]:
    """History comes from the store, so that deleting a conversation leaves no copy behind."""
    transcripts = [session.transcript]
    if archive := session.archive:
        for each in archive.store.conversations(limit=RECALLED_CONVERSATIONS):
            if each.id != session.id:
                with suppress(AgentLoopError):
                    transcripts.append(archive.store.load(each.id))
    for transcript in reversed(transcripts):
        for message in transcript.messages:
            if message.written_by_user and 0 < len(message.text) <= MAX_RECALLED_CHARACTERS:
                yield message.text
