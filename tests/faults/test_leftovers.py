"""However a program ends its use of an agent, no socket, busy thread or warning is left."""

import _thread
import asyncio
import gc
import subprocess
import sys
import threading

import pytest
from agentloop_openai.testing import chat_reply
from scenes import chat_env
from waits import wait_until

from agentloop import Agent, errors
from agentloop.testing import Reply
from agentloop.wire import HttpRequest

pytestmark = pytest.mark.lengthy

PROGRAM = """
import asyncio, gc, os, sys, threading, time
from agentloop import Agent
from agentloop.testing import MODES
from agentloop.waiting import _threads

def new():
    return Agent.from_env(os.environ)

def closed():
    for mode in MODES:
        with new() as agent:
            mode.run(agent)

def dropped():
    for mode in MODES:
        mode.run(new())

def dropped_inside_a_loop():
    async def main():
        for _ in range(3):
            await new().arun("Hello")
            gc.collect()
    asyncio.run(main())

async def use_and_aclose():
    async with new() as agent:
        await asyncio.gather(*map(agent.arun, "abc"))

def aclosed_as_the_loop_ends():
    asyncio.run(use_and_aclose())

def aclosed_on_a_bare_loop():
    loop = asyncio.new_event_loop()
    loop.run_until_complete(use_and_aclose())
    loop.close()

def closed_as_the_loop_ends():
    async def main():
        with new() as agent:
            await asyncio.gather(*map(agent.arun, "abc"))
    asyncio.run(main())

def closed_from_another_thread():
    async def main():
        await (agent := new()).arun("Hello")
        await asyncio.to_thread(agent.close)
    asyncio.run(main())

def forked():
    async def main():
        await agent.arun("Hello")
        if os.fork() == 0:
            threading.Thread(target=in_child).start()
            time.sleep(30)
        assert os.wait()[1] == 0
        await agent.arun("Hello")

    def in_child():
        for mode in MODES:
            mode.run(agent)
        agent.close()
        gc.collect()
        os._exit(0)

    with new() as agent:
        agent.run("Hello")
        asyncio.run(main())

def open_files():
    return len(os.listdir("/proc/self/fd"))

_threads.IDLE_SECONDS, before = 0.01, open_files()
globals()[sys.argv[1]]()
gc.collect()
limit = time.monotonic() + 5
while (open_files(), threading.active_count()) != (before, 1):
    assert time.monotonic() < limit, (open_files() - before, threading.enumerate())
    time.sleep(0.01)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it counts open files in /proc")
@pytest.mark.parametrize(
    "ending",
    [
        "closed",
        "dropped",
        "dropped_inside_a_loop",
        "aclosed_as_the_loop_ends",
        "aclosed_on_a_bare_loop",
        "closed_as_the_loop_ends",
        "closed_from_another_thread",
        "forked",
    ],
)
def test_nothing_is_left(own, ending):
    own.server.default = own.reply("Hi")
    flags = ["-W", "error", "-W", "ignore:This process:DeprecationWarning"]  # about forking
    command, env = [sys.executable, *flags, "-c", PROGRAM, ending], chat_env(own.server)
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")


@pytest.mark.parametrize("silence", [Reply(raw=True, end="hang"), Reply("{", end="hang")])
def test_an_interrupted_sync_call_closes_its_connection_at_once(own, silence):
    def interrupt(request):
        threading.Timer(0.05, _thread.interrupt_main).start()
        return silence

    own.server.add(interrupt)
    with pytest.raises(KeyboardInterrupt):
        own.agent().run("Hello")
    own.wait_until(lambda: not own.server.open_connections)


def test_a_run_that_is_cancelled_at_any_step_of_connecting_leaves_nothing(own):
    async def cancel_after(steps):
        run = asyncio.create_task(agent.arun("Hello"))
        for _ in range(steps):
            await asyncio.sleep(0)
        run.cancel()
        with pytest.raises(asyncio.CancelledError):
            await run

    own.server.default, agent = Reply(raw=True, end="hang"), own.agent()
    for steps in range(30):
        asyncio.run(cancel_after(steps))
    gc.collect()  # a socket that was left to it warns, which fails the test
    assert own.server.connections
    own.wait_until(lambda: not own.server.open_connections)


def test_a_call_past_its_deadline_closes_its_connection(each_transport, mode):
    each_transport.server.add(Reply(raw=True, end="hang"))
    with pytest.raises(errors.LoopBudgetExceeded):
        mode.run(each_transport.agent(deadline_seconds=0.3, env={"LLM_MAX_ATTEMPTS": "1"}))
    each_transport.wait_until(lambda: not each_transport.server.open_connections)


def test_a_requests_body_is_freed_without_the_cycle_collector(server, mode):
    server.add(chat_reply("Hi."))
    gc.collect()
    gc.disable()
    try:
        with Agent.from_env(chat_env(server)) as agent:
            mode.run(agent, "An unmistakable prompt.")
        wait_until(lambda: not any(map(holds_the_prompt, gc.get_objects())))
    finally:
        gc.enable()


def holds_the_prompt(each):
    return type(each) is HttpRequest and b"unmistakable" in each.body
