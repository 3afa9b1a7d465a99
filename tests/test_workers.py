"""The threads that sync tools run on end when nothing needs them."""

import threading

from agentloop import Agent
from agentloop.testing import FakeClient, call
from agentloop.waiting import _threads as workers


def test_an_idle_thread_ends_and_no_call_is_lost_to_one_that_is_ending(monkeypatch):
    monkeypatch.setattr(workers, "IDLE_SECONDS", 0.0001)
    threads = []

    def note() -> str:
        threads.append(threading.current_thread())
        return "Noted."

    client = FakeClient(*[call("note") for _ in range(200)], "Done.")
    agent = Agent([note], client=client, max_iterations=201, deadline_seconds=30)
    assert (agent.run("Go"), len(threads)) == ("Done.", 200)
    for thread in threads:
        thread.join(5)
    assert not any(thread.is_alive() for thread in threads)
