"""Shows a run as it happens: the model's text on a screen, and all other activity on stderr."""

import json
import shutil
from typing import Any

from agentloop import ApprovalRequired, ConversationResult, events
from agentloop.provider import ModelResponse
from agentloop.transcript import MediaPart, ToolCallPart
from agentloop_console.figures import duration
from agentloop_console.screen import Screen
from agentloop_console.terminal import note, one_line
from agentloop_console.waiting import WaitingCall

MIN_WIDTH, MAX_WIDTH = 40, 160
MODEL_STATUS = "model"

CallPath = tuple[ToolCallPart, ...]
"""The calls whose sub-agents lead to an event, the outermost first."""


def call_text(call: ToolCallPart) -> str:
    """A call with all its arguments, on one line."""
    values = [f"{k}={json.dumps(v, ensure_ascii=False)}" for k, v in call.arguments.items()]
    return one_line(f"{call.tool_name}({call.unparsed or ', '.join(values)})")


def waiting_text(waiting: WaitingCall) -> str:
    """A waiting call, after the sub-agents that it comes from."""
    return " > ".join([*map(one_line, waiting.within), call_text(waiting.call)])


class Display:
    """The events of one run. A sub-agent's are indented, and its text is left to its result."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._has_shown_text = False
        self._running: dict[str, str] = {}

    def show(self, event: events.Event, path: CallPath = ()) -> None:
        """Show one event."""
        match event:
            case events.SubAgentEvent(call, inner):
                self.show(inner, (*path, call))
            case events.ToolStarted() | events.ToolProgress() | events.ToolFinished():
                self._show_tool(event, path)
            case events.HandedOff(agent):
                self._note(path, f"Handed to {agent}.", fg="magenta")
            case events.Compacted(before, after):
                self._note(
                    path, f"Shortened the history from about {before:,} tokens to {after:,}."
                )
            case events.RetryScheduled(attempt, error):
                wait = duration(attempt.wait_seconds)
                self._note(path, f"Trying again in {wait}: {error}", fg="yellow")
            case events.MessageRead(message):
                self._screen.set_status(message.id or "", None)
                self._screen.end_text()
                note(f"you> {message.text}", bold=True)
            case _:
                self._show_activity(event, path)
                if not path:
                    self._show_reply(event)

    def finish(self, result: ConversationResult[Any]) -> None:
        """Show the answer if it came from a tool that ended the run, and so was not streamed."""
        if result.transcript.messages[-1].tool_results:
            self._screen.write(result.text)
        self._screen.end_text()

    def stop(self, error: BaseException) -> None:
        """Tidy up after a run that ended early."""
        self._screen.end_text()
        if isinstance(error, KeyboardInterrupt) and not self._has_shown_text:
            note("")  # the terminal has echoed ^C
        if isinstance(error, ApprovalRequired):
            return  # the calls that are still open are those of sub-agents that wait
        for line in reversed(self._running.values()):
            note(f"{line} was interrupted. It may be running, or have taken effect.", fg="yellow")

    def _note(self, path: CallPath, text: str, **style: Any) -> None:
        self._screen.end_text()
        note(_line(path, text), **style)

    def _show_tool(
        self, event: events.ToolStarted | events.ToolProgress | events.ToolFinished, path: CallPath
    ) -> None:
        call, screen = event.call, self._screen
        if isinstance(event, events.ToolStarted):
            self._running[call.id] = _line(path, f"< {call.tool_name}")
            self._note(path, f"> {call_text(call)}", fg="cyan")
            screen.set_status(call.id, _line(path, f"{call.tool_name} is running"))
        elif isinstance(event, events.ToolProgress):
            if text := _progress_text(event.data):
                screen.show_progress(call.id, _line(path, f"| {call.tool_name}: {text}"))
        else:
            self._running.pop(call.id, None)
            screen.set_status(call.id, None)
            result = event.result
            outcome = "failed" if result.is_error else duration(event.seconds)
            style = {"fg": "yellow"} if result.is_error else {}
            self._note(path, f"< {call.tool_name} ({outcome}): {result.content}", **style)

    def _show_activity(self, event: events.Event, path: CallPath) -> None:
        """Say what a model is doing, in place of the status of the call that it works for."""
        match event:
            case events.RequestPrepared():
                activity = "waiting for the model"
            case events.ThinkingDelta():
                activity = "thinking"
            case events.ToolCallDelta():
                activity = f"writing a call of {event.tool_name}"
            case events.TextDelta():
                activity = "answering" if path else ""
            case events.ResponseReceived() | events.ModelFailed():
                activity = ""
            case _:
                return
        key = path[-1].id if path else MODEL_STATUS
        self._screen.set_status(key, _line(path, activity) if activity else None)

    def _show_reply(self, event: events.Event) -> None:
        match event:
            case events.TextDelta(text):
                self._has_shown_text = self._screen.shows_text
                self._screen.write(text)
            case events.DeltasDiscarded() if self._has_shown_text:
                self._has_shown_text = False
                self._note((), "The reply above was cut short, and is discarded.", fg="yellow")
            case events.RequestPrepared():
                self._has_shown_text = False
            case events.ResponseReceived(response, discarded=False):
                self._screen.end_text()
                self._describe(response)

    def _describe(self, response: ModelResponse) -> None:
        if not self._screen.shows_text and response.tool_calls and response.text.strip():
            note(response.text.strip())
        for part in response.content:
            if part.type == "hosted_tool":
                call = ToolCallPart(id=part.id, tool_name=part.kind, arguments=part.arguments)
                note(f"> {one_line(call_text(call), MAX_WIDTH)} at the provider", fg="cyan")
            elif isinstance(part, MediaPart):
                source = one_line(part.url or part.media_type or "", MAX_WIDTH)
                note(f"The reply has a file that is not shown here: {part.type} ({source}).")
        cited = [c.url for part in response.content if part.type == "text" for c in part.citations]
        for url in dict.fromkeys(filter(None, cited)):
            note(f"Source: {one_line(url)}")


def _line(path: CallPath, text: str) -> str:
    """Sub-agents can work side by side, so each of their lines says whose it is."""
    owner = f"[{path[-1].tool_name}] " if path else ""
    indent = "  " * len(path)
    columns = shutil.get_terminal_size((MAX_WIDTH, 0)).columns
    return indent + one_line(owner + text, max(min(columns, MAX_WIDTH) - len(indent), MIN_WIDTH))


def _progress_text(data: object) -> str:
    """Of several lines of output, the last says where the tool has got to."""
    return str(data).strip().rpartition("\n")[2].rpartition("\r")[2]
