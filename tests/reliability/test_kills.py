"""Processes die by SIGKILL at random moments, and others finish their conversations."""

import json
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from itertools import count
from random import Random

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import chat_env, results

from agentloop.transcript import OUTCOME_UNKNOWN, final_text

from . import shop, world

pytestmark = pytest.mark.lengthy


def work(command, env, log, random):
    """Run a worker, and kill it soon after a few more lines of its log. True if it was killed."""
    size = log.stat().st_size + random.randrange(1, 300)
    with subprocess.Popen(command, env=env) as worker:
        while worker.poll() is None and log.stat().st_size < size:
            time.sleep(0.001)
        time.sleep(random.uniform(0, 0.005))
        worker.kill()
    assert worker.returncode in (0, -signal.SIGKILL)
    return worker.returncode != 0


def logged(log, kind):
    lines = map(str.split, log.read_text().splitlines())
    return [call_id for word, call_id in lines if word == kind]


def check_nothing_is_lost(path, log, earlier):
    """Open the store as the next process would, and return its transcripts."""
    with SQLiteStore(path) as store:
        listed = store.conversations()
        stored = {info.id: store.load(info.id) for info in listed}
    assert {info.status for info in listed} <= {"completed", "interrupted", "awaiting_approval"}
    for name, transcript in earlier.items():
        assert stored[name].messages[: len(transcript.messages) - 1] == transcript.messages[:-1]
        assert all(part in parts(stored[name]) for part in parts(transcript))
    calls = {part.id for t in stored.values() for part in parts(t) if part.type == "tool_call"}
    answered = {result.call_id for transcript in stored.values() for result in results(transcript)}
    started = {call_id for transcript in stored.values() for call_id in transcript.started_calls}
    assert set(logged(log, "call")) <= calls
    assert set(logged(log, "result")) <= answered
    assert set(logged(log, "effect")) <= answered | started
    return stored


def parts(transcript):
    return [part for message in transcript.messages for part in message.content]


def check_finished(transcript, effects):
    answers = results(transcript)
    assert final_text(transcript) == shop.expected_answer([result.content for result in answers])
    for result in answers:
        if result.content == OUTCOME_UNKNOWN:
            assert result.tool_name != "lookup"
            assert effects[result.call_id] <= 1
        else:
            assert result.content == f"did {result.call_id}"
            assert effects[result.call_id] == 1 or result.tool_name == "lookup"


@pytest.mark.parametrize(
    "wanted", [3, pytest.param(200, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])]
)
def test_killed_workers_lose_nothing_and_repeat_nothing(server, tmp_path, wanted):
    server.default = shop.answer
    env, random, kills, figures = {**os.environ, **chat_env(server)}, Random(0), 0, Counter()
    for batch in count():
        path, log = tmp_path / f"{batch}.db", tmp_path / f"{batch}.log"
        log.touch()
        plans = {f"c{number}": shop.make_plan(random) for number in range(4)}
        command = [sys.executable, shop.__file__, path, log, json.dumps(plans)]
        stored = {}
        while kills < wanted and work(command, env, log, random):
            kills += 1
            stored = check_nothing_is_lost(path, log, stored)
        subprocess.run(command, env=env, check=True)
        stored = check_nothing_is_lost(path, log, stored)
        assert stored.keys() == plans.keys()
        for transcript in stored.values():
            check_finished(transcript, Counter(logged(log, "effect")))
            figures.update("unknown" if r.is_error else "known" for r in results(transcript))
        if kills == wanted:
            break
    print(f"{kills} kills, {4 * (batch + 1)} conversations, outcomes of calls: {dict(figures)}")


def tree(transcript):
    yield transcript
    for runs in transcript.sub_agents.values():
        for run in runs:
            yield from tree(run)


def check_tree(store, log, earlier):
    """Every effect is on record, in the conversation or in a sub-agent's, and none was repeated."""
    stored = {info.id: store.load(info.id) for info in store.conversations()}
    effects = Counter(tuple(json.loads(line)) for line in log.read_text().splitlines())
    for (seed, name, call_id, cents), times in effects.items():
        runs = list(tree(stored[str(seed)]))
        known = {r.call_id for run in runs for r in results(run)}
        known.update(*(run.started_calls for run in runs))
        assert call_id in known or name == "lookup"  # a read-only call starts before its record
        assert times == 1 or name in world.REPEATABLE
        assert name != "refund" or (call_id[-1], cents) in (("0", 900), ("2", 5))
    for name, before in earlier.items():
        kept = [part for run in tree(stored[name]) for part in parts(run)]
        assert all(part in kept for run in tree(before) for part in parts(run))
        assert stored[name].charges[: len(before.charges)] == before.charges
    return stored


@pytest.mark.parametrize(
    "wanted", [3, pytest.param(200, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])]
)
def test_kills_with_sub_agents_approvals_and_compaction(tmp_path, wanted):
    random, kills, figures = Random(0), 0, Counter()
    for batch in count():
        path, log = tmp_path / f"{batch}.db", tmp_path / f"{batch}.log"
        log.touch()
        seeds = [str(4 * batch + number) for number in range(4)]
        command, stored = [sys.executable, world.__file__, path, log, *seeds], {}
        with SQLiteStore(path) as store:
            while kills < wanted and work(command, os.environ, log, random):
                kills += 1
                stored = check_tree(store, log, stored)
            subprocess.run(command, check=True)
            stored = check_tree(store, log, stored)
            assert [info.status for info in store.conversations()] == ["completed"] * 4
        for transcript in stored.values():
            figures["sub-agents"] += len(transcript.sub_agents)
            figures["compacted"] += "compaction" in transcript.notes
            # A sub-agent goes on where it was, so its outcome is never unknown.
            assert not any(r.is_error for r in results(transcript) if r.tool_name == "helper")
        if kills == wanted:
            break
    assert figures["sub-agents"]
    print(f"{kills} kills, {4 * (batch + 1)} conversations: {dict(figures)}")
