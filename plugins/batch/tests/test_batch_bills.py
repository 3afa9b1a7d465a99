"""With guards, fallbacks and sub-agents, each item that is billed is counted, and only once."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentloop_sqlite import SQLiteStore
from waits import wait_until

from agentloop import Agent, Compaction, Deny, Fallback, Transcript, hookimpl
from agentloop.client import Wrapper
from agentloop.errors import AuthError, Blocked, LoopBudgetExceeded, ProviderUnavailable
from agentloop.testing import FakeClient, Reply, call
from agentloop.transcript import TextPart

pytestmark = pytest.mark.lengthy


def batch_tokens(transcript):
    usages = [charge.usage for charge in transcript.charges]
    return sum(usage.total_tokens for usage in usages if usage.service_tier == "batch")


def cancel_when(is_time, run):
    async def main():
        task = asyncio.create_task(run)
        await asyncio.to_thread(wait_until, is_time)
        task.cancel()
        await asyncio.gather(task, return_exceptions=True)

    asyncio.run(main())


class SlowAtFirst:
    asked = 0

    @hookimpl
    async def after_response(self, response):
        self.asked += 1
        if self.asked == 1:
            await asyncio.sleep(60)
        return response.model_copy(update={"content": (TextPart(text=f"<{response.text}>"),)})


@pytest.mark.parametrize("stop", ["cancel", "deadline"])
def test_a_run_that_stops_during_a_guard_collects_the_same_reply(claude, stop):
    guard, transcript = SlowAtFirst(), Transcript()
    transcript.add_user_message("a")
    agent = Agent(client=claude.client(), hooks=[guard])
    if stop == "cancel":
        cancel_when(lambda: guard.asked, agent.aconverse(transcript))
    else:
        with pytest.raises(LoopBudgetExceeded):
            agent.replace(deadline_seconds=2).converse(transcript)
    assert agent.run_result(transcript).text == "<A>"
    assert (claude.prompts(), batch_tokens(transcript), guard.asked) == ([["a"]], 15, 2)


def test_a_blocked_reply_is_counted_and_not_collected_again(claude, mode):
    class Refuse:
        @hookimpl
        def after_response(self):
            return Deny("No.")

    with pytest.raises(Blocked) as blocked:
        mode.run(Agent(client=claude.client(), hooks=[Refuse()]), "a")
    assert (batch_tokens(blocked.value.transcript), blocked.value.transcript.notes) == (15, {})


def test_one_refused_look_is_outlasted(provider):
    def create(request):
        provider.server.add(Reply({}, 401))
        return provider.apis(request)

    provider.on_creation(create)
    assert Agent(client=Fallback(provider.client(), FakeClient())).run("a") == "A"


def test_no_fallback_follows_while_an_item_cannot_be_read(provider):
    apis, plain = provider.apis, FakeClient("Full price.")
    provider.server.default = lambda each: Reply({}, 401) if each.method == "GET" else apis(each)
    agent = Agent(client=Fallback(provider.client(), plain))
    with pytest.raises(AuthError) as refused:
        agent.run("a")
    provider.server.default = apis
    result = agent.run_result(refused.value.transcript)
    assert (result.text, batch_tokens(result.transcript)) == ("A", 15)
    assert (provider.prompts(), plain.requests) == ([["a"]], [])


class Impatient(Wrapper):
    """Gives way after a fortieth of the time, so that a busy machine has plenty for the rest."""

    def exchange(self, request, call):
        for _ in range(16):
            call = call.leaving_time()
        return self.clients[0].ask(request, call)


def with_fallback(client, seconds):
    return Agent(client=Fallback(client, FakeClient("Full price.")), deadline_seconds=seconds)


def hurried(client):
    return with_fallback(Impatient(client), 90)


def test_a_slow_batch_is_cancelled_in_time_for_the_fallback(provider):
    provider.apis.paused = True
    result = hurried(provider.client(poll_seconds=600)).run_result("a")
    assert (result.text, result.transcript.notes) == ("Full price.", {})
    assert [list(batch.replies.values()) for batch in provider.apis.batches] == [["cancelled"]]


def test_a_call_that_gives_way_while_it_is_gathered_is_not_sent(claude):
    client = claude.client(gather_seconds=60, max_items=2)
    assert hurried(client).run("a") == "Full price."
    assert with_fallback(client, 600).run("b") == "B"
    assert claude.prompts() == [["b"]]


@pytest.mark.parametrize("ends", [True, False])
def test_an_item_that_a_cancel_does_not_stop_is_used_and_not_bought_again(claude, ends):
    def answer(request):
        if not request.path.endswith("/cancel"):
            return claude.apis(request)
        claude.apis.paused = not ends
        return Reply({})

    claude.server.default, claude.apis.paused = answer, True
    agent, transcript = hurried(claude.client()), Transcript()
    transcript.add_user_message("a")
    if not ends:
        with pytest.raises(LoopBudgetExceeded):
            with_fallback(claude.client(), 3).converse(transcript)
        claude.apis.paused = False
    assert agent.run_result(transcript).text == "A"
    assert transcript.usage.total_tokens == batch_tokens(transcript) == 15


def test_a_cancel_costs_no_other_run_its_discount(claude):
    client, claude.apis.paused = claude.client(gather_seconds=0.5), True
    with ThreadPoolExecutor(2) as threads:
        later = threads.submit(with_fallback(client, 600).run, "b")
        patient = threads.submit(Agent(client=client).run, "c")
        try:
            assert hurried(client).run("a") == "Full price."
        finally:
            claude.apis.paused = False
        assert (later.result(), patient.result()) == ("B", "C")
    assert sorted(claude.prompts()) == [["a", "b"], ["b"], ["c"]]


@pytest.mark.parametrize("depth", [1, 2])
def test_the_item_of_a_sub_agent_that_was_given_up_is_counted_once(provider, tmp_path, depth):
    polls = []
    agent = Agent(
        name="sub", client=Fallback(provider.client(on_progress=polls.append), FakeClient())
    )
    for _ in range(depth):
        client = FakeClient(call("sub", task="a"), *["Done."] * 4)
        agent = Agent([agent.as_tool("Helps.")], name="sub", client=client)
    with SQLiteStore(tmp_path / "store.db") as store:
        agent, provider.apis.paused = agent.replace(store=store), True
        cancel_when(lambda: polls, agent.arun("Go.", conversation_id="c"))
        early = agent.run_result("Never mind.", conversation_id="c").transcript
        provider.apis.paused = False
        fork = agent.run_result(early.fork()).transcript
        assert batch_tokens(early) == batch_tokens(fork) == 0
        for own_tokens in (30, 15):
            summary = agent.run_result("And now?", conversation_id="c").summary
            assert summary.usage.total_tokens == summary.spent.tokens == own_tokens
            assert batch_tokens(store.load("c")) == 15
        [[sub]] = store.load("c").sub_agents.values()
    assert (batch_tokens(sub), provider.prompts()) == (15, [["a"]])


def leave_in_batch(provider, polls, run):
    """Cancel a run while its batch is at work, and then let batches end."""
    provider.apis.paused = True
    polls.clear()
    cancel_when(lambda: polls, run)
    provider.apis.paused = False


@pytest.mark.parametrize(("new_prompt", "items"), [(None, 1), ("And now?", 2)])
def test_a_later_client_of_a_fallback_gets_to_collect_its_item(claude, new_prompt, items):
    polls, transcript = [], Transcript()
    transcript.add_user_message("a")
    first = FakeClient(ProviderUnavailable("Down."), "Up again.")
    agent = Agent(client=Fallback(first, Fallback(claude.client(on_progress=polls.append))))
    leave_in_batch(claude, polls, agent.aconverse(transcript))
    if new_prompt:
        transcript.add_user_message(new_prompt)
    assert agent.run_result(transcript).text == "A"
    assert (len(claude.prompts()), batch_tokens(transcript)) == (items, 15 * items)
    transcript.add_user_message("Once more.")
    assert agent.run_result(transcript).text == "Up again."


@pytest.mark.parametrize("has_store", [False, True])
def test_a_summarisers_item_is_collected_when_its_parent_is_resumed(claude, tmp_path, has_store):
    polls, client = [], FakeClient("Long. " * 1000, "Short.", "Done.")
    with SQLiteStore(tmp_path / "store.db") as store:
        scribe = Agent(
            client=claude.client(on_progress=polls.append), store=store if has_store else None
        )
        agent = Agent(client=client, store=store, hooks=[Compaction(1000, summariser=scribe)])
        agent.run("Begin.", conversation_id="c")
        leave_in_batch(claude, polls, agent.arun("Go on.", conversation_id="c"))
        agent.converse(Transcript(), conversation_id="c")
        stored = store.load("c")
    assert "LONG. LONG." in client.requests[-1].messages[0].text
    assert (len(claude.prompts()), batch_tokens(stored)) == (1, 15)
    assert list(stored.notes) == ["compaction"]


class Consults:
    """Asks another agent some questions at once, before each request."""

    def __init__(self, agent, *questions):
        self.agent, self.questions = agent, questions

    @hookimpl
    async def prepare_request(self):
        await asyncio.gather(*map(self.agent.arun, self.questions))


@pytest.mark.parametrize(("resume", "batches"), [("as it was", 1), ("other questions", 2)])
def test_the_runs_of_a_hook_each_have_their_item_counted_once(claude, resume, batches):
    polls, transcript = [], Transcript()
    transcript.add_user_message("Go.")
    client = claude.client(gather_seconds=60, max_items=3, on_progress=polls.append)
    hook = Consults(Agent(client=client), "secret", "secret", "b")
    agent = Agent(client=FakeClient("Done.", "Done."), hooks=[hook])
    leave_in_batch(claude, polls, agent.aconverse(transcript))
    assert "secret" not in transcript.model_dump_json()
    fork = transcript.fork()
    if resume == "other questions":
        transcript.add_user_message("Something else.")
        hook.questions = "xyz"
    agent.converse(transcript)
    assert (len(claude.prompts()), batch_tokens(transcript)) == (batches, 45 * batches)
    assert transcript.notes == {}
    agent.converse(fork)
    assert (len(claude.prompts()), batch_tokens(fork)) == (batches + 1, 45)
