"""Sub-agents as part of their parent's conversation, and handoffs."""

import asyncio
import contextvars
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from agentloop_sqlite import SQLiteStore
from pydantic import BaseModel
from scenes import Summaries, add, hook, pause, results, saved

from agentloop import Agent, Allow, Deny, SpendLimit, Transcript, events, tool
from agentloop.errors import ConfigurationError, LoopBudgetExceeded, ProviderUnavailable
from agentloop.testing import FakeClient, call


def pay(cents: int, deps: list) -> str:
    deps.append(cents)
    return "paid"


def team(paid, clerk_replies, lead_replies, **arguments):
    tools = [pay, tool(pay, name="refund", needs_approval=True)]
    clerk = Agent(tools, name="clerk", client=FakeClient(*clerk_replies))
    client = FakeClient(*lead_replies)
    return Agent([clerk.as_tool("Pays.")], name="lead", client=client, deps=paid, **arguments)


@pytest.mark.parametrize("stored", [False, True])
def test_a_sub_agents_pause_stops_the_tree_and_the_decision_reaches_it(mode, tmp_path, stored):
    paid, refund = [], call("refund", cents=900)
    with SQLiteStore(tmp_path / "a.db") as opened:
        store = opened if stored else None
        first = team(paid, [call("pay", cents=1), refund], [call("clerk", task="t")], store=store)
        paused = pause(mode, first, conversation_id="c")
        assert paused.calls == (refund,)
        second = team(paid, ["Refunded."], ["Done."], store=store)
        start = Transcript() if stored else saved(paused.transcript)
        assert pause(mode, second, start, conversation_id="c").calls == (refund,)
        decisions = {refund.id: Allow(arguments={"cents": 5})}
        transcript = mode.run(second, start, conversation_id="c", decisions=decisions).transcript
    assert (paid, results(transcript)[0].content) == ([1, 5], "Refunded.")
    assert transcript.usage.total_tokens == 5 * 15


def test_an_invalid_edit_for_a_sub_agent_leaves_it_waiting(mode):
    refund = call("refund", cents=900)
    lead = team([], [refund], [call("clerk", task="t")])
    transcript = pause(mode, lead).transcript
    with pytest.raises(ConfigurationError, match="cents"):
        mode.run(lead, transcript, decisions={refund.id: Allow(arguments={"cents": "some"})})
    assert transcript.waiting_calls() == [refund]


def test_two_sub_agents_whose_server_numbers_calls_alike_get_their_own_decisions(mode):
    same = call("refund", cents=1).model_copy(update={"id": "call_0"})
    paid = []
    lead = team(paid, [same, same, "A.", "B."], [[call("clerk", task=t) for t in "ab"], "Done."])
    paused = pause(mode, lead)
    one, other = (each.id for each in paused.calls)
    mode.run(lead, paused.transcript, decisions={one: True, other: False})
    assert paid == [1]


def test_a_sub_agent_that_meets_the_parents_limit_goes_on_where_it_was(mode):
    paid, limit = [], SpendLimit(tokens=30)
    lead = team(
        paid, [call("pay", cents=1), "Paid."], [call("clerk", task="t"), "Done."], spend_limit=limit
    )
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(lead)
    transcript = mode.run(lead, saved(caught.value.transcript)).transcript
    assert (paid, results(transcript)[0].content) == ([1], "Paid.")


def test_a_sub_agent_that_meets_the_parents_deadline_goes_on_where_it_was(mode):
    paid, over = [], threading.Event()
    replies = [call("pay", cents=1), lambda _: over.wait(20) and "Late.", "Paid."]
    lead = team(paid, replies, [call("clerk", task="t"), "Done."])
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(lead.replace(deadline_seconds=1))
    over.set()
    transcript = mode.run(lead, saved(caught.value.transcript)).transcript
    assert (paid, results(transcript)[0].content) == ([1], "Paid.")


def test_a_sub_agent_that_fails_after_acting_says_so(mode):
    lead = team(
        [], [call("pay", cents=1), ProviderUnavailable("Down.")], [call("clerk", task="t"), "Done."]
    )
    (result,) = results(mode.run(lead).transcript)
    assert (result.is_error, "already called pay" in result.content) == (True, True)


