import asyncio
from contextlib import contextmanager
from contextvars import Context, ContextVar

import pytest
from scenes import Summaries, add, reply, results

from agentloop import Agent, Allow, ApprovalRequired, Ask, Deny, SummaryOptions, hookimpl, tool
from agentloop.errors import AuthError, ConfigurationError, ProviderUnavailable, RateLimited
from agentloop.provider import StopReason
from agentloop.retry import Retrying
from agentloop.testing import FakeClient, call


def hook(**functions):
    return type("Hook", (), {n: staticmethod(hookimpl(f)) for n, f in functions.items()})()


def test_watchers_hear_everything_in_order_and_take_only_what_they_name(mode):
    log = []
    watcher = hook(
        on_conversation_start=lambda context: log.append(context.agent_name),
        on_request=lambda request: log.append(len(request.messages)),
        on_retry=lambda attempt, error: log.append((attempt.attempt, type(error))),
        on_text_delta=lambda text: log.append(text),
        on_response=lambda response: log.append(response.stop_reason),
        on_tool_start=lambda call: log.append(call.tool_name),
        on_tool_end=lambda result, context=None: log.append((result.content, context.model)),
        on_stall=lambda tool_name, count: log.append(count),
        on_budget_warning=lambda kind, used, limit: log.append((kind, used, limit)),
        on_model_error=lambda error: log.append(type(error)),
        on_conversation_end=lambda summary: log.append(summary.status),
    )
    twice = ["Hm.", call("add", a=1, b=1), call("add", b=1, a=1)]
    client = Retrying(FakeClient(RateLimited("Wait.", retry_after=0), twice, AuthError("No.")))
    options = SummaryOptions(stall_threshold=2, warn_at=(0.5,))
    adder = tool(add, parallel_safe=False)
    agent = Agent([adder], client=client, name="ann", summary_options=options, max_iterations=2)
    with pytest.raises(AuthError):
        mode.run(agent, hooks=[watcher])
    assert log == [
        *["ann", 1, (1, RateLimited), *["Hm."] * mode.streamed, "tool_use", 2],
        *[("iterations", 1, 2), *["add", ("2", "fake-model")] * 2],
        *[3, AuthError, "provider_error"],
    ]


def test_a_failing_watcher_is_logged_and_changes_nothing(mode, caplog):
    async def fail_later():
        raise ValueError

    summaries = Summaries()
    broken = hook(
        on_request=fail_later, on_conversation_end=lambda: 1 / 0, around_tool=lambda: "no manager"
    )
    client = FakeClient(call("add", a=1, b=1), "Two.")
    result = mode.run(Agent([add], client=client, hooks=[broken, summaries]))
    assert (results(result.transcript)[0].content, summaries) == ("2", [result.summary])
    assert len(caplog.records) == 4


def test_around_tool_is_entered_where_the_tool_runs(mode):
    span = ContextVar("span", default="none")

    @contextmanager
    def traced(call):
        span.set(call.tool_name)
        yield

    tools, client = [tool(lambda: span.get(), name="look")], FakeClient(call("look"), "Seen.")
    result = mode.run(
        Agent(tools, client=client, hooks=[hook(around_tool=lambda call: traced(call))])
    )
    assert (results(result.transcript)[0].content, span.get()) == ("look", "none")


def test_prepare_request_is_chained_and_leaves_the_transcript_alone(mode):
    def redact(request):
        return request.model_copy(update={"messages": (), "system": "one"})

    async def extend(request):
        await asyncio.sleep(0)
        return request.model_copy(update={"system": f"{request.system} two"})

    client = FakeClient("Fine.")
    hooks = [hook(prepare_request=each) for each in (redact, lambda: None, extend)]
    result = mode.run(Agent(client=client, hooks=hooks))
    assert (client.requests[0].system, client.requests[0].messages) == ("one two", ())
    assert result.transcript.messages[0].text == "Hello"


@pytest.mark.parametrize(
    ("prepare", "error"), [(lambda: 1 / 0, ZeroDivisionError), (lambda: "x", ConfigurationError)]
)
def test_nothing_is_sent_when_prepare_request_fails(mode, prepare, error):
    client = FakeClient("Leaked.")
    with pytest.raises(error):
        mode.run(Agent(client=client, hooks=[hook(prepare_request=prepare)]))
    assert client.requests == []


