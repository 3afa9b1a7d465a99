"""Measures what Temporal adds to a step, and how many steps one worker makes a second.

    PYTHONPATH=tests/support python plugins/temporal/tests/measure.py

The model and the tool answer at once. The dev server is a process of its own, and the client
shares the worker's.
"""

import asyncio
import os
import statistics
import time

from agentloop_temporal import AgentWorker, Conversations
from scenes import add
from temporal_server import temporal_server
from temporalio.client import Client

from agentloop import Agent
from agentloop.testing import FakeClient, call

ROUNDS, AT_ONCE, REPEATS = 10, 30, 5
STEPS = 2 * ROUNDS + 1


def answer(request):
    wanted = int(request.messages[0].text)
    return call("add", a=1, b=1) if len(request.messages) < 2 * wanted else "Done."


async def main(address):
    client = await Client.connect(address)
    conversations = Conversations(client, task_queue="measure")

    async def converse(rounds):
        began = time.perf_counter()
        conversation = await conversations.start("adder", str(rounds))
        assert (await conversation.result()).summary.iterations == rounds + 1
        await conversation.close()
        return time.perf_counter() - began

    agent = Agent([add], client=FakeClient(*[answer] * 10_000), name="adder")
    async with AgentWorker(client, [agent], task_queue="measure"):
        await converse(1)
        short = statistics.median([await converse(0) for _ in range(REPEATS)])
        long = statistics.median([await converse(ROUNDS) for _ in range(REPEATS)])
        began, cpu = time.perf_counter(), time.process_time()
        await asyncio.gather(*(converse(ROUNDS) for _ in range(AT_ONCE)))
        seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(f"A run of one step, from start to result: {short * 1e3:.0f} ms")
    print(f"Each further step: {(long - short) / (STEPS - 1) * 1e3:.0f} ms")
    print(f"Steps a second, {AT_ONCE} conversations at once: {AT_ONCE * STEPS / seconds:.0f}")
    print(f"Worker CPU a step: {cpu / (AT_ONCE * STEPS) * 1e3:.1f} ms")
    print(f"Load average: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    with temporal_server() as running:
        asyncio.run(main(running))
