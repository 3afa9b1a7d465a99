"""Opens and ends the spans of each run.

A span is made current only inside a tool's own thread or task. Anywhere else it would leak into
the code that reads a stream, so parents are given explicitly.
"""

import time
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field

from opentelemetry import metrics, trace

from agentloop import hookimpl
from agentloop.eventlog import Disclosure, Redact, last_attempt
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse
from agentloop.summary import UNKNOWN_TOOL, ConversationSummary
from agentloop.summary import ConversationContext as Context
from agentloop.transcript import ToolCallPart, ToolResultPart
from agentloop_otel import attributes
from agentloop_otel.attributes import Attributes
from agentloop_otel.instruments import Instruments


@dataclass
class _Operation:
    """An open span, with the labels under which its duration is counted."""

    span: trace.Span
    labels: Attributes
    began: float = field(default_factory=time.monotonic)

    def set(self, facts: Attributes) -> None:
        self.span.set_attributes(attributes.known(facts))

    def note(self, event: str, facts: Attributes) -> None:
        self.span.add_event(event, attributes.known(facts))


@dataclass
class _Run:
    context: Context  # held so that no other object gets its id
    whole: _Operation
    chat: _Operation | None = None
    tools: dict[str, _Operation] = field(default_factory=dict)


class OpenTelemetry:
    """Reports runs, model calls and tool calls. One serves any number of agents and threads.

    Args:
        tracer_provider: By default, the global one.
        meter_provider: By default, the global one.
        redact: Export content too, each text as this function returns it.
    """

    def __init__(
        self,
        *,
        tracer_provider: trace.TracerProvider | None = None,
        meter_provider: metrics.MeterProvider | None = None,
        redact: Redact | None = None,
    ) -> None:
        self._tracer = trace.get_tracer("agentloop", tracer_provider=tracer_provider)
        meter = metrics.get_meter("agentloop", meter_provider=meter_provider)
        self._instruments, self._show = Instruments(meter), Disclosure(redact).show
        # By the identity of the context, because two runs can have equal ones.
        self._runs: dict[int, _Run] = {}

    def _run(self, context: Context) -> _Run:
        """Any event may be a run's first here, since a run can move between workers."""
        if id(context) not in self._runs:
            whole = self._begin("invoke_agent", context.agent_name, context, {})
            whole.set({"agentloop.correlation_id": context.correlation_id})
            whole.set({"agentloop.parent_id": context.parent_id})
            self._runs[id(context)] = _Run(context, whole)
        return self._runs[id(context)]

    def _begin(
        self, operation: str, subject: str | None, context: Context, labels: Attributes
    ) -> _Operation:
        run = self._runs.get(id(context))
        labels = attributes.labels(context) | labels | {"gen_ai.operation.name": operation}
        labels = attributes.known(labels)
        span = self._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            trace.set_span_in_context(run.whole.span) if run else None,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            labels | {"gen_ai.conversation.id": context.conversation_id},
        )
        return _Operation(span, labels)

    def _end(self, operation: _Operation, error_type: str | None = None) -> None:
        if error_type:
            operation.labels["error.type"] = error_type
            operation.span.set_status(trace.StatusCode.ERROR)
        operation.set(operation.labels)
        operation.span.end()
        self._instruments.count_duration(time.monotonic() - operation.began, operation.labels)

    def _begin_tool(self, call: ToolCallPart, name: str, context: Context) -> _Operation:
        tool = self._begin("execute_tool", name, context, {"gen_ai.tool.name": name})
        tool.set({"gen_ai.tool.call.id": call.id, "gen_ai.tool.call.arguments": self._show(call)})
        return tool

    @hookimpl
    def on_conversation_start(self, context: Context) -> None:
        """Open the run's span, under the caller's."""
        self._run(context)

    @hookimpl
    def on_request(self, request: ModelRequest, context: Context) -> None:
        """Open a span for the call, with all of its attempts."""
        run = self._run(context)
        chat = run.chat = self._begin("chat", context.model, context, {})
        chat.set(attributes.of_request(request))
        newest = request.messages[-1]
        sent = attributes.as_messages(self._show(newest.content), role=newest.role)
        system = attributes.as_instructions(self._show(request.system))
        chat.set({"gen_ai.input.messages": sent, "gen_ai.system_instructions": system})

    @hookimpl
    def on_retry(self, attempt: AttemptRecord, error: Exception, context: Context) -> None:
        """Add an event to the call's span."""
        if chat := self._run(context).chat:
            facts = attributes.of_attempt(attempt) | {"error.message": self._show(error)}
            chat.note("agentloop.retry", facts | {"agentloop.wait_seconds": attempt.wait_seconds})

    @hookimpl
    def on_response(
        self,
        response: ModelResponse,
        discarded: bool,
        estimated_cost_usd: float | None,
        context: Context,
    ) -> None:
        """End the call's span."""
        run, reason = self._run(context), response.stop_reason.value
        if (chat := run.chat) is None:
            return
        # After a fallback, the reply comes from another provider than the one first asked.
        chat.labels["gen_ai.provider.name"] = response.provider or context.provider
        chat.labels["gen_ai.response.model"] = response.model or context.model
        parts = self._show(response.content)
        said = attributes.as_messages(parts, role="assistant", finish_reason=reason)
        chat.set(attributes.of_response(response) | {"gen_ai.output.messages": said})
        chat.set({"agentloop.estimated_cost_usd": estimated_cost_usd})
        chat.set({"agentloop.discarded": discarded})
        self._instruments.count_usage(response.usage, estimated_cost_usd, chat.labels)
        run.chat = None
        self._end(chat, "ProviderError" if reason == "error" else None)

    @hookimpl
    def on_model_error(self, error: Exception, context: Context) -> None:
        """End the call's span as failed."""
        run = self._run(context)
        if chat := run.chat:
            last = last_attempt(error)
            chat.set(attributes.of_attempt(last) | {"error.message": self._show(error)})
            run.chat = None
            self._end(chat, last.error_type)

    @hookimpl
    def on_tool_start(self, call: ToolCallPart, context: Context) -> None:
        """Open the tool's span."""
        run = self._run(context)
        run.tools[call.id] = self._begin_tool(call, call.tool_name, context)

    @hookimpl
    def around_tool(self, call: ToolCallPart, context: Context) -> AbstractContextManager[object]:
        """Make the tool's span current. A thread may get here after its run has ended."""
        run = self._runs.get(id(context))
        tool = run.tools.get(call.id) if run else None
        return trace.use_span(tool.span) if tool else nullcontext()

    @hookimpl
    def on_tool_end(
        self, call: ToolCallPart, result: ToolResultPart, known: bool, context: Context
    ) -> None:
        """End the tool's span. A call that was turned down gets an empty one."""
        started = self._run(context).tools.pop(call.id, None)
        tool = started or self._begin_tool(call, call.tool_name if known else UNKNOWN_TOOL, context)
        tool.set({"gen_ai.tool.call.result": self._show(result.content)})
        self._end(tool, ("tool_error" if started else "not_run") if result.is_error else None)

    @hookimpl
    def on_stall(self, tool_name: str, count: int, context: Context) -> None:
        """Add an event to the run's span, and count it."""
        whole, tool = self._run(context).whole, {"gen_ai.tool.name": tool_name}
        whole.note("agentloop.stall", tool | {"agentloop.count": count})
        self._instruments.stalls.add(1, whole.labels | tool)

    @hookimpl
    def on_budget_warning(self, kind: str, used: float, limit: float, context: Context) -> None:
        """Add an event to the run's span."""
        facts = {"agentloop.budget": kind, "agentloop.used": used, "agentloop.limit": limit}
        self._run(context).whole.note("agentloop.budget_warning", facts)

    @hookimpl
    def on_conversation_end(self, summary: ConversationSummary, context: Context) -> None:
        """End every span that is still open, and forget the run."""
        run, status = self._run(context), summary.status
        del self._runs[id(context)]
        for unfinished in filter(None, (run.chat, *run.tools.values())):
            self._end(unfinished, "interrupted")
        run.whole.set(attributes.of_summary(summary))
        failed = not (status.succeeded or status in ("awaiting_approval", "cancelled"))
        self._end(run.whole, summary.error_type if failed else None)
        self._instruments.count_run(summary)
