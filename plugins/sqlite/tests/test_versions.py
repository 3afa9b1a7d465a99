"""Stores that each schema version wrote open whole and go on. The fixtures are never remade."""

import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest
from agentloop_sqlite import SQLiteStore
from agentloop_sqlite.schema import SCHEMA_VERSION
from scenes import results

from agentloop import Agent, SpendLimit, Transcript, tool
from agentloop.errors import ApprovalRequired, LoopBudgetExceeded, StoreError
from agentloop.testing import FakeClient
from agentloop.transcript import OUTCOME_UNKNOWN, Identity, entry_kind

FIXTURES = Path(__file__).parent / "fixtures"
TOOLS = [tool(lambda order: f"ran {order}", name=name) for name in ("charge", "refund")]

# Version 1 held a claim as a classic POSIX lock on the byte at its number.
VERSION_1_HOLDER = """
import fcntl, sqlite3, sys
connection = sqlite3.connect(sys.argv[1])
[(claim,)] = connection.execute("SELECT claim FROM conversations WHERE id = 'crashed'")
fcntl.lockf(lock_file := open(sys.argv[1] + "-lock", "w"), fcntl.LOCK_EX, 1, claim)
print(flush=True)
input()
"""


@pytest.fixture
def old(path):
    return shutil.copyfile(FIXTURES / "version-1.db", path)


def query(path, statement):
    with closing(sqlite3.connect(path)) as connection, connection:
        return connection.execute(statement).fetchall()


def resume(store, conversation_id, decisions=None, **settings):
    agent = Agent(TOOLS, client=FakeClient("Done."), store=store, **settings)
    return agent.converse(Transcript(), conversation_id=conversation_id, decisions=decisions)


def test_each_schema_version_has_a_fixture():
    versions = {f"version-{number}.db" for number in range(1, SCHEMA_VERSION + 1)}
    assert {file.name for file in FIXTURES.iterdir()} == versions


def test_version_1_opens_and_resumes(old):
    with SQLiteStore(old) as store:
        assert [(info.id, info.status) for info in store.conversations()] == [
            ("crashed", "interrupted"),
            ("waiting", "awaiting_approval"),
            ("finished", "completed"),
        ]
        assert [(each.status, each.provider_retries) for each in store.summaries("finished")] == [
            ("awaiting_approval", 1),
            ("completed", 0),
        ]
        assert store.load("crashed").messages[1].intact_origin()
        resume(store, "crashed")  # its refund had been allowed, and its start was then withdrawn
        resume(store, "waiting", {"call_refund": True})
        assert [r.content for r in results(store.load("crashed"))[1:]] == [OUTCOME_UNKNOWN, "ran 7"]
        assert [r.content for r in results(store.load("waiting"))] == ["ran 7"]


def test_version_1_gets_its_identity_and_charges_once_however_many_open_it(old):
    def load(_):
        with SQLiteStore(old) as store:
            return store.load("finished"), store.load("crashed").identity

    with ThreadPoolExecutor(4) as pool:
        (finished, identity), *others = pool.map(load, range(4))
    assert others == [(finished, identity)] * 3
    assert finished.identity == Identity(conversation_id="finished", agent_name="support")
    assert identity == Identity(conversation_id="crashed", parent_id="finished")
    assert (finished.usage.input_tokens, finished.usage.output_tokens) == (20, 10)


def test_what_the_sub_agents_of_version_1_spent_is_counted(old):
    spent = """json_set(body, '$.spent', json('{"tokens": 100, "usd": 0.5}'),
        '$.estimated_cost_usd', 0.125)"""
    query(old, f"UPDATE summaries SET body = {spent} WHERE conversation = 3")
    with SQLiteStore(old) as store:
        charges = store.load("waiting").charges
    spending = [(each.usage.total_tokens, each.usd, each.sub_agent) for each in charges]
    assert spending == [(15, 0.125, False), (85, 0.375, True)]


def test_an_approval_of_version_1_does_not_reset_the_spend_limit(old):
    with SQLiteStore(old) as store, pytest.raises(LoopBudgetExceeded):
        resume(store, "waiting", {"call_refund": True}, spend_limit=SpendLimit(tokens=15))


@pytest.mark.parametrize("killed", [False, True])
def test_a_call_that_may_have_been_waiting_in_version_1_waits(old, killed):
    if killed:  # before it could say that the call waits
        query(old, "UPDATE conversations SET status = 'running' WHERE id = 'waiting'")
        query(old, "DELETE FROM summaries WHERE conversation = 3")
    with SQLiteStore(old) as store:
        with pytest.raises(ApprovalRequired):
            resume(store, "waiting")
        assert [call.id for call in store.load("waiting").waiting_calls()] == ["call_refund"]


def test_version_1_can_neither_open_nor_go_on_writing_an_upgraded_file(old):
    with closing(sqlite3.connect(old)) as earlier:
        earlier.execute("SELECT claim FROM conversations").fetchall()
        SQLiteStore(old).close()
        assert earlier.execute("PRAGMA user_version").fetchone()[0] > 1
        with pytest.raises(sqlite3.OperationalError, match="no such column"):
            earlier.execute("UPDATE conversations SET claim = 1")


def test_a_file_is_not_upgraded_under_a_live_run_of_version_1(old):
    command = [sys.executable, "-c", VERSION_1_HOLDER, old]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        with pytest.raises(StoreError, match="run under way"):
            SQLiteStore(old)
        assert query(old, "PRAGMA user_version") == [(1,)]
        process.communicate(b"\n")
    SQLiteStore(old).close()


def test_an_upgrade_that_fails_changes_nothing(old):
    query(old, "CREATE TABLE letters (in_the_way)")
    schema = query(old, "SELECT sql FROM sqlite_master")
    with pytest.raises(StoreError, match="letters"):
        SQLiteStore(old)
    assert query(old, "SELECT sql FROM sqlite_master") == schema


def test_version_2_opens_and_resumes(path):
    with SQLiteStore(shutil.copyfile(FIXTURES / "version-2.db", path)) as store:
        assert [(info.id, info.status) for info in store.conversations()] == [
            ("kinds", "interrupted"),
            ("waiting", "awaiting_approval"),
        ]
        assert len({entry_kind(entry) for entry in store.entries("kinds")}) == 13
        kinds = store.load("kinds")
        assert (kinds.agent, kinds.started_calls, kinds.notes) == (
            "billing",
            ["b"],
            {"cut": {"at": 2}},
        )
        waiting = store.load("waiting")
        assert [message.text for message in waiting.inbox] == ["Hurry, please."]
        assert [call.id for call in waiting.waiting_calls()] == ["call_refund"]

        clerk = Agent(TOOLS, client=FakeClient("Refunded."), name="clerk")
        lead = Agent([clerk.as_tool("Refunds.")], client=FakeClient("Done."), store=store)
        result = lead.run_result(waiting, decisions={"call_refund": True})
        assert [each.content for each in results(result.transcript)] == ["Refunded."]
        assert results(result.transcript.sub_agents["call_clerk"][0])[0].content == "ran 7"
        assert store.load("waiting").usage.total_tokens == 60
