"""Folds a run's events into its summary. No hook can reach or disturb it."""

import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from agentloop import events
from agentloop.errors import ProviderError
from agentloop.loop._spending import spending_of
from agentloop.provider import AttemptRecord, Usage, sum_reported
from agentloop.record import Json
from agentloop.summary import (
    UNKNOWN_TOOL,
    ConversationContext,
    ConversationStatus,
    ConversationSummary,
    FailureCount,
    Span,
    SummaryOptions,
    TurnRecord,
)
from agentloop.transcript import ToolCallPart, Transcript
from agentloop.transcript._entries import last_reply_charge


@dataclass(eq=False, repr=False)
class Tally:
    """The counts so far. It is plain data, so a runtime can carry it to another process.

    Tokens and money are not here: the run's are the transcript's charges from `first_charge` on.
    """

    began: float
    options: SummaryOptions
    tool_names: frozenset[str] = frozenset()
    first_charge: int | None = None
    iterations: int = 0
    corrections: int = 0
    retries: int = 0
    handoffs: list[str] = field(default_factory=list)
    compactions: int = 0
    steering_messages: int = 0
    model_seconds: float = 0.0
    tool_seconds: float = 0.0
    retry_wait_seconds: float = 0.0
    tool_calls: dict[str, int] = field(default_factory=dict)
    tool_errors: dict[str, int] = field(default_factory=dict)
    tool_durations: dict[str, float] = field(default_factory=dict)
    repeats: dict[str, int] = field(default_factory=dict)
    failures: list[AttemptRecord] = field(default_factory=list)
    timeline: list[TurnRecord] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    attempt_began: float | None = None
    warned: dict[str, int] = field(default_factory=dict)
    call_began: float | None = None
    attempts_begun: int = 0
    attempts_failed: list[AttemptRecord] = field(default_factory=list)
    tools_timed_until: float | None = None
    calls_running: set[str] = field(default_factory=set)

    def add(self, event: events.Event | events.AttemptStarted, now: float) -> None:
        """Count one event."""
        if isinstance(event, events.AttemptStarted):
            if self.call_began is None:
                self.iterations += 1
                self.call_began, self.attempts_begun, self.tools_timed_until = now, 0, None
            self.attempts_begun += 1
            self.attempt_began = now
        elif isinstance(event, events.ResponseReceived):
            self._add_response(event, now)
        elif isinstance(event, events.ToolStarted):
            self.calls_running.add(event.call.id)
            self._time_tools(now)
        elif isinstance(event, events.ToolFinished):
            self._add_result(event, now)
        elif isinstance(event, events.RetryScheduled):
            self.attempts_failed.append(event.attempt)
            self._end_attempt(now, event.attempt.error_type)
            self._add_span("wait", None, now, event.attempt.wait_seconds)
        elif isinstance(event, events.ModelFailed):
            self.interrupt(event.error, now, failed=True)
        elif isinstance(event, events.HandedOff):
            self.handoffs.append(event.agent)
        elif isinstance(event, events.Compacted):
            self.compactions += 1
        elif isinstance(event, events.MessageRead):
            self.steering_messages += 1

    def interrupt(self, error: BaseException | None, now: float, *, failed: bool = False) -> None:
        """End the work under way, if any: a model call `failed`, or the run stopped."""
        if self.calls_running:
            self._time_tools(now)
        if self.call_began is None or error is None:
            return
        log = list(getattr(error, "attempt_log", ()) if failed else ()) or self.attempts_failed
        if len(log) < self.attempts_begun and failed:
            log = [*log, AttemptRecord.failure(len(log) + 1, error)]
        waited = min(sum(record.wait_seconds for record in log), now - self.call_began)
        attempts = max(len(log), self.attempts_begun)
        self._end_call(now, attempts, log, waited, {"error_type": type(error).__name__})

    def _add_response(self, event: events.ResponseReceived, now: float) -> None:
        response, usage = event.response, event.response.usage
        if failure := response.failure():
            self.failures.append(AttemptRecord.failure(response.attempts, failure))
        facts: Json = {}
        if self.options.timeline:
            calls = () if event.discarded else response.tool_calls
            facts = {
                "stop_reason": response.stop_reason,
                "input_tokens": usage.total_input_tokens,
                "output_tokens": usage.output_tokens,
                "cost_usd": usage.cost_usd,
                "tools": tuple(self._name(call) for call in calls),
                "discarded": event.discarded,
            }
        self._end_call(
            now, response.attempts, response.attempt_log, response.retry_wait_seconds, facts
        )

    def _end_call(
        self, now: float, attempts: int, log: Sequence[AttemptRecord], waited: float, facts: Json
    ) -> None:
        seconds = now - (now if self.call_began is None else self.call_began)
        self._end_attempt(now, facts.get("error_type"))
        self.model_seconds += seconds
        self.retries += attempts - 1
        self.retry_wait_seconds += waited
        self.failures += [record for record in log if not record.ok]
        if self.options.timeline:
            facts |= {"attempts": attempts, "attempt_log": tuple(log)}
            self.timeline.append(TurnRecord(index=self.iterations, model_seconds=seconds, **facts))
        self.call_began, self.attempts_failed = None, []

    def _end_attempt(self, now: float, error_type: str | None) -> None:
        if (began := self.attempt_began) is not None:
            self._add_span("attempt", error_type, began, now - began, ok=error_type is None)
        self.attempt_began = None

    def _add_span(
        self, kind: Any, name: str | None, began: float, seconds: float, *, ok: bool = True
    ) -> None:
        if self.options.timeline:
            start = began - self.began
            self.spans.append(
                Span(kind=kind, name=name, start_seconds=start, seconds=seconds, ok=ok)
            )

    def _add_result(self, event: events.ToolFinished, now: float) -> None:
        name = self._name(event.call)
        self.calls_running.discard(event.call.id)
        self.tool_calls[name] = self.tool_calls.get(name, 0) + 1
        self.tool_durations[name] = self.tool_durations.get(name, 0.0) + event.seconds
        self._add_span(
            "tool", name, now - event.seconds, event.seconds, ok=not event.result.is_error
        )
        if event.result.is_error:
            self.tool_errors[name] = self.tool_errors.get(name, 0) + 1
            if self.timeline:
                self._amend_turn(tool_errors=(*self.timeline[-1].tool_errors, name))
        if self.tools_timed_until is not None:
            self._time_tools(now)

    def _time_tools(self, now: float) -> None:
        seconds = 0.0 if self.tools_timed_until is None else now - self.tools_timed_until
        self.tool_seconds += seconds
        self.tools_timed_until = now
        if self.timeline:
            self._amend_turn(tool_seconds=self.timeline[-1].tool_seconds + seconds)

    def _amend_turn(self, **changes: object) -> None:
        self.timeline[-1] = self.timeline[-1].model_copy(update=changes)

    def _name(self, call: ToolCallPart) -> str:
        return call.tool_name if call.tool_name in self.tool_names else UNKNOWN_TOOL

    def stalls(self, calls: list[ToolCallPart]) -> Iterator[events.StallDetected]:
        """Count requested calls, and report each that has just reached the stall threshold."""
        for call in calls:
            text = ascii([call.tool_name, _in_order(call.arguments), call.unparsed]).encode()
            key = f"{zlib.crc32(text)}-{zlib.adler32(text)}"
            self.repeats[key] = count = self.repeats.get(key, 0) + 1
            if count == self.options.stall_threshold:
                yield events.StallDetected(self._name(call), count)

    def warnings(self, context: ConversationContext, now: float) -> Iterator[events.BudgetWarned]:
        """Report each `warn_at` fraction that has been reached since the last time."""
        if not self.options.warn_at:
            return
        budgets: dict[Literal["iterations", "time"], tuple[float, float | None]] = {
            "iterations": (self.iterations, context.iteration_limit),
            "time": (now - self.began, context.deadline_seconds),
        }
        for kind, (used, limit) in budgets.items():
            for fraction in self.options.warn_at[self.warned.get(kind, 0) :]:
                if limit and used / limit >= fraction:
                    self.warned[kind] = self.warned.get(kind, 0) + 1
                    yield events.BudgetWarned(kind, used, limit)

    def summary(
        self,
        context: ConversationContext,
        status: ConversationStatus,
        error: BaseException | None,
        transcript: Transcript,
        now: float,
    ) -> ConversationSummary:
        """The summary of a run that ends now."""
        charges = [] if self.first_charge is None else transcript.charges[self.first_charge :]
        own = [charge for charge in charges if not charge.sub_agent]
        most_repeated = max(self.repeats.values(), default=0)
        threshold = self.options.stall_threshold
        kinds = Counter((r.error_type, r.phase, r.request_sent) for r in self.failures)
        return ConversationSummary(
            **vars(context) | _model_after_handoff(transcript),
            **_error_fields(error),
            status=status,
            iterations=self.iterations,
            elapsed_seconds=now - self.began,
            tool_calls=self.tool_calls,
            tool_errors=self.tool_errors,
            provider_retries=self.retries,
            usage=Usage.total([charge.usage for charge in own]),
            estimated_cost_usd=sum_reported(charge.estimated_cost_usd for charge in own),
            spent=spending_of(charges),
            handoffs=tuple(self.handoffs),
            compactions=self.compactions,
            steering_messages=self.steering_messages,
            model_seconds=self.model_seconds,
            tool_seconds=self.tool_seconds,
            retry_wait_seconds=self.retry_wait_seconds,
            tool_duration_seconds=self.tool_durations,
            max_repeated_tool_calls=most_repeated,
            stalled=threshold is not None and most_repeated >= threshold,
            timeline=tuple(self.timeline) if self.options.timeline else None,
            spans=tuple(self.spans) if self.options.timeline else None,
            failed_attempts=tuple(
                FailureCount(error_type=name, phase=phase, request_sent=sent, count=count)
                for (name, phase, sent), count in kinds.items()
            ),
        )


def _model_after_handoff(transcript: Transcript) -> Json:
    """A run's context names the first agent's model, which may not have been called for long."""
    reply = last_reply_charge(transcript.charges) if transcript.handoffs else None
    return {"provider": reply.provider, "model": reply.model} if reply else {}


def _in_order(value: Any) -> Any:
    """Arguments are the same whatever the order of their keys."""
    if isinstance(value, dict):
        return {key: _in_order(value[key]) for key in sorted(value, key=str)}
    return list(map(_in_order, value)) if isinstance(value, list) else value


def _error_fields(error: BaseException | None) -> Json:
    if error is None:
        return {}
    fields: Json = {"error_type": type(error).__name__}
    call_error = error if isinstance(error, ProviderError) else error.__cause__
    if isinstance(call_error, ProviderError):
        sent = [record.request_sent is not False for record in call_error.attempt_log]
        fields |= {
            "provider_status_code": call_error.status_code,
            "error_phase": call_error.phase,
            "error_request_sent": call_error.request_sent,
            "error_request_id": call_error.request_id,
            "error_attempts_sent": sum(sent) if sent else None,
        }
    return fields
