"""Times the SQLite store at a usual size and at ten times that size, in median ms of wall time."""

import sqlite3
import time
from contextlib import closing
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from agentloop_sqlite import SQLiteStore

from agentloop import Agent
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.testing import MODES, FakeClient, call
from agentloop.transcript import Message, ToolResultPart, ToolStart

# Real runs would sync the disk 500,000 times to fill the store.
COPIES = """
BEGIN;
WITH RECURSIVE ids (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM ids WHERE n + 1 < {size})
INSERT INTO conversations
    (id, correlation_id, provider, model, status, checksum, length, created_at, updated_at)
SELECT n, n % 1000, provider, model, status, checksum, length, created_at, updated_at
FROM ids, conversations WHERE number = 1;
CREATE TEMP TABLE copies AS SELECT number FROM conversations ORDER BY 1 DESC LIMIT {size} - {first};
INSERT INTO entries (conversation, kind, body)
SELECT number, kind, body FROM copies, entries WHERE conversation = 1 ORDER BY number, position;
INSERT INTO summaries (conversation, body)
SELECT number, body FROM copies, summaries WHERE conversation = 1;
COMMIT;
"""


def add(a: int, b: int) -> int:
    return a + b


def context(name):
    return ConversationContext(conversation_id=name, provider="p", model="m", iteration_limit=1)


def report(label, action, times=50):
    spans = []
    for number in range(times):
        began = time.perf_counter()
        action(number)
        spans.append(time.perf_counter() - began)
    print(f"  {label}: {median(spans) * 1000:.2f} ms")


def many_conversations(store):
    def run(mode, name):
        agent = Agent([add], client=FakeClient(call("add", a=1, b=2), "3"), store=store)
        assert mode.run(agent, "1 + 2?", conversation_id=name).text == "3"

    run(MODES[0], "original")
    for first, size in (1, 10_000), (10_000, 100_000):
        with closing(sqlite3.connect(store.path)) as connection:
            connection.executescript(COPIES.format(first=first, size=size))
        (middle,) = store.conversations(limit=size // 2)[-1:]
        assert middle.id == str(size // 2)
        assert store.load(middle.id) == store.load("original")
        print(f"\n{size} conversations")
        for mode in MODES:
            report(f"run, {mode}", lambda n, mode=mode, size=size: run(mode, f"{size} {mode} {n}"))
        report("load", lambda n, size=size: store.load(f"{size} {MODES[0]} {n}"))
        report("first page of 10", lambda _: store.conversations(limit=10))
        report("middle page", lambda _, middle=middle: store.conversations(limit=10, before=middle))
        report("by status", lambda _: store.conversations(limit=10, status="completed"))
        report("by correlation id", lambda _: store.conversations(limit=10, correlation_id="7"))
        report("delete", lambda n, size=size: store.delete(f"{size} {MODES[0]} {n}"))


def a_long_conversation(store):
    def one_round(_):
        asked = call("add", a=1, b=2)
        claim.append([Message(role="assistant", content=(asked,))])
        claim.append([ToolStart(call_id=asked.id)])
        claim.append([ToolResultPart(call_id=asked.id, tool_name="add", content="3")])

    claim = store.claim(context("long"))
    claim.append([Message.from_prompt("Count.")])
    for done, rounds in (0, 200), (200, 2000):
        for number in range(done, rounds - 50):
            one_round(number)
        print(f"\n{rounds} rounds")
        report("store one more round", one_round)
        report("load", lambda _: store.load("long"), times=5)
        assert len(store.load("long").messages) == 1 + 2 * rounds
    claim.release(ConversationSummary(**vars(context("long")), status="completed"))


if __name__ == "__main__":
    for job in many_conversations, a_long_conversation:
        with TemporaryDirectory() as folder, SQLiteStore(Path(folder, "agent.db")) as opened:
            job(opened)
