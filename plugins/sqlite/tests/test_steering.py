"""What `send` and `cancel` leave in the files, what listening costs, and runs that are slow."""

import sqlite3
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import results
from waits import wait_until

from agentloop import Agent, Deny, hookimpl
from agentloop.errors import Blocked, ConfigurationError, RunEnded, StoreError
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.testing import FakeClient, call
from agentloop.transcript import Queued


@pytest.fixture
def sender(path):
    with SQLiteStore(path) as opened:
        yield opened


def context(name):
    return ConversationContext(conversation_id=name, provider="p", model="m", iteration_limit=1)


def release(claim):
    claim.release(ConversationSummary(**vars(context("c")), status="completed"))


def letters_in(store):
    with store._backend._database.transaction(write=False) as connection:
        return connection.execute("SELECT count(*) FROM letters").fetchone()[0]


def test_what_a_guard_denies_is_in_no_file_even_on_its_way(store, sender, path):
    def canaries():
        return [file.name for file in path.parent.iterdir() if b"canary" in file.read_bytes()]

    class Guard:
        @hookimpl
        def before_prompt(self, message):
            if "canary" in message.text:
                return Deny(f"{canaries()} {letters_in(store)} {message.text}")

    def chat() -> str:
        with pytest.raises(Blocked) as denied:
            sender.send("c", "A canary.")
        return str(denied.value.reason == "[] 1 A canary.")

    agent = Agent([chat], client=FakeClient(call("chat"), "Done."), store=store, hooks=[Guard()])
    assert results(agent.run_result("Hi", conversation_id="c").transcript)[0].content == "True"
    assert (canaries(), letters_in(store)) == ([], 0)


def test_idle_runs_share_one_thread_which_leaves_the_database_alone(path, monkeypatch):
    statements, connect = [], sqlite3.connect

    def tracing(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_trace_callback(statements.append)
        return connection

    monkeypatch.setattr(sqlite3, "connect", tracing)
    before = set(threading.enumerate())
    with SQLiteStore(path) as store:
        claims = [store.claim(context(str(number))) for number in range(20)]
        (listener,) = set(threading.enumerate()) - before
        statements.clear()
        time.sleep(0.3)
        assert statements == []
        for claim in claims:
            release(claim)
        wait_until(lambda: not listener.is_alive())


@pytest.mark.parametrize("begins", [True, False])
def test_a_letter_waits_for_a_run_that_has_yet_to_begin(store, sender, begins):
    claim, received = store.claim(context("c")), []
    with ThreadPoolExecutor(1) as pool:
        sending = pool.submit(sender.send, "c", "Early")
        wait_until(lambda: letters_in(store))
        if begins:
            claim.listen(SimpleNamespace(send=received.append))
            assert [sending.result()] == [message.id for message in received]
        release(claim)
    assert begins or isinstance(sending.exception(), RunEnded)


def test_a_message_counts_as_sent_if_its_run_stored_it_and_ended_without_an_answer(store, sender):
    claim, answered = store.claim(context("c")), threading.Event()

    def store_and_end(message):
        claim.append([Queued(message=message)])
        release(claim)
        answered.wait(10)

    claim.listen(SimpleNamespace(send=store_and_end))
    assert sender.send("c", "Hello") == store.load("c").inbox[0].id
    answered.set()


@pytest.mark.parametrize("seconds", [0, float("inf"), float("nan")])
def test_a_timeout_that_cannot_work_is_refused(store, seconds):
    with pytest.raises(ConfigurationError, match="timeout_seconds"):
        store.send("c", "Hello", timeout_seconds=seconds)


def test_a_slow_guard_times_out_and_holds_up_no_cancel(store, sender):
    claim, cancelled = store.claim(context("c")), threading.Event()
    claim.listen(SimpleNamespace(send=lambda message: cancelled.wait(10), cancel=cancelled.set))
    with pytest.raises(StoreError, match=r"did not answer within 0\.2 seconds"):
        sender.send("c", "Hello", timeout_seconds=0.2)
    assert sender.cancel("c")
    assert cancelled.wait(10)
    release(claim)
