"""The hooks `jsonl` and `logging`, which record each event, and the privacy rule for such hooks.

Without a `redact` function, no prompt, reply, argument, result or error message is recorded.
With one, each passes through it first.
"""

import json
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path
from threading import RLock

from agentloop import errors
from agentloop.hooks import hookimpl
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse
from agentloop.record import Json, well_formed
from agentloop.summary import UNKNOWN_TOOL, ConversationSummary
from agentloop.summary import ConversationContext as Context
from agentloop.transcript import Charge, Message, Part, ToolCallPart, ToolResultPart

Redact = Callable[[str], str]
Content = str | Exception | ToolCallPart | tuple[Part, ...] | None

_IDS = ("conversation_id", "correlation_id", "parent_id", "agent_name")
_LEVELS = {
    **dict.fromkeys(("text_delta", "tool_progress"), logging.DEBUG),
    **dict.fromkeys(("retry", "model_error", "stall", "budget_warning"), logging.WARNING),
}


class Disclosure:
    """The one way by which a conversation's content reaches a log or a trace."""

    def __init__(self, redact: Redact | None) -> None:
        if not (redact is None or callable(redact)):
            raise errors.ConfigurationError(
                "redact must be a function from text to text, such as str."
            )
        self._redact = redact

    def show(self, content: Content) -> str | list[Json] | None:
        """Redacted text, error message, call arguments or parts. None without `redact`."""
        if self._redact is None or content is None:
            return None
        if isinstance(content, tuple):
            return [self._part(part) for part in content]
        if isinstance(content, ToolCallPart):
            content = content.unparsed or json.dumps(content.arguments, ensure_ascii=False)
        try:
            return well_formed(self._redact(str(content)))
        except Exception as error:  # only its class is logged, as its message may quote the text
            errors.logger.error("redact failed with %s.", type(error).__name__)
            return "[redaction failed]"

    def _part(self, part: Part) -> Json:
        """In the shape of OpenTelemetry's GenAI messages. Media is only named."""
        if part.type == "text" or part.type == "thinking":
            kind = "text" if part.type == "text" else "reasoning"
            return {"type": kind, "content": self.show(part.text)}
        if part.type == "tool_call":
            name, arguments = self.show(part.tool_name), self.show(part)
            return {"type": "tool_call", "id": part.id, "name": name, "arguments": arguments}
        if part.type == "tool_result":
            response = self.show(part.content)
            return {"type": "tool_call_response", "id": part.call_id, "response": response}
        return {"type": part.type}


def last_attempt(error: Exception) -> AttemptRecord:
    """The attempt at which a model call gave up with `error`."""
    return AttemptRecord.failure(len(getattr(error, "attempt_log", ())) or 1, error)


def _billed(charge: Charge | None) -> Json:
    fields = {"provider", "model", "usage", "estimated_cost_usd"}
    return charge.model_dump(mode="json", include=fields, exclude_none=True) if charge else {}


