"""What `agentloop.summary` promises."""

import dataclasses
import json
import threading
import time

import pytest
from pydantic import ValidationError
from scenes import Summaries, add, reply

from agentloop import (
    Agent,
    SummaryOptions,
    ToolError,
    Transcript,
    hookimpl,
    run_conversation_result,
)
from agentloop.errors import AgentLoopError, AuthError, ProviderUnavailable, RateLimited
from agentloop.provider import StopReason, Usage
from agentloop.retry import Retrying
from agentloop.summary import (
    ConversationResult,
    ConversationStatus,
    ConversationSummary,
    FailureCount,
)
from agentloop.testing import FakeClient, call

TIMELINE = SummaryOptions(timeline=True)
ADD = call("add", a=1, b=1)


@pytest.mark.parametrize(
    ("status", "script", "limits", "succeeded", "exhausted"),
    [
        ("completed", "Yes.", {}, True, False),
        ("refused", reply("No.", stop=StopReason.REFUSAL), {}, True, False),
        ("truncated", reply("Ye", stop=StopReason.MAX_TOKENS), {}, True, False),
        ("iteration_limit", ADD, {"max_iterations": 1}, False, True),
        ("deadline_exceeded", lambda _: time.sleep(1), {"deadline_seconds": 0.05}, False, True),
        ("token_limit", reply(stop=StopReason.MAX_TOKENS), {"max_tokens": 64_000}, False, True),
        ("provider_error", AuthError("No."), {}, False, False),
        ("error", LookupError(), {}, False, False),
        ("cancelled", KeyboardInterrupt(), {}, False, False),
    ],
)
def test_each_status(mode, status, script, limits, succeeded, exhausted):
    summaries = Summaries()
    agent = Agent([add], client=FakeClient(script), hooks=[summaries], **limits)
    if succeeded:
        outcome = mode.run(agent)
    else:
        with pytest.raises((AgentLoopError, LookupError, KeyboardInterrupt)) as caught:
            mode.run(agent)
        outcome = caught.value
    assert summaries == [outcome.summary]
    assert outcome.summary.status is ConversationStatus(status)
    assert outcome.summary.succeeded is outcome.summary.status.succeeded is succeeded
    assert outcome.summary.status.budget_exhausted is exhausted
    assert outcome.summary.error_type == (None if succeeded else type(outcome).__name__)


def test_a_summary_is_frozen_json_with_every_field_and_no_content(mode):
    def echo(text: str) -> str:
        raise ToolError(text)

    client = FakeClient(
        ["CANARY", call("echo", text="CANARY"), call("CANARY")], AuthError("CANARY")
    )
    with pytest.raises(AuthError) as caught:
        mode.run(Agent([echo], client=client, system="CANARY", summary_options=TIMELINE), "CANARY")
    summary = caught.value.summary
    saved = summary.model_dump_json()
    assert "CANARY" not in saved
    assert ConversationSummary.model_validate_json(saved) == summary
    with pytest.raises(ValidationError, match="frozen"):
        summary.iterations = 0
    fields = """conversation_id correlation_id parent_id agent_name provider model status iterations
        iteration_limit deadline_seconds elapsed_seconds tool_calls tool_errors provider_retries
        usage model_seconds tool_seconds retry_wait_seconds tool_duration_seconds
        max_repeated_tool_calls stalled timeline error_type provider_status_code error_phase
        error_request_sent error_request_id error_attempts_sent failed_attempts cache_hit_rate"""
    assert set(json.loads(saved)) == {
        *fields.split(),
        "estimated_cost_usd",
        "spent",
        "spans",
        "handoffs",
        "compactions",
        "steering_messages",
    }