@pytest.mark.parametrize("idempotent", [False, True])
def test_a_tool_that_runs_an_agent_by_hand_pauses_only_if_it_may_run_again(mode, idempotent):
    paid, refund = [], call("refund", cents=2)
    replies = "First.", refund, "Second."
    clerk = Agent(
        [tool(pay, name="refund", needs_approval=True)], client=FakeClient(*replies), deps=paid
    )
    both = tool(lambda: clerk.run("one") + clerk.run("two"), name="both", idempotent=idempotent)
    lead = Agent([both], client=FakeClient(call("both"), "Done."))
    if idempotent:
        transcript = mode.run(
            lead, saved(pause(mode, lead).transcript), decisions={refund.id: True}
        ).transcript
        assert (paid, results(transcript)[0].content) == ([2], "First.Second.")
    else:
        assert (paid, "cannot be paused" in results(mode.run(lead).transcript)[0].content) == (
            [],
            True,
        )


def test_a_sub_agents_events_come_under_its_call_and_its_output_is_typed(mode):
    class Sum(BaseModel):
        total: int

    inner = Agent([add], name="inner", client=FakeClient(call("add", a=1, b=2), '{"total": 3}'))
    delegate, seen = call("inner", task="t"), []
    lead = Agent(
        [inner.as_tool("Adds.", output_type=Sum, ends_run=True)], client=FakeClient(delegate)
    )
    result = mode.run(lead, events=seen)
    assert result.output == mode.run(lead, saved(result.transcript)).output == Sum(total=3)
    inside = [each for each in seen if isinstance(each, events.SubAgentEvent)]
    kinds = {type(each.event) for each in inside if each.call == delegate}
    wanted = {events.ToolFinished, events.TextDelta, events.ConversationEnded}
    assert wanted <= kinds if mode.streamed else not kinds


@pytest.mark.parametrize("delay", [None, 0, 0.05])
def test_a_task_that_outlives_its_tool_is_a_sub_agent_whenever_it_begins(delay):
    async def job():
        if delay is not None:
            await asyncio.sleep(delay)
        return await Agent([tool(work)], client=FakeClient(call("work"), "Done.")).arun_result("Go")

    async def work() -> None:
        await asyncio.sleep(0.1)

    async def main():
        tasks = []

        async def start() -> None:
            tasks.append(asyncio.create_task(job()))

        lead = Agent(
            [tool(start, timeout_seconds=0.05)], client=FakeClient(call("start"), "Begun.")
        )
        await lead.arun("Go", conversation_id="c")
        return await tasks[0]

    summary = asyncio.run(main()).summary
    assert (summary.status, summary.parent_id) == ("completed", "c")


def test_a_thread_pool_has_the_scope_only_if_given_the_context(mode):
    summaries = Summaries()
    inner = Agent(client=FakeClient("A.", "B."), hooks=[summaries])

    def fan_out() -> None:
        with ThreadPoolExecutor(1) as pool:
            pool.submit(inner.run, "Alone").result()
            pool.submit(contextvars.copy_context().run, inner.run, "Within").result()

    mode.run(Agent([fan_out], client=FakeClient(call("fan_out"), "Done.")), conversation_id="c")
    assert [summary.parent_id for summary in summaries] == [None, "c"]


def desk(lead_replies, billing_replies, paid):
    triage = Agent(name="triage", system="Triage.", client=FakeClient(*lead_replies), deps=paid)
    billing = Agent(
        [tool(pay, needs_approval=True), triage.as_handoff("For the rest.")],
        name="billing",
        system="Invoices.",
        client=FakeClient(*billing_replies, name="other"),
    )
    return triage.replace(tools=[billing.as_handoff("For invoices."), add])


def test_a_handoff_lasts_through_a_pause_and_later_runs_and_can_be_handed_back(mode):
    paid, seen, payment = [], [], call("pay", cents=3)
    both = [call("billing"), call("add", a=1, b=1), call("billing")]
    paused = pause(mode, desk([both], [payment], paid), events=seen)
    assert [r.is_error for r in results(paused.transcript)] == [False, False, True]
    assert (paused.transcript.agent, paused.summary.handoffs) == ("billing", ("billing",))
    assert (events.HandedOff("billing", "triage") in seen) == mode.streamed

    def as_billing(request):
        assert (request.system, request.messages[0].text) == ("Invoices.", "Go")
        return "Paid."

    agent = desk([call("add", a=2, b=2), "Four."], [as_billing, call("triage")], paid)
    transcript = mode.run(agent, saved(paused.transcript), decisions={payment.id: True}).transcript
    transcript.add_user_message("And 2+2?")
    assert (mode.run(agent, transcript).text, paid) == ("Four.", [3])
    assert results(transcript)[-1].content == "4"


