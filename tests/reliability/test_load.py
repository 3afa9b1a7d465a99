"""Many conversations at once on one agent, against a server that keeps failing."""

import asyncio
import gc
import os
import resource
import subprocess
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from random import Random
from types import SimpleNamespace
from typing import NamedTuple

import pytest
from agentloop_sqlite import SQLiteStore
from scenes import chat_agent, results

from agentloop.errors import ProviderError
from agentloop.testing import Mode
from agentloop.waiting import BlockingWaiter, drive

from . import shop

pytestmark = pytest.mark.lengthy

WAVES = 5
MAX_CALLS = 2


@pytest.fixture(scope="module")
def flaky():
    """In a process of its own, so that its threads and sockets are not counted."""
    command = [sys.executable, Path(__file__).with_name("flaky.py")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        yield SimpleNamespace(url=process.stdout.readline().decode().strip())
    assert process.returncode == 0, "the server was sent a broken history"


class Customer:
    """One conversation. Its name is in its prompt, ids, deps and results, and no other's may be."""

    def __init__(self, number):
        self.name, self.streamed = f"c{number}", number % 2 == 1
        random = Random(number)
        self.plan = [random.choices(["charge", "email"], k=random.randint(1, MAX_CALLS))]
        self.prompt = shop.prompt_for(self.name, self.plan)
        self.options = {"conversation_id": self.name, "deps": self.act}
        self.acted = []

    def act(self, call_id):
        self.acted.append(call_id)
        return f"did {call_id} for {self.name}"

    def talk(self, agent):
        try:
            return self.check(Mode(False, self.streamed).run(agent, self.prompt, **self.options))
        except ProviderError as error:
            return self.check(error)

    async def atalk(self, agent):
        try:
            if not self.streamed:
                return self.check(await agent.arun_result(self.prompt, **self.options))
            async with agent.astream(self.prompt, **self.options) as stream:
                async for _ in stream:
                    pass
            return self.check(stream.result)
        except ProviderError as error:
            return self.check(error)

    def check(self, outcome):
        (ids,) = shop.call_ids(self.name, self.plan)
        expected = [f"did {call_id} for {self.name}" for call_id in ids]
        received = [result.content for result in results(outcome.transcript)]
        assert (received, sorted(self.acted)) in [(expected, ids), ([], [])]
        assert outcome.transcript.messages[0].text == self.prompt
        assert outcome.summary.conversation_id == self.name
        if isinstance(outcome, ProviderError):
            return type(outcome).__name__
        assert outcome.text == shop.expected_answer(expected)
        assert outcome.summary.usage.total_tokens == 30
        return "answered"


def with_threads(agent, numbers, at_once):
    with ThreadPoolExecutor(at_once) as pool:
        return Counter(pool.map(lambda number: Customer(number).talk(agent), numbers))


async def with_tasks(agent, numbers, at_once):
    outcomes, queue = Counter(), iter(numbers)

    async def work():
        for number in queue:
            outcomes.update([await Customer(number).atalk(agent)])

    await asyncio.gather(*(work() for _ in range(at_once)))
    return outcomes


class Footprint(NamedTuple):
    blocks: int
    threads: int
    descriptors: int
    peak_memory: int

    @classmethod
    def now(cls):
        gc.collect()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return cls(
            sys.getallocatedblocks(), threading.active_count(), len(os.listdir("/dev/fd")), peak
        )


@pytest.mark.parametrize("stored", [False, True], ids=["no store", "store"])
@pytest.mark.parametrize("is_async", [False, True], ids=["threads", "tasks"])
@pytest.mark.parametrize(
    ("total", "at_once"),
    [(150, 15), pytest.param(10_000, 200, marks=[pytest.mark.soak, pytest.mark.timeout(1800)])],
)
def test_a_crowd_gets_its_own_answers_and_nothing_piles_up(
    flaky, tmp_path, total, at_once, is_async, stored
):
    before, footprints, outcomes, began = Footprint.now(), [], Counter(), time.monotonic()
    timeout = {"LLM_TIMEOUT_SECONDS": str(at_once / 40)}
    with ExitStack() as stack:
        store = stack.enter_context(SQLiteStore(tmp_path / "agent.db")) if stored else None
        runner = stack.enter_context(asyncio.Runner())
        agent = stack.enter_context(chat_agent(flaky, shop.TOOLS, timeout, store=store))
        for wave in range(WAVES):
            job = agent, range(wave, total, WAVES), at_once
            outcomes += runner.run(with_tasks(*job)) if is_async else with_threads(*job)
            footprints.append(Footprint.now())
        runner.run(agent.aclose())
        if store:
            statuses = Counter(info.status for info in store.conversations(limit=total))
            assert statuses["completed"] == outcomes["answered"]
            assert statuses["provider_error"] == total - outcomes["answered"]
    print(f"{time.monotonic() - began:.0f} s", dict(outcomes), before, *footprints, sep="\n")
    assert total * 0.7 < outcomes["answered"] < total
    # What may remain is an idle thread or connection for each that was in use at one time.
    assert max(each.threads for each in footprints) <= before.threads + at_once * MAX_CALLS + 2
    assert max(each.descriptors for each in footprints) <= before.descriptors + at_once + 12
    assert footprints[-1].blocks - footprints[1].blocks < at_once * 100


@pytest.mark.soak
def test_a_wait_that_runs_out_as_it_begins_still_ends(monkeypatch):
    def nap():
        for _ in range(100_000):  # the race is lost about once in 10,000
            ready = iter([False, True]).__next__
            drive(BlockingWaiter().until(ready, deadline=1e-6))

    monkeypatch.setattr("agentloop.waiting._waiters.time", SimpleNamespace(monotonic=lambda: 0.0))
    napper = threading.Thread(target=nap, daemon=True)
    napper.start()
    napper.join(100)
    assert not napper.is_alive()