def test_the_context_and_the_summary_say_whose_run_it_was(mode):
    class Watcher:
        @hookimpl
        def on_conversation_start(self, context):
            self.context = context

    ids, watcher = {"conversation_id": "c", "correlation_id": "g", "parent_id": "p"}, Watcher()
    agent = Agent(
        client=FakeClient("A", "B", "C"), name="ann", max_iterations=7, deadline_seconds=90
    )
    summary = mode.run(agent, hooks=[watcher], **ids).summary
    identity = {"agent_name": "ann", "provider": "fake", "model": "fake-model"}
    expected = ids | identity | {"iteration_limit": 7, "deadline_seconds": 90}
    assert watcher.context.model_dump() == summary.model_dump(include=set(expected)) == expected
    assert mode.run(agent).summary.conversation_id != mode.run(agent).summary.conversation_id


def test_what_was_not_reported_or_configured_is_none(mode):
    summary = mode.run(Agent(client=FakeClient("Hi."), deadline_seconds=None)).summary
    unset = [summary.usage.cost_usd, summary.cache_hit_rate, summary.timeline, summary.parent_id]
    assert [*unset, summary.deadline_seconds, summary.error_attempts_sent] == [None] * 6


def test_usage_is_summed_in_one_convention(mode):
    inclusive = Usage(input_tokens=1000, cache_read_tokens=900, input_includes_cached=True)
    exclusive = Usage(input_tokens=100, cache_read_tokens=900, output_tokens=7, cost_usd=0.5)
    client = FakeClient(reply(ADD, usage=inclusive), reply("Two.", usage=exclusive))
    summary = mode.run(Agent([add], client=client)).summary
    assert summary.cache_hit_rate == 0.9
    assert summary.usage == Usage(
        input_tokens=2000,
        output_tokens=7,
        cache_read_tokens=1800,
        cost_usd=0.5,
        input_includes_cached=True,
    )


def test_model_time_includes_waits_and_tool_time_is_wall_time(mode, skipping_clock):
    both_running = threading.Barrier(2, timeout=20)

    def slow(first: bool) -> None:
        both_running.wait()
        skipping_clock.skipped += 50 * first
        both_running.wait()

    calls = [call("slow", first=True), call("slow", first=False)]
    client = Retrying(FakeClient(RateLimited("Wait.", retry_after=100), calls, "Done."))
    summary = mode.run(Agent([slow], client=client, summary_options=TIMELINE)).summary
    times = summary.model_seconds, summary.tool_seconds, summary.tool_duration_seconds["slow"]
    assert (*times, summary.elapsed_seconds) == pytest.approx((100, 50, 100, 150), abs=10)
    assert (summary.retry_wait_seconds, summary.provider_retries) == (100, 1)
    first = summary.timeline[0]
    assert (first.model_seconds, first.tool_seconds) == pytest.approx((100, 50), abs=10)
    kinds = ["attempt", "wait", "attempt", "tool", "tool", "attempt"]
    assert [span.kind for span in summary.spans] == kinds
    starts = [span.start_seconds for span in summary.spans]
    assert starts == pytest.approx([0, 0, 100, 100, 100, 150], abs=10)


def test_the_timeline_has_a_record_for_each_model_call(mode):
    priced = Usage(input_tokens=3, output_tokens=4, cost_usd=0.1)
    script = [
        reply(ADD, stop=StopReason.MAX_TOKENS),
        RateLimited("Wait.", retry_after=0),
        reply(ADD, call("add"), usage=priced),
        AuthError("No."),
    ]
    with pytest.raises(AuthError) as caught:
        mode.run(Agent([add], client=Retrying(FakeClient(*script)), summary_options=TIMELINE))
    cut, retried, failed = timeline = caught.value.summary.timeline
    assert [(t.index, t.attempts, len(t.attempt_log)) for t in timeline] == [
        (1, 1, 0),
        (2, 2, 2),
        (3, 1, 1),
    ]
    assert (cut.discarded, cut.stop_reason, cut.tools) == (True, "max_tokens", ())
    assert (retried.discarded, retried.tools, retried.tool_errors) == (
        False,
        ("add",) * 2,
        ("add",),
    )
    assert (retried.input_tokens, retried.output_tokens, retried.cost_usd) == (3, 4, 0.1)
    assert (failed.error_type, failed.input_tokens, failed.output_tokens) == (
        "AuthError",
        None,
        None,
    )