def test_after_a_handoff_a_summary_names_the_model_that_answered(mode):
    billing = Agent(name="billing", client=FakeClient("Paid.", "Bye.", name="big", model="b-1"))
    triage = Agent([billing.as_handoff("For invoices.")], client=FakeClient(call("billing")))
    first = mode.run(triage)
    first.transcript.add_user_message("Thanks")
    for summary in first.summary, mode.run(triage, saved(first.transcript)).summary:
        assert (summary.provider, summary.model) == ("big", "b-1")


def test_handoffs_stay_within_the_runs_limits_and_guards(mode):
    paid = []
    agent = desk(
        [call("billing") for _ in range(9)], [call("pay", cents=1), *[call("triage")] * 9], paid
    )
    guard = hook(before_tool=lambda call: Deny() if call.tool_name == "pay" else None)
    with pytest.raises(LoopBudgetExceeded) as caught:
        mode.run(agent.replace(max_iterations=6), hooks=[guard])
    assert (caught.value.summary.iterations, paid) == (6, [])
    with pytest.raises(ConfigurationError, match="handed to"):
        mode.run(Agent(client=FakeClient()), caught.value.transcript)


def test_recover_goes_on_with_its_own_conversations_only(tmp_path):
    class Killed(BaseException):
        pass

    with SQLiteStore(tmp_path / "a.db") as store:
        paid = []
        for name in ("lead", "other"):
            lead = team(
                paid, [call("pay", cents=1), Killed], [call("clerk", task="t")], store=store
            )
            with pytest.raises(Killed):
                lead.replace(name=name).run("Go", conversation_id=name)
        with lead.replace(name="lead").stream("Go", conversation_id="stopped") as stream:
            stream.cancel()
        with pytest.raises(ConfigurationError):
            lead.replace(name="lead").converse(
                Transcript(), conversation_id="stopped", decisions={"x": True}
            )
        again = team(None, ["Paid."], ["Done."], store=store)
        outcomes = again.recover(lambda info: {"deps": paid})
        assert {key: each.text for key, each in outcomes.items()} == {"lead": "Done."}
        assert (paid, asyncio.run(again.arecover())) == ([1, 1], {})


def leave_unfinished(store, count):
    for number in range(count):
        agent = Agent(client=FakeClient(KeyboardInterrupt), store=store)
        with pytest.raises(KeyboardInterrupt):
            agent.run("Go", conversation_id=str(number))


@pytest.mark.parametrize("is_async", [False, True])
def test_recover_runs_conversations_side_by_side(tmp_path, is_async):
    together = threading.Barrier(3)

    def answer(request):
        together.wait(60)
        return "Done."

    with SQLiteStore(tmp_path / "a.db") as store:
        leave_unfinished(store, 7)
        agent = Agent(client=FakeClient(*[answer] * 6), store=store)

        def options(info):
            assert threading.current_thread() is threading.main_thread()
            return {"deps": 1 / int(info.id)}

        if is_async:
            outcomes = asyncio.run(agent.arecover(options, at_once=3))
        else:
            outcomes = agent.recover(options, at_once=3)
        assert list(outcomes) == list("0123456")
        assert isinstance(outcomes.pop("0"), ZeroDivisionError)
        assert [each.text for each in outcomes.values()] == ["Done."] * 6


