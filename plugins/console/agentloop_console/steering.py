"""The input line that stays open under a run, so that the user can steer it or stop it.

The run keeps the main thread, where signals arrive. The line has a thread of its own.
"""

import asyncio
import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from threading import Event, Thread
from typing import Any, TextIO, cast

from prompt_toolkit.filters import is_searching
from prompt_toolkit.formatted_text import StyleAndTextTuples
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.patch_stdout import StdoutProxy

from agentloop.errors import AgentLoopError, Blocked
from agentloop.run_streams import RunStream
from agentloop.transcript import Message
from agentloop_console import keyboard
from agentloop_console.failures import error_message
from agentloop_console.slash_commands import is_command, unescaped
from agentloop_console.terminal import note, one_line

REDRAW_SECONDS = 0.05
FAINT = "fg:ansibrightblack"


class SteeringLine:
    """The input line of one run.

    Args:
        stream: The run.
        above: Gives the text that stands over the line.
        set_status: Shows a message over the line until the run has read it.

    Attributes:
        unsent: Afterwards, what the user typed and the run did not get.
    """

    def __init__(
        self,
        stream: RunStream[Any],
        above: Callable[[], StyleAndTextTuples],
        set_status: Callable[[str, str | None], None],
    ) -> None:
        self._stream, self._above, self._set_status = stream, above, set_status
        self.unsent: list[str] = []
        self._question: tuple[str, Future[str]] | None = None
        self._is_stopping = False
        # Sending waits for the guards and the store. One worker keeps the messages in order.
        self._sender = ThreadPoolExecutor(1)
        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(self._on_enter)
        keys.add("c-c")(self._on_interrupt)
        keys.add("c-d")(self._on_delete)
        self._editor = keyboard.line_editor(
            keys, message=self._message, placeholder=self._hint, erase_when_done=True
        )
        self._editor.app.min_redraw_interval = REDRAW_SECONDS

    def redraw(self) -> None:
        """Show what has changed. Any thread may call this."""
        self._editor.app.invalidate()

    @contextmanager
    def opened(self, draft: str) -> Iterator[None]:
        """Show the line, with `draft` in it. Meanwhile, what Python prints goes above it."""
        is_ready = Event()
        thread = Thread(target=self._read, args=(draft, is_ready), daemon=True)
        thread.start()
        is_ready.wait()
        with ExitStack() as stack:
            stack.callback(self._close, thread)
            proxy = cast(TextIO, stack.enter_context(StdoutProxy(REDRAW_SECONDS, raw=True)))
            stack.callback(proxy.flush)
            stack.enter_context(redirect_stdout(proxy))
            stack.enter_context(redirect_stderr(proxy))
            keyboard.borrowed_readers.append(self._ask)
            stack.callback(keyboard.borrowed_readers.pop)
            yield

    def _read(self, draft: str, is_ready: Event) -> None:
        try:
            typed = self._editor.prompt(
                default=draft,
                pre_run=is_ready.set,
                handle_sigint=False,
                set_exception_handler=False,
            )
            self._sender.submit(self.unsent.append, typed)
        except EOFError:  # the terminal has gone
            self._stream.cancel()
        finally:
            is_ready.set()

    def _close(self, thread: Thread) -> None:
        app = self._editor.app

        def leave() -> None:
            if app.is_running and not app.is_done:
                app.exit(result=self._editor.default_buffer.text)

        if loop := app.loop:
            loop.call_soon_threadsafe(leave)
        thread.join()
        self._sender.shutdown()

    def _message(self) -> StyleAndTextTuples:
        question = self._question
        return [*self._above(), ("bold", question[0] if question else "steer> ")]

    def _hint(self) -> StyleAndTextTuples:
        hint = "stopping" if self._is_stopping else "type to steer, or Ctrl-C to stop"
        return [] if self._question else [(FAINT, hint)]

    def _on_enter(self, event: KeyPressEvent) -> None:
        text = event.current_buffer.text
        if self._answer(text):
            event.current_buffer.reset()
        elif is_command(text):
            note("A command must wait for the end of the turn.", fg="yellow")
        elif text.strip():
            event.current_buffer.reset()
            message = Message.from_prompt(unescaped(text), id=os.urandom(12).hex())
            self._set_status(message.id or "", f"not read yet: {one_line(text, 200)}")
            self._sender.submit(self._send, message, text)

    def _send(self, message: Message, typed: str) -> None:
        try:
            self._stream.send(message)
        except AgentLoopError as error:
            self._set_status(message.id or "", None)
            if isinstance(error, Blocked):
                note(f"Error: {error_message(error)}", fg="red")
            else:
                note("The run did not get your message. It is back in the input line.", fg="yellow")
                self.unsent.append(typed)

    def _on_interrupt(self, event: KeyPressEvent) -> None:
        if self._answer(None):
            event.current_buffer.reset()
        elif self._is_stopping:  # a hook that blocks cannot hear a cancel
            os.kill(os.getpid(), signal.SIGINT)
        else:
            self._is_stopping = True
            self._stream.cancel()

    def _on_delete(self, event: KeyPressEvent) -> None:
        if not self._answer(None):
            event.current_buffer.delete()

    async def _ask(self, prompt: str) -> str:
        """Put a question in the line. What the user was typing is no answer, and is set aside."""
        answer: Future[str] = Future()

        def show() -> None:
            self.unsent.append(self._editor.default_buffer.text)
            self._editor.default_buffer.reset()
            self._question = prompt, answer
            self.redraw()

        if (loop := self._editor.app.loop) is None:
            raise EOFError
        loop.call_soon_threadsafe(show)
        try:
            return await asyncio.wrap_future(answer)
        except asyncio.CancelledError:
            self._question = None
            self.redraw()
            raise

    def _answer(self, text: str | None) -> bool:
        """Answer the open question, or with None refuse to. Returns whether there was one."""
        question, self._question = self._question, None
        if question is None:
            return False
        prompt, answer = question
        note(one_line(prompt + (text or "")))
        with suppress(InvalidStateError):  # its call has timed out
            if text is None:
                answer.set_exception(EOFError())
            else:
                answer.set_result(text)
        return True