def test_failures_are_grouped_and_the_last_call_is_described(mode):
    def refused():
        return ProviderUnavailable("", phase="connect", request_sent=False, retry_after=0)

    unknown = ProviderUnavailable("", retry_after=0)
    last = RateLimited("", phase="status", status_code=429, request_id="r9", request_sent=True)
    client = Retrying(FakeClient(refused(), ADD, refused(), unknown, last))
    with pytest.raises(RateLimited) as caught:
        mode.run(Agent([add], client=client))
    summary = caught.value.summary
    assert summary.failed_attempts == (
        FailureCount(
            error_type="ProviderUnavailable", phase="connect", request_sent=False, count=2
        ),
        FailureCount(error_type="ProviderUnavailable", phase=None, request_sent=None, count=1),
        FailureCount(error_type="RateLimited", phase="status", request_sent=True, count=1),
    )
    assert (summary.iterations, summary.provider_retries, summary.error_attempts_sent) == (2, 3, 2)
    assert (summary.provider_status_code, summary.error_phase) == (429, "status")
    assert (summary.error_request_sent, summary.error_request_id) == (True, "r9")


def test_without_an_attempt_log_the_attempts_sent_are_unknown(mode):
    with pytest.raises(AuthError) as caught:
        mode.run(Agent(client=FakeClient(AuthError("No.", request_sent=True))))
    assert caught.value.summary.error_attempts_sent is None
    assert caught.value.summary.failed_attempts[0].count == 1


def test_summary_options_are_keywords_with_bounds():
    assert SummaryOptions().model_dump() == {
        "timeline": False,
        "stall_threshold": None,
        "warn_at": (),
    }
    assert SummaryOptions(warn_at=(0.8, 1, 0.5, 0.8), stall_threshold=2).warn_at == (0.5, 0.8, 1)
    for bad in ({"stall_threshold": 1}, {"warn_at": (0,)}, {"warn_at": (1.1,)}):
        with pytest.raises(ValidationError):
            SummaryOptions(**bad)
    with pytest.raises(TypeError):
        SummaryOptions(True)


@pytest.mark.parametrize(("threshold", "stalls"), [(None, []), (2, [("add", 2)]), (4, [])])
def test_stalls_and_warnings_are_reported_once_and_stop_nothing(
    mode, skipping_clock, threshold, stalls
):
    class Watcher(list):
        @hookimpl
        def on_stall(self, tool_name, count):
            self.append((tool_name, count))

        @hookimpl
        def on_budget_warning(self, kind, used, limit):
            self.append((kind, used // 100 * 100 or used, limit))

    def slowly(request):
        skipping_clock.skipped += 5100
        return ADD

    watcher, options = Watcher(), SummaryOptions(stall_threshold=threshold, warn_at=(0.5, 0.8))
    client = FakeClient(ADD, call("add", b=1, a=1), call("add", a=2, b=1), slowly, "Done.")
    agent = Agent(
        [add], client=client, summary_options=options, max_iterations=6, deadline_seconds=10_000
    )
    summary = mode.run(agent, hooks=[watcher]).summary
    assert watcher == [*stalls, ("iterations", 3, 6), ("time", 5100, 10_000), ("iterations", 5, 6)]
    assert (summary.status, summary.max_repeated_tool_calls) == ("completed", 3)
    assert summary.stalled is bool(stalls)


def test_three_functions_return_a_frozen_result():
    def asked():
        transcript = Transcript()
        transcript.add_user_message("Go")
        return transcript

    client = FakeClient("A", "B", ADD, "C")
    found = [Agent(client=client).run_result("Go"), Agent(client=client).converse_result(asked())]
    found.append(run_conversation_result(asked(), client, [add], system="S", conversation_id="c"))
    assert [(type(result), result.text) for result in found] == [
        (ConversationResult, t) for t in "ABC"
    ]
    assert (found[2].summary.conversation_id, client.requests[-1].system) == ("c", "S")
    with pytest.raises(dataclasses.FrozenInstanceError):
        found[0].summary = None
