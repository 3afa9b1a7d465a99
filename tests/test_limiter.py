import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenes import reply

from agentloop import Agent, Limiter
from agentloop.errors import LoopBudgetExceeded, ProviderUnavailable, RateLimited
from agentloop.provider import Usage
from agentloop.retry import Retrying
from agentloop.testing import FakeClient


def test_threads_and_event_loops_share_the_concurrency_limit():
    limiter, barrier, running, most = (
        Limiter(concurrent=3),
        threading.Barrier(3, timeout=20),
        [],
        [],
    )

    def answer(request):
        running.append(1)
        most.append(len(running))
        barrier.wait()
        running.pop()
        return "Done."

    def work(number):
        agent = Agent(client=limiter.wrap(FakeClient(answer)))
        return asyncio.run(agent.arun("Go")) if number % 2 else agent.run("Go")

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(work, range(24))) == ["Done."] * 24
    assert max(most) == 3


def test_each_attempt_counts_as_a_request(mode, skipping_clock):
    fake = FakeClient(ProviderUnavailable("Down.", retry_after=0), "One.", "Two.")
    agent = Agent(client=Limiter(requests_per_minute=2).wrap(Retrying(fake)))
    mode.run(agent)
    assert skipping_clock.skipped == 0
    mode.run(agent)
    assert 50 < skipping_clock.skipped <= 60


def test_tokens_count_as_reported_and_an_oversized_request_still_goes(mode, skipping_clock):
    heavy = reply("Long.", usage=Usage(input_tokens=100, output_tokens=900))
    agent = Agent(client=Limiter(tokens_per_minute=1000).wrap(FakeClient("Short.", heavy, "Last.")))
    mode.run(agent), mode.run(agent)
    assert skipping_clock.skipped == 0
    assert mode.run(agent, "word " * 5000).text == "Last."
    assert 50 < skipping_clock.skipped <= 60


def test_a_429_for_one_agent_holds_back_the_others(mode, skipping_clock):
    limiter = Limiter()
    with pytest.raises(RateLimited):
        mode.run(Agent(client=limiter.wrap(FakeClient(RateLimited("Wait.", retry_after=30)))))
    mode.run(Agent(client=limiter.wrap(FakeClient("Later."))))
    assert 20 < skipping_clock.skipped <= 30


def test_a_run_that_gives_up_in_the_queue_sends_nothing_and_frees_its_place(mode):
    limiter, fake = Limiter(concurrent=1), FakeClient("Holds the slot.", "After.")
    with Agent(client=limiter.wrap(fake)).stream("Go") as holder, ThreadPoolExecutor(1) as other:
        other.submit(next, (event for event in holder if hasattr(event, "text"))).result()
        began = time.monotonic()
        with pytest.raises(LoopBudgetExceeded) as caught:
            mode.run(Agent(client=limiter.wrap(fake), deadline_seconds=0.1))
        assert time.monotonic() - began < 5
    assert (caught.value.summary.error_request_sent, len(fake.requests)) == (False, 1)
    assert mode.run(Agent(client=limiter.wrap(fake))).text == "After."
