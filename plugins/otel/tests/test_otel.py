"""Spans and metrics, as the SDK records them."""

import asyncio
import gc
import json
import logging
import threading
import weakref

import pytest
from agentloop_otel import OpenTelemetry
from opentelemetry import trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from scenes import add, reply

from agentloop import (
    Agent,
    ApprovalRequired,
    Deny,
    Fallback,
    SummaryOptions,
    ToolError,
    current_call,
    events,
    hookimpl,
    tool,
)
from agentloop.client import Client
from agentloop.errors import (
    AuthError,
    Blocked,
    LoopBudgetExceeded,
    ProviderUnavailable,
    RateLimited,
)
from agentloop.provider import Usage
from agentloop.retry import Retrying
from agentloop.testing import FakeClient, call


class Seen(SpanProcessor):
    def __init__(self):
        self.begun, self.ended, self.reader = 0, [], InMemoryMetricReader()
        traces = TracerProvider(shutdown_on_exit=False)
        traces.add_span_processor(self)
        meters = MeterProvider([self.reader], shutdown_on_exit=False)
        self.providers = {"tracer_provider": traces, "meter_provider": meters}
        self.hook = OpenTelemetry(**self.providers)

    def on_start(self, span, parent_context=None):
        self.begun += 1

    def on_end(self, span):
        self.ended.append(span)

    def outcomes(self):
        for span in self.ended:
            assert span.status.is_ok == ("error.type" not in span.attributes)
        return [(span.name, span.attributes.get("error.type")) for span in self.ended]

    def metric(self, name, label):
        points = self._points(name)
        return {p.attributes.get(label): p.sum if hasattr(p, "sum") else p.value for p in points}

    def total(self, name):
        return sum(
            point.sum if hasattr(point, "sum") else point.value for point in self._points(name)
        )

    def _points(self, name):
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        [points] = [metric.data.data_points for metric in scope.metrics if metric.name == name]
        return points


@pytest.fixture
def seen(caplog):
    yield (recorded := Seen())
    assert recorded.begun == len(recorded.ended)
    logged = [r for r in caplog.get_records("call") if r.module != "fallback"]
    assert not [record for record in logged if record.levelno >= logging.WARNING]


def test_a_run_has_the_conventions_attributes(mode, seen):
    usage = Usage(input_tokens=100, output_tokens=5, cache_read_tokens=900, cost_usd=0.25)
    asked = call("add", a=1, b=2)
    client = FakeClient(reply(asked, usage=usage, model="dated"), "Three")
    mode.run(Agent([add], client=client, name="sums", hooks=[seen.hook]), conversation_id="c1")
    chat, executed, _, run = seen.ended
    assert chat.kind is trace.SpanKind.CLIENT
    assert dict(chat.attributes) == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "fake",
        "gen_ai.agent.name": "sums",
        "gen_ai.conversation.id": "c1",
        "gen_ai.request.model": "fake-model",
        "gen_ai.request.max_tokens": 16000,
        "gen_ai.response.model": "dated",
        "gen_ai.response.finish_reasons": ("tool_use",),
        "gen_ai.usage.input_tokens": 1000,
        "gen_ai.usage.output_tokens": 5,
        "gen_ai.usage.cache_read.input_tokens": 900,
        "agentloop.cost_usd": 0.25,
        "agentloop.attempts": 1,
        "agentloop.discarded": False,
    }
    assert executed.attributes["gen_ai.tool.call.id"] == asked.id
    assert (run.name, run.attributes["agentloop.status"]) == ("invoke_agent sums", "completed")
    assert run.attributes["gen_ai.usage.input_tokens"] == 1010