async def deny_later():
    return Deny("later")


@pytest.mark.parametrize(
    ("verdicts", "content"),
    [
        ([lambda: Allow(), lambda: None], "2"),
        ([lambda: Deny("too much"), lambda: Allow()], "too much"),
        ([lambda: Ask(), lambda: Deny("no")], "denied: no"),
        ([deny_later], "later"),
        ([lambda: 1 / 0, lambda: Allow()], "check of this call failed"),
        ([lambda: True], "check of this call failed"),
    ],
)
def test_the_strictest_verdict_wins(mode, verdicts, content):
    hooks = [hook(before_tool=verdict) for verdict in verdicts]
    agent = Agent([add], client=FakeClient(call("add", a=1, b=1), "Done."), hooks=hooks)
    [result] = results(mode.run(agent).transcript)
    assert content in result.content
    assert result.is_error == (content != "2")


def test_ask_beats_allow(mode):
    hooks = [hook(before_tool=lambda: Ask()), hook(before_tool=lambda: Allow())]
    with pytest.raises(ApprovalRequired):
        mode.run(Agent([add], client=FakeClient(call("add", a=1, b=1)), hooks=hooks))


def test_recover_has_a_failed_call_made_again(mode):
    agent = Agent(client=FakeClient(AuthError("Old."), "In."), hooks=[hook(recover=lambda: True)])
    summary = mode.run(agent).summary
    assert (summary.status, summary.iterations, summary.failed_attempts[0].count) == (
        "completed",
        2,
        1,
    )


class Undecorated(Summaries):
    def before_tool(self, call): ...


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (hook(on_tool_ended=lambda: None), r"on_tool_ended(.|\n)*on_tool_end\(call, result"),
        (hook(on_request=lambda reqest: None), "reqest"),
        (hook(on_conversation_end=lambda *, sumary: None), "not sumary"),
        (Undecorated(), "Undecorated.before_tool would never run"),
        (object(), "no method marked"),
        (Summaries, "pass an instance"),
        ("nonesuch", "No hook named 'nonesuch'"),
    ],
)
def test_a_hook_that_would_not_work_is_refused_when_the_agent_is_made(bad, message):
    with pytest.raises(ConfigurationError, match=message):
        Agent(client=FakeClient(), hooks=[bad])


def test_a_header_that_one_runs_hook_sets_in_place_stays_in_that_run(mode):
    client = FakeClient("A", "B")
    agent = Agent(client=client)
    mode.run(
        agent, hooks=[hook(prepare_request=lambda request: request.extra_headers.update(u="a"))]
    )
    mode.run(agent)
    assert [request.extra_headers for request in client.requests] == [{"u": "a"}, {}]


def test_a_stuck_async_watcher_does_not_use_up_the_deadline(mode, skipping_clock):
    async def stuck():
        await released.wait()

    released = asyncio.Event()
    client = FakeClient(*[call("add", a=n, b=1) for n in range(5)], "Done.")
    assert mode.run(Agent([add], client=client, hooks=[hook(on_response=stuck)])).text == "Done."
    assert skipping_clock.skipped <= 5


def test_a_deciding_hook_runs_outside_the_callers_context():
    """Or a Ctrl-C at the wrong moment could make every later run a sub-agent of this one."""
    callers, during = Context(), []
    agent = Agent(
        client=FakeClient("A"), hooks=[hook(prepare_request=lambda: during.extend(callers))]
    )
    assert (callers.run(agent.run, "Go"), during, list(callers)) == ("A", [], [])


def test_a_reply_that_ends_in_an_error_is_a_model_error_too(mode):
    heard = []
    watcher = hook(on_model_error=lambda error, charge: heard.append((error, charge)))
    agent = Agent(client=FakeClient(reply("Half", stop=StopReason.ERROR)), hooks=[watcher])
    with pytest.raises(ProviderUnavailable) as caught:
        mode.run(agent)
    assert heard == [(caught.value, None)]
    assert [each.count for each in caught.value.summary.failed_attempts] == [1]
