import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from scenes import reply

from agentloop import Agent, Limiter, hookimpl
from agentloop.errors import LoopBudgetExceeded, ProviderUnavailable, RateLimited
from agentloop.provider import ModelRequest, Usage
from agentloop.retry import Retrying
from agentloop.testing import FakeClient
from agentloop.transcript import Message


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


def test_the_tokens_of_a_failed_attempt_count_as_reported(mode, skipping_clock):
    broken = ProviderUnavailable("Cut off.", retry_after=0)
    broken.usage = Usage(input_tokens=100, output_tokens=900)
    client = Limiter(tokens_per_minute=1000).wrap(Retrying(FakeClient(broken, "Whole.")))
    mode.run(Agent(client=client))
    assert skipping_clock.skipped > 0


def test_guards_that_ask_a_model_get_the_turns_that_their_runs_had():
    limiter = Limiter(concurrent=2)
    judge = Agent(client=limiter.wrap(FakeClient(*["Fine."] * 4)))

    class Guard:
        @hookimpl
        async def after_response(self, response):
            await judge.arun(response.text)

    async def together():
        client = limiter.wrap(FakeClient(*["Done."] * 4))
        agent = Agent(client=client, hooks=[Guard()], deadline_seconds=60)
        return await asyncio.gather(*(agent.arun("Go") for _ in range(4)))

    assert asyncio.run(together()) == ["Done."] * 4


def test_a_429_for_one_agent_holds_back_the_others(mode, skipping_clock):
    limiter = Limiter()
    with pytest.raises(RateLimited):
        mode.run(Agent(client=limiter.wrap(FakeClient(RateLimited("Wait.", retry_after=30)))))
    mode.run(Agent(client=limiter.wrap(FakeClient("Later."))))
    assert 20 < skipping_clock.skipped <= 30


@pytest.mark.parametrize("is_async", [False, True])
def test_a_run_that_gives_up_in_the_queue_sends_nothing_and_leaves_it(is_async, skipping_clock):
    limiter, fake = Limiter(concurrent=1), FakeClient("Holds the slot.", "After.")
    agent = Agent(client=limiter.wrap(fake))
    hurried = agent.replace(deadline_seconds=60)
    request = ModelRequest(messages=(Message.from_prompt("Go"),))
    with limiter.wrap(fake).stream(request) as holder, ThreadPoolExecutor(1) as other:
        other.submit(next, iter(holder)).result()
        with pytest.raises(LoopBudgetExceeded) as caught:
            asyncio.run(hurried.arun("Go")) if is_async else hurried.run("Go")
    assert (caught.value.summary.error_request_sent, len(fake.requests)) == (False, 1)
    assert agent.run("Go") == "After."