def test_metrics_count_tokens_cost_failures_stalls_and_outcomes(seen):
    class FlatPrice:
        @hookimpl
        def estimate_cost(self):
            return 0.5

    script = FakeClient(
        RateLimited("Slow", phase="status", status_code=429),
        reply(call("add", a=1, b=2), usage=Usage(input_tokens=7, cost_usd=2)),
        call("add", a=1, b=2),
        *[ProviderUnavailable("Down", phase="connect") for _ in range(2)],
    )
    options = SummaryOptions(stall_threshold=2, warn_at=[0.04])
    agent = Agent([add], client=Retrying(script, 2, 0), summary_options=options)
    with pytest.raises(ProviderUnavailable):
        agent.run("Go", hooks=[seen.hook, FlatPrice()])
    for name, label, expected in [
        ("gen_ai.client.token.usage", "gen_ai.token.type", {"input": 17, "output": 5}),
        ("agentloop.cost", "agentloop.cost.source", {"reported": 2, "estimated": 0.5}),
        ("agentloop.failed_attempts", "agentloop.phase", {"status": 1, "connect": 2}),
        ("agentloop.retries", "gen_ai.provider.name", {"fake": 2}),
        ("agentloop.stalls", "gen_ai.tool.name", {"add": 1}),
        ("agentloop.runs", "agentloop.status", {"provider_error": 1}),
    ]:
        assert seen.metric(name, label) == expected
    for name, operation in [
        ("gen_ai.client.operation.duration", "chat"),
        ("gen_ai.invoke_agent.duration", "invoke_agent"),
        ("gen_ai.execute_tool.duration", "execute_tool"),
    ]:
        assert set(seen.metric(name, "gen_ai.operation.name")) == {operation}
    assert seen.ended[0].events[0].attributes["http.response.status_code"] == 429
    events = [event.name for event in seen.ended[-1].events]
    assert events == ["agentloop.stall", "agentloop.budget_warning"]
    assert [error for _, error in seen.outcomes()[-2:]] == ["ProviderUnavailable"] * 2


def test_a_fallbacks_tokens_count_for_the_provider_that_answered(seen):
    client = Fallback(FakeClient(AuthError("No")), FakeClient("Hi", name="spare"))
    Agent(client=client, hooks=[seen.hook]).run("Go")
    assert set(seen.metric("gen_ai.client.token.usage", "gen_ai.provider.name")) == {"spare"}


def test_calls_that_never_ran_have_spans_and_a_pause_is_no_error(mode, seen):
    asked = call("add", a=1, b=2)
    client = FakeClient([asked, call("add", a="x"), call("invented")], "Done")
    agent = Agent([tool(add, needs_approval=True)], client=client, hooks=[seen.hook])
    with pytest.raises(ApprovalRequired) as paused:
        mode.run(agent)
    mode.run(agent, paused.value.transcript, decisions={asked.id: False})
    assert [outcome for outcome in seen.outcomes() if "chat" not in outcome[0]] == [
        ("execute_tool add", "not_run"),
        ("execute_tool (unknown)", "not_run"),
        ("invoke_agent", None),
        ("execute_tool add", "not_run"),
        ("invoke_agent", None),
    ]


@pytest.mark.parametrize(("idempotent", "error"), [(True, "interrupted"), (False, "tool_error")])
def test_a_deadline_ends_the_span_of_a_tool_that_still_runs(mode, seen, idempotent, error):
    release = threading.Event()
    stuck = tool(lambda: release.wait(), name="stuck", idempotent=idempotent)
    agent = Agent([stuck], client=FakeClient(call("stuck")), deadline_seconds=1)
    with pytest.raises(LoopBudgetExceeded):
        mode.run(agent, hooks=[seen.hook])
    release.set()
    expected = [("execute_tool stuck", error), ("invoke_agent", "LoopBudgetExceeded")]
    assert seen.outcomes()[1:] == expected


def leave(agent, count):
    with agent.stream("Go") as stream:
        return take(stream, count)


def take(stream, count):
    events = [next(stream) for _ in range(count)]
    assert not trace.get_current_span().is_recording()
    return weakref.ref(events[0].context)


async def leave_async(agent, count):
    async with agent.astream("Go") as stream:
        events = [await anext(stream) for _ in range(count)]
        return weakref.ref(events[0].context)


