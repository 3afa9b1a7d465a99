"""The timings in the guide. Each is printed for a store, and for one ten times its size."""

import sqlite3
import time
from contextlib import closing
from statistics import median

import pytest
from scenes import add

from agentloop import Agent
from agentloop.summary import ConversationContext, ConversationSummary
from agentloop.testing import FakeClient, call
from agentloop.transcript import Message, ToolResultPart, ToolStart

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]

# Real runs would sync the disk 500,000 times to fill the store.
COPIES = """
BEGIN;
WITH RECURSIVE ids (n) AS (SELECT {first} UNION ALL SELECT n + 1 FROM ids WHERE n + 1 < {size})
INSERT INTO conversations
    (id, correlation_id, provider, model, status, checksum, created_at, updated_at)
SELECT n, n % 1000, provider, model, status, checksum, created_at, updated_at
FROM ids, conversations WHERE number = 1;
CREATE TEMP TABLE copies AS SELECT number FROM conversations ORDER BY 1 DESC LIMIT {size} - {first};
INSERT INTO entries (conversation, kind, body)
SELECT number, kind, body FROM copies, entries WHERE conversation = 1 ORDER BY number, position;
INSERT INTO summaries (conversation, body)
SELECT number, body FROM copies, summaries WHERE conversation = 1;
COMMIT;
"""


def context(name):
    return ConversationContext(conversation_id=name, provider="p", model="m", iteration_limit=1)


def report(label, action, times=50):
    spans = []
    for number in range(times):
        began = time.perf_counter()
        action(number)
        spans.append(time.perf_counter() - began)
    print(f"  {label}: {median(spans) * 1000:.2f} ms")


def test_many_conversations(store):
    def run(number):
        agent = Agent([add], client=FakeClient(call("add", a=1, b=2), "3"), store=store)
        agent.run("1 + 2?", conversation_id=f"probe {number}")

    run("original")
    for first, size in (1, 10_000), (10_000, 100_000):
        with closing(sqlite3.connect(store.path)) as connection:
            connection.executescript(COPIES.format(first=first, size=size))
        (middle,) = store.conversations(limit=size // 2)[-1:]
        assert middle.id == str(size // 2)
        assert store.load(middle.id) == store.load("probe original")
        print(f"\n{size} conversations")
        report("run with one tool call", run)
        report("load", lambda number: store.load(f"probe {number}"))
        report("first page of 10", lambda _: store.conversations(limit=10))
        report("middle page", lambda _, middle=middle: store.conversations(limit=10, before=middle))
        report("by status", lambda _: store.conversations(limit=10, status="completed"))
        report("by correlation id", lambda _: store.conversations(limit=10, correlation_id="7"))
        report("delete", lambda number: store.delete(f"probe {number}"))


def test_a_long_conversation(store):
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
