"""However a run ends, its item in a batch is collected later, and never paid for twice."""

import subprocess
import sys
import time
from threading import Event, Thread

import pytest
from agentloop_sqlite import SQLiteStore
from waits import wait_until

from agentloop import Agent, Transcript
from agentloop.errors import LoopBudgetExceeded, ProviderError, RunCancelled, StoreError
from agentloop.testing import FakeClient, Reply

pytestmark = pytest.mark.lengthy

PROGRAM = """
import asyncio, os, sys
from agentloop import Agent, Settings, build_client
from agentloop_batch import Batched
from agentloop_sqlite import SQLiteStore

async def main():
    inner = build_client(Settings.from_env(os.environ))
    client = Batched(inner, gather_seconds=60, max_items=3, poll_seconds=0.01)
    agent = Agent(client=client, store=SQLiteStore(sys.argv[1]))
    await asyncio.gather(*(agent.arun(prompt, conversation_id=prompt) for prompt in "abc"))

asyncio.run(main())
"""


@pytest.mark.parametrize("moment", ["before it exists", "before its id is known", "as it runs"])
def test_a_killed_process_finds_its_batch_again(provider, tmp_path, moment):
    Agent(client=provider.client()).run("earlier")
    same_size = provider.client(max_items=3, gather_seconds=60)
    provider.run_all(Agent(client=same_size), "xyz")
    apis, submitted = provider.apis, Event()

    def create(request):
        reply = Reply({}) if moment == "before it exists" else apis(request)
        submitted.set()
        return reply if moment == "as it runs" else Reply({}, end="hang")

    provider.on_creation(create)
    apis.paused, command = True, [sys.executable, "-c", PROGRAM, tmp_path / "store.db"]
    with subprocess.Popen(command, env=provider.env) as process:
        try:
            assert submitted.wait(60)
            if moment == "as it runs":
                wait_until(lambda: provider.server.requests[-1].path.endswith("batch_2"))
        finally:
            process.kill()
    provider.server.default, apis.paused = apis, False
    with SQLiteStore(tmp_path / "store.db") as store:
        # The system prompt differs too, as one with the time in it would.
        results = Agent(client=provider.client(), store=store, system="Later.").recover()
        assert {name: each.text for name, each in results.items()} == dict(
            zip("abc", "ABC", strict=True)
        )
        assert [store.load(name).usage.total_tokens for name in "abc"] == [15] * 3
        assert not any(store.load(name).notes for name in "abc")
    assert sorted(each for batch in provider.prompts()[2:] for each in batch) == list("abc")


def test_recovered_conversations_all_share_one_batch(provider, tmp_path):
    with SQLiteStore(tmp_path / "store.db") as store:
        for number in range(20):
            with pytest.raises(KeyboardInterrupt):
                Agent(client=FakeClient(KeyboardInterrupt), store=store).run(str(number))
        client = provider.client(max_items=20, gather_seconds=60)
        assert len(Agent(client=client, store=store).recover()) == 20
    assert [len(batch) for batch in provider.prompts()] == [20]


def waiting_transcript(provider):
    """That of a run which was cancelled while its batch was at work."""
    provider.apis.paused, polled = True, Event()
    agent = Agent(client=provider.client(on_progress=lambda batch: polled.set()))
    with agent.stream("a") as stream:
        Thread(target=lambda: polled.wait(30) and stream.cancel()).start()
        with pytest.raises(RunCancelled):
            list(stream)
    provider.apis.paused = False
    return Transcript.model_validate_json(stream.transcript.model_dump_json())


def test_a_cancel_or_a_deadline_leaves_the_item_to_be_collected(claude, mode):
    transcript, agent = waiting_transcript(claude), Agent(client=claude.client())
    claude.apis.paused = True
    with pytest.raises(LoopBudgetExceeded, match="deadline"):
        mode.run(agent.replace(deadline_seconds=0.1), transcript)
    claude.apis.paused = False
    assert mode.run(agent, transcript).text == "A"
    assert claude.prompts() == [["a"]]


def test_a_call_whose_run_has_ended_is_not_submitted(claude):
    agent = Agent(client=claude.client(gather_seconds=60, max_items=2))
    with pytest.raises(LoopBudgetExceeded):
        agent.replace(deadline_seconds=0.2).run("a")
    assert agent.run("b") == "B"
    assert claude.prompts() == [["b"]]


def test_a_reply_that_the_conversation_has_passed_is_counted_and_not_used(provider):
    transcript = waiting_transcript(provider)
    transcript.add_user_message("Something else.")
    result = Agent(client=provider.client()).run_result(transcript)
    assert [(each.outcome, each.usage.service_tier) for each in transcript.charges] == [
        ("failed", "batch"),
        ("kept", "batch"),
    ]
    assert result.summary.spent.tokens == 30
    assert len(provider.prompts()) == 2


def test_a_fork_has_a_call_of_its_own(claude):
    fork = waiting_transcript(claude).fork()
    assert Agent(client=claude.client()).run_result(fork).summary.spent.tokens == 15
    assert claude.prompts() == [["a"], ["a"]]


def test_a_batch_that_is_gone_is_sent_again_only_once_its_results_have_lapsed(claude, monkeypatch):
    transcript, agent = waiting_transcript(claude), Agent(client=claude.client())
    claude.apis.batches[0].id = "of another workspace"
    with pytest.raises(ProviderError, match="batch_0 could not be read"):
        agent.converse(transcript)
    assert len(claude.prompts()) == 1
    monkeypatch.setattr(time, "time", lambda now=time.time: now() + 30 * 86_400)
    assert agent.run_result(transcript).text == "A"


def test_an_item_whose_ticket_cannot_be_stored_is_not_submitted(claude, tmp_path):
    class Full(SQLiteStore):
        def claim(self, context):
            claim = super().claim(context)

            def append(entries, write=claim.append):
                if context.conversation_id == '"b"' and "ticket" in repr(entries):
                    raise OSError("The disk is full.")
                write(entries)

            claim.append = append
            return claim

    with Full(tmp_path / "store.db") as store:
        agent = Agent(client=claude.client(gather_seconds=60, max_items=3), store=store)
        a, b, c = claude.run_all(agent, "abc")
    assert (a.text, type(b), c.text) == ("A", StoreError, "C")
    assert claude.prompts() == [["a", "c"]]