@pytest.mark.lengthy
@pytest.mark.parametrize("count", range(1, 9))
@pytest.mark.parametrize(
    "abandon",
    [
        leave,
        lambda agent, count: asyncio.run(leave_async(agent, count)),
        lambda agent, count: take(agent.stream("Go"), count),
    ],
    ids=["left", "left async", "dropped"],
)
def test_nothing_outlives_a_stream_that_is_abandoned(seen, abandon, count):
    agent = Agent([add], client=FakeClient(call("add", a=1, b=2), "Three"), hooks=[seen.hook])
    context = abandon(agent, count)
    gc.collect()
    assert seen.ended[-1].attributes["agentloop.status"] == "cancelled"
    assert context() is None


@pytest.mark.parametrize("redact", [None, lambda text: text.replace("canary", "#")])
def test_content_is_exported_only_through_redact(mode, seen, redact):
    def echo(text: str) -> str:
        raise ToolError(f"{text}, canary result")

    first = ["canary reply", call("echo", text="canary argument"), call("canary")]
    script = FakeClient(RateLimited("canary retry"), first, AuthError("canary error"))
    agent = Agent([echo], client=Retrying(script, 2, 0), system="canary system")
    with pytest.raises(AuthError):
        mode.run(agent, "canary prompt", hooks=[OpenTelemetry(**seen.providers, redact=redact)])
    exported = "".join(span.to_json() for span in seen.ended)
    assert "canary" not in exported + seen.reader.get_metrics_data().to_json()
    for kind in ("system", "prompt", "reply", "argument", "result", "retry", "error"):
        assert (f"# {kind}" in exported) == bool(redact)
    if redact:
        sent = json.loads(seen.ended[0].attributes["gen_ai.input.messages"])
        assert sent == [{"role": "user", "parts": [{"type": "text", "content": "# prompt"}]}]


@pytest.mark.usefixtures("seen")
def test_by_name_it_works_without_an_sdk_being_set_up(mode):
    client = FakeClient(call("add", a=1, b=2), "Three")
    assert mode.run(Agent([add], client=client, hooks=["otel"])).text == "Three"


def test_a_run_whose_start_another_worker_heard_still_has_its_spans(seen):
    summary = Agent(client=FakeClient("Hi."), name="moved").run_result("Hello").summary
    seen.hook.on_tool_start(call("add"), context=summary)
    seen.hook.on_conversation_end(summary, context=summary)
    tool_span, run_span = seen.ended
    assert (run_span.name, tool_span.parent) == ("invoke_agent moved", run_span.context)


def events_of(span):
    return [(event.name, dict(event.attributes)) for event in span.events]


def test_failed_attempts_tokens_and_cost_are_counted_once(mode, seen):
    class FlatPrice:
        @hookimpl
        def estimate_cost(self):
            return 0.5

    failures = [RateLimited("Slow"), AuthError("No")]
    for failure in failures:
        failure.usage = Usage(input_tokens=100, output_tokens=1)
    script = FakeClient(failures[0], call("add", a=1, b=2), failures[1])
    with pytest.raises(AuthError):
        mode.run(Agent([add], client=Retrying(script, 2, 0), hooks=[seen.hook, FlatPrice()]))
    tokens = [span.attributes.get("gen_ai.usage.input_tokens") for span in seen.ended]
    assert tokens == [110, None, 100, 210]
    costs = [span.attributes.get("agentloop.estimated_cost_usd") for span in seen.ended]
    assert costs == [1.0, None, 0.5, 1.5]
    assert seen.total("gen_ai.client.token.usage") == 217
    assert seen.total("agentloop.cost") == 1.5


def test_a_blocked_reply_is_counted_and_never_exported(mode, seen):
    class Guard:
        @hookimpl
        def after_response(self):
            return Deny("canary reason")

    hooks = [Guard(), OpenTelemetry(**seen.providers, redact=str)]
    with pytest.raises(Blocked):
        mode.run(Agent(client=FakeClient("canary"), hooks=hooks))
    assert seen.outcomes() == [("chat fake-model", "Blocked"), ("invoke_agent", "Blocked")]
    assert seen.ended[0].attributes["gen_ai.usage.input_tokens"] == 10
    assert seen.total("gen_ai.client.token.usage") == 15
    assert seen.metric("agentloop.runs", "agentloop.status") == {"blocked": 1}
    assert "canary" not in "".join(span.to_json() for span in seen.ended)