class _EventLog(ABC):
    """Makes a record of each event, named after its hook."""

    def __init__(self, redact: Redact | None) -> None:
        self._disclosure = Disclosure(redact)

    @abstractmethod
    def _write(self, record: Json) -> None: ...

    def _log(self, event: str, context: Context, facts: Json, **content: Content) -> None:
        record: Json = {"time": datetime.now(UTC).isoformat(timespec="microseconds")}
        record |= {"event": event, **{name: getattr(context, name) for name in _IDS}, **facts}
        record |= {name: self._disclosure.show(value) for name, value in content.items()}
        self._write({name: value for name, value in record.items() if value is not None})

    @hookimpl
    def on_conversation_start(self, context: Context) -> None:
        self._log("conversation_start", context, vars(context))

    @hookimpl
    def on_request(self, request: ModelRequest, context: Context) -> None:
        facts = {"messages": len(request.messages), "max_tokens": request.max_tokens}
        newest = request.messages[-1].content  # or the log would grow with the square of a run
        self._log("request", context, facts, system=request.system, content=newest)

    @hookimpl
    def on_text_delta(self, text: str, context: Context) -> None:
        # Never the text: `redact` would miss a secret that two deltas share.
        self._log("text_delta", context, {"characters": len(text)})

    @hookimpl
    def on_deltas_discarded(self, context: Context) -> None:
        self._log("deltas_discarded", context, {})

    @hookimpl
    def on_retry(
        self, attempt: AttemptRecord, error: Exception, charge: Charge | None, context: Context
    ) -> None:
        facts = attempt.model_dump(exclude={"ok"}) | _billed(charge)
        self._log("retry", context, facts, message=error)

    @hookimpl
    def on_response(
        self,
        response: ModelResponse,
        discarded: bool,
        estimated_cost_usd: float | None,
        context: Context,
    ) -> None:
        public = {"provider", "model", "stop_reason", "usage", "request_id", "attempts"}
        facts = response.model_dump(mode="json", include=public, exclude_none=True)
        facts |= {"discarded": discarded, "estimated_cost_usd": estimated_cost_usd}
        self._log("response", context, facts, content=response.content)

    @hookimpl
    def on_model_error(self, error: Exception, charge: Charge | None, context: Context) -> None:
        facts = last_attempt(error).model_dump(exclude={"ok", "wait_seconds"}) | _billed(charge)
        self._log("model_error", context, facts, message=error)

    @hookimpl
    def on_tool_start(self, call: ToolCallPart, context: Context) -> None:
        facts = {"tool_name": call.tool_name, "call_id": call.id}
        self._log("tool_start", context, facts, arguments=call)

    @hookimpl
    def on_tool_end(
        self, result: ToolResultPart, seconds: float, known: bool, context: Context
    ) -> None:
        facts: Json = {"tool_name": result.tool_name if known else UNKNOWN_TOOL}
        facts |= {"call_id": result.call_id, "is_error": result.is_error, "seconds": seconds}
        self._log("tool_end", context, facts, result=result.content)

    @hookimpl
    def on_tool_progress(self, call: ToolCallPart, context: Context) -> None:
        # Never the data, for the same reason as with deltas.
        self._log("tool_progress", context, {"tool_name": call.tool_name, "call_id": call.id})

    @hookimpl
    def on_handoff(self, agent: str, previous: str | None, context: Context) -> None:
        self._log("handoff", context, {"agent": agent, "previous": previous})

    @hookimpl
    def on_compaction(self, tokens_before: int, tokens_after: int, context: Context) -> None:
        facts = {"tokens_before": tokens_before, "tokens_after": tokens_after}
        self._log("compaction", context, facts)

    @hookimpl
    def on_message(self, message: Message, context: Context) -> None:
        self._log("message", context, {"message_id": message.id}, content=message.content)

    @hookimpl
    def on_stall(self, tool_name: str, count: int, context: Context) -> None:
        self._log("stall", context, {"tool_name": tool_name, "count": count})

    @hookimpl
    def on_budget_warning(self, kind: str, used: float, limit: float, context: Context) -> None:
        self._log("budget_warning", context, {"kind": kind, "used": used, "limit": limit})

    @hookimpl
    def on_conversation_end(self, summary: ConversationSummary, context: Context) -> None:
        self._log("conversation_end", context, {"summary": summary.model_dump(mode="json")})


@cache
def _file_lock(process_id: int) -> AbstractContextManager[bool]:
    """Re-entrant, because the garbage collector can end a dropped run in the middle of a write."""
    return RLock()


class JsonLinesLog(_EventLog):
    """Appends each event to a file as a line of ASCII JSON. A new file is private to the user."""

    def __init__(
        self,
        path: str | os.PathLike[str] = "agentloop-events.jsonl",
        *,
        redact: Redact | None = None,
    ) -> None:
        super().__init__(redact)
        self.path = Path(path).expanduser().absolute()
        try:
            self._append(b"")
        except OSError as error:
            message = f"The event log {self.path} cannot be written: {error.strerror}."
            raise errors.ConfigurationError(message) from None

    def _write(self, record: Json) -> None:
        self._append(f"{json.dumps(record)}\n".encode())

    def _append(self, line: bytes) -> None:
        # Opened each time, so there is nothing to close and the file can be rotated.
        private = partial(os.open, mode=0o600)
        with _file_lock(os.getpid()), open(self.path, "ab", opener=private) as file:
            file.write(line)


class LoggingLog(_EventLog):
    """Sends each event to a logger, as JSON in the message and as the attribute `agentloop`."""

    def __init__(
        self, logger: logging.Logger | None = None, *, redact: Redact | None = None
    ) -> None:
        super().__init__(redact)
        self._logger = logger or logging.getLogger("agentloop.events")

    def _write(self, record: Json) -> None:
        if self._logger.isEnabledFor(level := _LEVELS.get(record["event"], logging.INFO)):
            self._logger.log(level, "%s", json.dumps(record), extra={"agentloop": record})
