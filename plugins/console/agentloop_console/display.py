"""Shows a run as it happens: the model's text on a terminal, and all other activity on stderr."""

import json
from typing import TextIO

from agentloop import events
from agentloop.provider import ModelResponse
from agentloop.transcript import ToolCallPart
from agentloop_console.figures import duration
from agentloop_console.terminal import note, one_line, say
from agentloop_console.waiting import WaitingCall

WIDTH = 160


def call_text(call: ToolCallPart) -> str:
    """A call with all its arguments, on one line."""
    values = [f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items()]
    return one_line(f"{call.tool_name}({call.unparsed or ', '.join(values)})")


def waiting_text(waiting: WaitingCall) -> str:
    """A waiting call, after the sub-agents that it comes from."""
    return " > ".join([*map(one_line, waiting.within), call_text(waiting.call)])


class Display:
    """Streams text to `screen`. With None it shows no answer: a pipe cannot take text back."""

    def __init__(self, screen: TextIO | None) -> None:
        self._screen = screen
        self._last = ""
        self._running: dict[str, str] = {}

    def show(self, event: events.Event) -> None:
        """Show one event."""
        if isinstance(event, events.TextDelta):
            self._write(event.text)
            return
        if isinstance(event, events.ThinkingDelta):
            return
        shown = self._end_line()
        match event:
            case events.DeltasDiscarded() if shown:
                note("The reply above was cut short, and is discarded.", fg="yellow")
            case events.RetryScheduled(attempt, error):
                wait = duration(attempt.wait_seconds)
                note(f"Trying again in {wait}: {one_line(str(error), WIDTH)}", fg="yellow")
            case events.ResponseReceived(response, discarded=False):
                self._describe(response)
            case events.ToolStarted(call):
                self._running[call.id] = call.tool_name
                note(f"> {one_line(call_text(call), WIDTH)}", fg="cyan")
            case events.ToolFinished(call, result, seconds):
                self._running.pop(call.id, None)
                outcome = "failed" if result.is_error else duration(seconds)
                line = one_line(f"< {call.tool_name} ({outcome}): {result.content}", WIDTH)
                note(line, **{"fg": "yellow"} if result.is_error else {})

    def stop(self, error: BaseException) -> None:
        """Tidy up after a run that ended early."""
        if not self._end_line() and isinstance(error, KeyboardInterrupt):
            note("")  # the terminal has echoed ^C
        for name in self._running.values():
            note(f"< {name} was interrupted. It may be running, or have taken effect.", fg="yellow")

    def _end_line(self) -> bool:
        """End the text under way, and say whether there was any."""
        last, self._last = self._last, ""
        if last and last != "\n":
            say(file=self._screen)
        return bool(last)

    def _write(self, text: str) -> None:
        if self._screen and text:
            # A CR waits for the next piece, which may start with its LF.
            text = f"\r{text}" if self._last == "\r" else text
            self._last = text[-1]
            say(text.removesuffix("\r"), file=self._screen, nl=False)

    def _describe(self, response: ModelResponse) -> None:
        if not self._screen and response.tool_calls and response.text.strip():
            note(response.text.strip())
        for part in response.content:
            if part.type == "hosted_tool":
                call = ToolCallPart(id=part.id, tool_name=part.kind, arguments=part.arguments)
                note(f"> {one_line(call_text(call), WIDTH)} at the provider", fg="cyan")
        cited = [c.url for part in response.content if part.type == "text" for c in part.citations]
        for url in dict.fromkeys(filter(None, cited)):
            note(f"Source: {one_line(url)}")