def test_progress_is_bounded_and_holds_no_data(mode, seen):
    def build() -> None:
        for _ in range(150):
            current_call().emit("canary")

    hook = OpenTelemetry(**seen.providers, redact=str)
    mode.run(Agent([build], client=FakeClient(call("build"), "Done"), hooks=[hook]))
    assert events_of(seen.ended[1]) == [("agentloop.progress", {})] * 100
    assert seen.ended[1].attributes["agentloop.progress_reports"] == 150


def test_spans_after_a_handoff_name_the_new_agent_and_its_provider(mode, seen):
    billing = Agent(client=FakeClient("Paid.", name="other", model="big"), name="billing")
    client = FakeClient(call("billing"))
    mode.run(Agent([billing.as_handoff("Bills")], client=client, name="desk", hooks=[seen.hook]))
    *_, chat, run = seen.ended
    names = ("agent.name", "provider.name", "request.model", "response.model")
    assert [chat.attributes.get(f"gen_ai.{n}") for n in names] == ["billing", "other", None, "big"]
    handoff = {"gen_ai.agent.name": "billing", "agentloop.previous_agent": "desk"}
    assert events_of(run) == [("agentloop.handoff", handoff)]
    assert run.attributes["agentloop.handoffs"] == ("billing",)


@pytest.mark.parametrize("redact", [None, str])
def test_steering_is_an_event_whose_words_need_redact(seen, redact):
    hook = OpenTelemetry(**seen.providers, redact=redact)
    with Agent(client=FakeClient("Done"), hooks=[hook]).stream("Go") as stream:
        stream.send("canary")
        list(stream)
    [(name, facts)] = events_of(seen.ended[-1])
    assert (name, "canary" in str(facts)) == ("agentloop.message", bool(redact))
    assert seen.ended[-1].attributes["agentloop.steering_messages"] == 1


def test_a_compaction_is_an_event(seen):
    class Shorten:
        @hookimpl
        def prepare_request(self, notes):
            notes["compaction"] = {"tokens": [900, 300]}

    Agent(client=FakeClient("Done"), hooks=[seen.hook, Shorten()]).run("Go")
    sizes = {"agentloop.tokens_before": 900, "agentloop.tokens_after": 300}
    assert events_of(seen.ended[-1]) == [("agentloop.compaction", sizes)]


def test_the_call_of_a_sub_agent_that_pauses_is_no_error(mode, seen):
    helper = Agent([tool(add, needs_approval=True)], client=FakeClient(call("add", a=1, b=2)))
    client = FakeClient(call("helper", task="Add"))
    with pytest.raises(ApprovalRequired):
        mode.run(Agent([helper.as_tool("Adds", name="helper")], client=client, hooks=[seen.hook]))
    assert seen.outcomes()[1:] == [("execute_tool helper", None), ("invoke_agent", None)]
    assert seen.ended[1].attributes["agentloop.outcome"] == "paused"


@pytest.mark.parametrize("kept", [True, False])
def test_a_call_that_starts_early_has_one_span_even_if_it_is_dropped(seen, kept):
    began, asked = threading.Event(), call("look")

    class Streaming(Client):
        name, model = "fake", "fake-model"

        async def exchange(self, request, call):
            is_first = len(request.messages) == 1
            if is_first:
                yield events.ToolCallDelta("{}", 0, "look", asked.id)
                assert began.wait(10)
            yield reply(asked if is_first and kept else "Done")

    look = tool(began.set, name="look", read_only=True)
    Agent([look], client=Streaming(), hooks=[seen.hook]).run("Go")
    [span] = [span for span in seen.ended if span.name == "execute_tool look"]
    assert span.attributes.get("agentloop.outcome") == (None if kept else "dropped")
    assert span.status.is_ok
