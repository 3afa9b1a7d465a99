"""Spend limits, and agents as tools."""

import threading

import pytest
from scenes import Summaries, add, reply, results

from agentloop import Agent, SpendLimit, hookimpl, tool
from agentloop.errors import ConfigurationError, LoopBudgetExceeded
from agentloop.provider import Usage
from agentloop.testing import FakeClient, call


class CentPerToken:
    @hookimpl
    def estimate_cost(self, model, usage):
        return usage.total_tokens / 100 if model == "fake-model" else None


def adding(rounds=9, **options):
    return FakeClient(*[call("add", a=n, b=1) for n in range(rounds)], "Added.", **options)


@pytest.mark.parametrize("limit", [SpendLimit(tokens=30), SpendLimit(usd=0.2)])
def test_no_call_starts_once_the_limit_is_reached(mode, limit):
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(Agent([add], client=adding(), spend_limit=limit, hooks=[CentPerToken()]))
    summary = caught.value.summary
    assert (summary.status, summary.iterations, summary.spent.tokens) == ("spend_limit", 2, 30)
    assert summary.status.budget_exhausted
    assert (summary.estimated_cost_usd, summary.usage.cost_usd) == (0.3, None)


def test_a_reported_cost_outranks_the_estimate_and_stays_apart_from_it(mode):
    client = FakeClient(reply("Hi.", usage=Usage(input_tokens=100, cost_usd=0.25)))
    summary = mode.run(Agent(client=client, hooks=[CentPerToken()])).summary
    assert (summary.usage.cost_usd, summary.estimated_cost_usd, summary.spent.usd) == (
        0.25,
        1,
        0.25,
    )


def test_a_dollar_limit_with_no_price_is_refused_before_any_call(mode):
    client = FakeClient("Unsent.", model="mystery")
    with pytest.raises(ConfigurationError, match="price of fake:mystery"):
        mode.run(Agent(client=client, spend_limit=SpendLimit(usd=1), hooks=[CentPerToken()]))
    assert client.requests == []


@pytest.mark.parametrize("limit", [SpendLimit(tokens=99), SpendLimit(usd=9)])
def test_a_reply_without_usage_is_never_counted_as_free(mode, limit):
    client = FakeClient(reply(call("add", a=1, b=1), usage=Usage()), "Unsent.")
    with pytest.raises(ConfigurationError, match="reported no usage") as caught:
        mode.run(Agent([add], client=client, spend_limit=limit, hooks=[CentPerToken()]))
    assert (len(client.requests), caught.value.summary.spent.usd) == (1, None)


def test_a_sub_agent_is_linked_to_its_parent_and_counted(mode):
    def whose(deps: str) -> str:
        return deps

    summaries, inner = Summaries(), FakeClient(call("whose"), "Researched.")
    child = Agent([whose], client=inner, name="research", hooks=[summaries])
    outer = FakeClient(call("research", task="Look it up."), "Done.")
    parent = Agent([child.as_tool("Researches.")], client=outer, deadline_seconds=50, deps="shop")
    result = mode.run(parent, correlation_id="order-7")
    [summary] = summaries
    assert results(result.transcript)[0].content == "Researched."
    assert inner.requests[1].messages[-1].tool_results[0].content == "shop"
    assert (summary.parent_id, summary.correlation_id) == (
        result.summary.conversation_id,
        "order-7",
    )
    assert summary.deadline_seconds <= 50
    assert (result.summary.usage.total_tokens, result.summary.spent.tokens) == (30, 60)


def test_a_parents_limit_and_prices_cover_an_agent_that_any_tool_runs(mode):
    summaries = Summaries()
    child = Agent([add], client=adding(), hooks=[summaries])
    delegate = tool(lambda: child.run("Add."), name="delegate")
    limit, outer = SpendLimit(usd=0.4), FakeClient(call("delegate"), "Unsent.")
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(Agent([delegate], client=outer, spend_limit=limit, hooks=[CentPerToken()]))
    assert [(each.status, each.iterations) for each in summaries] == [("spend_limit", 2)]
    assert (caught.value.summary.status, caught.value.summary.spent.tokens) == ("spend_limit", 45)


def test_a_sub_agent_on_a_thread_stops_when_its_parent_does(mode):
    interrupted, ended, waiting = threading.Event(), threading.Event(), threading.Event()

    def late(request):
        waiting.set()
        interrupted.wait()
        return call("add", a=1, b=1)

    def delegate() -> None:
        try:
            Agent([add], client=FakeClient(late, "Unsent."), hooks=[summaries]).run("Add.")
        finally:
            ended.set()

    def interrupt() -> None:
        waiting.wait()
        raise KeyboardInterrupt

    summaries, outer = Summaries(), FakeClient([call("delegate"), call("interrupt")])
    with pytest.raises(KeyboardInterrupt):
        mode.run(Agent([delegate, interrupt], client=outer))
    interrupted.set()
    assert ended.wait(20)
    assert [(each.status, each.tool_calls) for each in summaries] == [("cancelled", {})]


def test_a_sub_agent_needs_a_name():
    with pytest.raises(ConfigurationError, match="needs a name"):
        Agent(client=FakeClient()).as_tool("Helps.")
