"""Opens and ends the spans of each run.

A span is made current only inside a tool's own thread or task. Anywhere else it would leak into
the code that reads a stream, so parents are given explicitly.
"""

import time
from collections.abc import Collection
from contextlib import AbstractContextManager, nullcontext

from opentelemetry import metrics, trace

from agentloop import hookimpl
from agentloop.eventlog import Disclosure, Redact, last_attempt
from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse, Usage, sum_reported
from agentloop.summary import UNKNOWN_TOOL, ConversationSummary
from agentloop.summary import ConversationContext as Context
from agentloop.transcript import Charge, Message, ToolCallPart, ToolResultPart
from agentloop_otel import attributes
from agentloop_otel.attributes import Attributes
from agentloop_otel.instruments import Instruments
from agentloop_otel.spans import OpenSpan, RunSpans

MAX_PROGRESS_EVENTS = 100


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
        self._runs: dict[int, RunSpans] = {}

    def _run(self, context: Context) -> RunSpans:
        """Any event may be a run's first here, since a run can move between workers."""
        if id(context) not in self._runs:
            labels = attributes.labels(context)
            root = self._begin("invoke_agent", context.agent_name, context, labels)
            root.set({"agentloop.correlation_id": context.correlation_id})
            root.set({"agentloop.parent_id": context.parent_id})
            self._runs[id(context)] = RunSpans(context, root, labels)
        return self._runs[id(context)]

    def _begin(
        self, operation: str, subject: str | None, context: Context, labels: Attributes
    ) -> OpenSpan:
        run = self._runs.get(id(context))
        labels = attributes.known(labels | {"gen_ai.operation.name": operation})
        span = self._tracer.start_span(
            f"{operation} {subject}" if subject else operation,
            trace.set_span_in_context(run.root.span) if run else None,
            trace.SpanKind.CLIENT if operation == "chat" else trace.SpanKind.INTERNAL,
            labels | {"gen_ai.conversation.id": context.conversation_id},
        )
        return OpenSpan(span, labels)

    def _end(
        self, ending: OpenSpan, error_type: str | None = None, *, at: float | None = None
    ) -> None:
        """End a span now, or as of the monotonic time `at`."""
        if error_type:
            ending.labels["error.type"] = error_type
            ending.span.set_status(trace.StatusCode.ERROR)
        ending.set(ending.labels | {"agentloop.progress_reports": ending.progress_reports or None})
        now = time.monotonic()
        ending.span.end(None if at is None else time.time_ns() - int((now - at) * 1e9))
        self._instruments.count_duration((at or now) - ending.began, ending.labels)

    def _begin_tool(self, run: RunSpans, call: ToolCallPart, name: str) -> OpenSpan:
        tool = self._begin(
            "execute_tool", name, run.context, run.labels | {"gen_ai.tool.name": name}
        )
        tool.set({"gen_ai.tool.call.id": call.id, "gen_ai.tool.call.arguments": self._show(call)})
        return tool

    def _tool_span(self, run: RunSpans, call: ToolCallPart) -> OpenSpan:
        """A call that starts while its reply is arriving runs before `on_tool_start`."""
        with run.lock:
            if call.id not in run.tools:
                run.tools[call.id] = self._begin_tool(run, call, call.tool_name)
            return run.tools[call.id]

    def _end_tools(self, run: RunSpans, outcome: str, keep: Collection[str] = ()) -> None:
        """End the spans of calls that get no result: they were paused, dropped or interrupted."""
        with run.lock:
            ending = [run.tools.pop(call_id) for call_id in list(run.tools) if call_id not in keep]
        for tool in ending:
            tool.set({"agentloop.outcome": outcome})
            self._end(tool, outcome if outcome == "interrupted" else None, at=tool.returned)

    def _count(
        self, run: RunSpans, usage: Usage, estimate: float | None, labels: Attributes
    ) -> None:
        """Count an attempt's usage in the metrics, and on the span of its model call."""
        self._instruments.count_usage(usage, estimate, attributes.known(labels))
        run.counted += usage
        run.counted_estimate_usd += estimate or 0.0
        if chat := run.chat:
            chat.usage += usage
            chat.estimate_usd = sum_reported([chat.estimate_usd, estimate])
            chat.set(attributes.of_usage(chat.usage))
            chat.set({"agentloop.estimated_cost_usd": chat.estimate_usd})

    def _count_failure(self, run: RunSpans, charge: Charge | None) -> None:
        self._end_tools(run, "dropped")
        if charge:
            labels = _chat_labels(run) | attributes.of_author(charge.provider, charge.model)
            self._count(run, charge.usage, charge.estimated_cost_usd, labels)

    @hookimpl
    def on_conversation_start(self, context: Context) -> None:
        """Open the run's span, under the caller's."""
        self._run(context).saw_start = True

    @hookimpl
    def on_request(self, request: ModelRequest, context: Context) -> None:
        """Open a span for the call, with all of its attempts."""
        run = self._run(context)
        model = run.labels.get("gen_ai.request.model")
        chat = run.chat = self._begin("chat", model, context, run.labels)
        chat.set(attributes.of_request(request))
        newest = request.messages[-1]
        sent = attributes.as_messages(self._show(newest.content), role=newest.role)
        system = attributes.as_instructions(self._show(request.system))
        chat.set({"gen_ai.input.messages": sent, "gen_ai.system_instructions": system})

    @hookimpl
    def on_retry(
        self, attempt: AttemptRecord, error: Exception, charge: Charge | None, context: Context
    ) -> None:
        """Count what the attempt used, and add an event to the call's span."""
        run = self._run(context)
        self._count_failure(run, charge)
        if run.chat:
            facts = attributes.of_attempt(attempt) | {"error.message": self._show(error)}
            facts["agentloop.wait_seconds"] = attempt.wait_seconds
            run.chat.add_event("agentloop.retry", facts)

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
        self._end_tools(run, "dropped", () if discarded else [c.id for c in response.tool_calls])
        # After a fallback, the reply comes from another provider than the one first asked.
        author = attributes.of_author(response.provider, response.model or context.model)
        self._count(run, response.usage, estimated_cost_usd, _chat_labels(run) | author)
        if (chat := run.chat) is None:
            return
        chat.labels |= author
        parts = self._show(response.content)
        said = attributes.as_messages(parts, role="assistant", finish_reason=reason)
        chat.set(attributes.of_response(response) | {"gen_ai.output.messages": said})
        chat.set({"agentloop.discarded": discarded})
        run.chat = None
        self._end(chat, "ProviderError" if reason == "error" else None)

    @hookimpl
    def on_model_error(self, error: Exception, charge: Charge | None, context: Context) -> None:
        """End the call's span as failed."""
        run = self._run(context)
        self._count_failure(run, charge)
        if chat := run.chat:
            last = last_attempt(error)
            chat.set(attributes.of_attempt(last) | {"error.message": self._show(error)})
            run.chat = None
            self._end(chat, last.error_type)

    @hookimpl
    def on_tool_start(self, call: ToolCallPart, context: Context) -> None:
        """Open the tool's span."""
        self._tool_span(self._run(context), call)

    @hookimpl
    def around_tool(self, call: ToolCallPart, context: Context) -> AbstractContextManager[object]:
        """Make the tool's span current. A thread may get here after its run has ended."""
        if (run := self._runs.get(id(context))) is None:
            return nullcontext()
        with run.lock:
            is_open = id(context) in self._runs
            return self._tool_span(run, call).as_current() if is_open else nullcontext()

    @hookimpl
    def on_tool_progress(self, call: ToolCallPart, context: Context) -> None:
        """Add an event to the tool's span. It never holds the data, which may split a secret."""
        run = self._runs.get(id(context))
        if tool := run.tools.get(call.id) if run else None:
            tool.progress_reports += 1
            if tool.progress_reports <= MAX_PROGRESS_EVENTS:
                tool.add_event("agentloop.progress", {})

    @hookimpl
    def on_tool_end(
        self, call: ToolCallPart, result: ToolResultPart, known: bool, context: Context
    ) -> None:
        """End the tool's span. A call that was turned down gets an empty one."""
        run = self._run(context)
        started = run.tools.pop(call.id, None)
        tool = started or self._begin_tool(run, call, call.tool_name if known else UNKNOWN_TOOL)
        tool.set({"gen_ai.tool.call.result": self._show(result.content)})
        self._end(tool, ("tool_error" if started else "not_run") if result.is_error else None)

    @hookimpl
    def on_handoff(self, agent: str, previous: str | None, context: Context) -> None:
        """Add an event to the run's span, and label later spans with the new agent."""
        run = self._run(context)
        names = {"gen_ai.agent.name": agent, "agentloop.previous_agent": previous}
        run.root.add_event("agentloop.handoff", names)
        # Another agent may have its own client, which only its replies name.
        is_back = agent == context.agent_name
        run.labels = attributes.labels(context) if is_back else {"gen_ai.agent.name": agent}

    @hookimpl
    def on_compaction(self, tokens_before: int, tokens_after: int, context: Context) -> None:
        """Add an event to the run's span."""
        sizes = {"agentloop.tokens_before": tokens_before, "agentloop.tokens_after": tokens_after}
        self._run(context).root.add_event("agentloop.compaction", sizes)

    @hookimpl
    def on_message(self, message: Message, context: Context) -> None:
        """Add an event to the run's span."""
        sent = attributes.as_messages(self._show(message.content), role=message.role)
        facts = {"agentloop.message_id": message.id, "gen_ai.input.messages": sent}
        self._run(context).root.add_event("agentloop.message", facts)

    @hookimpl
    def on_stall(self, tool_name: str, count: int, context: Context) -> None:
        """Add an event to the run's span, and count it."""
        root, tool = self._run(context).root, {"gen_ai.tool.name": tool_name}
        root.add_event("agentloop.stall", tool | {"agentloop.count": count})
        self._instruments.stalls.add(1, root.labels | tool)

    @hookimpl
    def on_budget_warning(self, kind: str, used: float, limit: float, context: Context) -> None:
        """Add an event to the run's span."""
        facts = {"agentloop.budget": kind, "agentloop.used": used, "agentloop.limit": limit}
        self._run(context).root.add_event("agentloop.budget_warning", facts)

    @hookimpl
    def on_conversation_end(self, summary: ConversationSummary, context: Context) -> None:
        """End every span that is still open, and forget the run."""
        run, status = self._run(context), summary.status
        del self._runs[id(context)]
        if run.saw_start:
            self._count(run, *run.uncounted(summary), _chat_labels(run))
        if run.chat:
            self._end(run.chat, summary.error_type if status == "blocked" else "interrupted")
        self._end_tools(run, "paused" if status == "awaiting_approval" else "interrupted")
        run.root.set(attributes.of_summary(summary))
        failed = not (status.succeeded or status in ("awaiting_approval", "cancelled"))
        self._end(run.root, summary.error_type if failed else None)
        self._instruments.count_run(summary)


def _chat_labels(run: RunSpans) -> Attributes:
    return run.labels | {"gen_ai.operation.name": "chat"}