@pytest.mark.parametrize("is_async", [False, True])
def test_a_recovery_that_is_interrupted_stops_its_runs_and_can_be_made_again(tmp_path, is_async):
    tasks = []

    def interrupt():
        if is_async:
            tasks[0].get_loop().call_soon_threadsafe(tasks[0].cancel)
        else:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    async def recover_async():
        tasks.append(asyncio.current_task())
        await agent.arecover(at_once=2)

    together, over = threading.Barrier(2, action=interrupt), threading.Event()

    def hang(request):
        together.wait(60)
        over.wait(60)

    with SQLiteStore(tmp_path / "a.db") as store:
        leave_unfinished(store, 3)
        agent = Agent(client=FakeClient(hang, hang), store=store)
        with pytest.raises(asyncio.CancelledError if is_async else KeyboardInterrupt):
            asyncio.run(recover_async()) if is_async else agent.recover(at_once=2)
        over.set()
        assert [info.status for info in store.conversations()] == ["cancelled"] * 3
        outcomes = agent.replace(client=FakeClient(*["Done."] * 3)).recover()
        assert [each.text for each in outcomes.values()] == ["Done."] * 3


@pytest.mark.parametrize("moment", ["options", "claim"])
def test_recover_leaves_a_conversation_that_another_process_has_just_finished(tmp_path, moment):
    def finish_elsewhere(now):
        if now == moment:
            Agent(client=FakeClient("Done."), store=other).recover()

    class Late(SQLiteStore):
        def claim(self, context):
            finish_elsewhere("claim")
            return super().claim(context)

    async def options(info):
        await asyncio.to_thread(finish_elsewhere, "options")
        return {}

    with Late(tmp_path / "a.db") as store, SQLiteStore(tmp_path / "a.db") as other:
        leave_unfinished(other, 1)
        assert Agent(client=FakeClient(), store=store).recover(options) == {}
        assert store.info("0").status == "completed"
        assert [each.status for each in store.summaries("0")].count("completed") == 1


def test_a_sub_agent_that_version_1_left_midway_is_not_begun_again(mode):
    paid, delegate = [], call("clerk", task="t")
    messages = [
        {"role": "user", "content": [{"type": "text", "text": "Go"}]},
        {"role": "assistant", "content": [delegate.model_dump()]},
    ]
    old = json.dumps({"version": 1, "messages": messages, "started_calls": [delegate.id]})
    lead = team(paid, [call("pay", cents=1), "Paid."], ["Done."])
    (result,) = results(mode.run(lead, Transcript.model_validate_json(old)).transcript)
    assert (paid, "outcome is unknown" in result.content) == ([], True)


def test_a_tool_that_gives_its_stopped_sub_agent_another_prompt_is_refused(mode):
    paid, refund, tries = [], call("refund", cents=2), count()
    tools = [pay, tool(pay, name="refund", needs_approval=True)]
    clerk = Agent(tools, client=FakeClient(call("pay", cents=1), refund), deps=paid)
    vary = tool(lambda: clerk.run(f"Try {next(tries)}"), name="vary", idempotent=True)
    lead = Agent([vary], client=FakeClient(call("vary"), "Done."))
    transcript = mode.run(
        lead, pause(mode, lead).transcript, decisions={refund.id: True}
    ).transcript
    assert (paid, "another prompt" in results(transcript)[0].content) == ([1], True)


def test_handoffs_to_two_agents_of_one_name_are_refused():
    base = Agent(client=FakeClient(), name="billing")
    eu, us = (base.replace(system=region).as_handoff("", name=region) for region in ("eu", "us"))
    for name, tools in ("triage", [eu, us]), ("billing", [eu]):
        with pytest.raises(ConfigurationError, match="two agents named 'billing'"):
            base.replace(name=name, tools=tools)


def test_a_bad_edit_of_a_sub_agents_call_leaves_the_conversation_waiting(mode, tmp_path):
    paid, payment = [], call("pay", cents=3)
    clerk = Agent([tool(pay, needs_approval=True)], client=FakeClient(payment), name="clerk")
    with SQLiteStore(tmp_path / "a.db") as store:
        client = FakeClient(call("clerk", task="t"))
        lead = Agent([clerk.as_tool("Pays.")], client=client, deps=paid, store=store)
        pause(mode, lead, conversation_id="c")
        for decisions, problem in (
            ({payment.id: Allow(arguments={"cents": "many"})}, "cannot be used"),
            ({"other": True}, rf"\(waiting: {payment.id}\)"),
        ):
            with pytest.raises(ConfigurationError, match=problem):
                mode.run(lead, Transcript(), conversation_id="c", decisions=decisions)
            assert (store.info("c").status, paid) == ("awaiting_approval", [])
