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

from agentloop import Agent, ApprovalRequired, Fallback, SummaryOptions, ToolError, hookimpl, tool
from agentloop.errors import AuthError, LoopBudgetExceeded, ProviderUnavailable, RateLimited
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
        [scope] = self.reader.get_metrics_data().resource_metrics[0].scope_metrics
        [points] = [metric.data.data_points for metric in scope.metrics if metric.name == name]
        return {p.attributes.get(label): p.sum if hasattr(p, "sum") else p.value for p in points}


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
