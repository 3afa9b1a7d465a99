"""Keeping, continuing, listing and deleting conversations."""

import asyncio
import sqlite3
from contextlib import closing

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import add, reply, results

from agentloop import Agent
from agentloop.errors import ConfigurationError, StoreError
from agentloop.provider import StopReason
from agentloop.testing import FakeClient, call
from agentloop.transcript import Origin


def agent_on(store, *replies, tools=(add,), **arguments):
    return Agent(tools, client=FakeClient(*replies), store=store, **arguments)


def ids(listed):
    return [info.id for info in listed]


def test_a_conversation_goes_on_from_its_id_and_keeps_each_summary(mode, store, path):
    paused = reply("Let me see. ", stop=StopReason.PAUSED)
    agent = agent_on(store, call("add", a=1, b=2), "3", paused, "Still 3.")
    first = mode.run(agent, "1 + 2?", conversation_id="sums")
    second = mode.run(agent, "Sure?", conversation_id="sums")
    assert second.transcript.messages[:4] == first.transcript.messages
    with SQLiteStore(path) as reopened:
        assert "sums" in reopened
        assert reopened.load("sums") == second.transcript
        assert reopened.summaries("sums") == [first.summary, second.summary]


def test_a_call_is_stored_as_started_before_it_runs(mode, store, path):
    def peek() -> str:
        with SQLiteStore(path) as other:
            return f"{other.load('c').started_calls} {other.conversations()[0].status}"

    result = mode.run(
        agent_on(store, asked := call("peek"), "Done.", tools=[peek]), conversation_id="c"
    )
    assert results(result.transcript)[0].content == f"{[asked.id]} running"


def test_a_transcript_that_is_ahead_of_the_store_is_caught_up(store):
    origin = Origin(provider="fake", api="own", model="m", raw=("a", "tuple"))
    agent = agent_on(store, reply("Hi.", origin=origin), "Bye.")
    transcript = agent.run_result("Hello", conversation_id="c").transcript
    transcript.add_user_message("Goodbye")
    agent.converse(transcript, conversation_id="c")
    assert [message.text for message in store.load("c").messages] == [
        "Hello",
        "Hi.",
        "Goodbye",
        "Bye.",
    ]


@pytest.mark.parametrize(
    ("option", "complaint"), [({"status": "done"}, "completed"), ({"limit": -1}, "limit")]
)
def test_a_wrong_filter_is_an_error_and_not_an_empty_list(store, option, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        store.conversations(**option)


def test_deleting_erases_the_content_from_every_file(store, path):
    agent = agent_on(store, "Hi.", "Hi.")
    agent.run("canary " * 2000, conversation_id="secret")
    agent.run("Hello", conversation_id="other")
    assert any(b"canary" in file.read_bytes() for file in path.parent.iterdir())
    store.delete("secret")
    assert not any(b"canary" in file.read_bytes() for file in path.parent.iterdir())
    assert ids(store.conversations()) == ["other"]


@pytest.mark.lengthy
def test_a_locked_file_holds_up_neither_the_deadline_nor_the_event_loop(store, path):
    async def ticks_during_the_run():
        run, ticks = asyncio.create_task(agent.arun("Hello")), 0
        while not run.done():
            await asyncio.sleep(0.01)
            ticks += 1
        with pytest.raises(StoreError, match="deadline"):
            run.result()
        return ticks

    agent = agent_on(store, "Hi.", deadline_seconds=0.1)
    with closing(sqlite3.connect(path)) as outsider:
        outsider.execute("BEGIN IMMEDIATE")
        assert asyncio.run(ticks_during_the_run()) > 3


def test_reads_and_writes_take_no_more_steps_in_a_larger_store(path, monkeypatch):
    steps, connect = [], sqlite3.connect

    def counting(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(None), 1)
        return connection

    def cost_after(more):
        for _ in range(more):
            agent_on(store, "Hi.").run("Hello", correlation_id="all")
        steps.clear()
        agent_on(store, "Hi.").run("Hello", conversation_id="probe")
        store.load("probe")
        store.summaries("probe")
        (newest,) = store.conversations(limit=1)
        for status in None, "completed", "interrupted", "cancelled":
            for correlation_id in None, "all", "none":
                store.conversations(
                    status=status, correlation_id=correlation_id, limit=2, before=newest
                )
        store.delete("probe")
        return len(steps)

    monkeypatch.setattr(sqlite3, "connect", counting)
    with SQLiteStore(path) as store:
        cost_after(5)
        assert cost_after(5) == cost_after(50)
