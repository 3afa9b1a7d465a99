"""Connections are reused while they are sound, and closed when they are not wanted."""

import asyncio
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from itertools import chain, repeat

import httpx
import pytest
from scenes import Summaries, add, chat_env

from agentloop import Agent, errors, hookimpl
from agentloop.events import TextDelta
from agentloop.testing import Reply, altered, call
from agentloop.wire.http import _pool as pool

pytestmark = pytest.mark.lengthy

FORK = """
import asyncio, os, sys, warnings
from agentloop import Agent

warnings.filterwarnings("ignore", ".*fork", DeprecationWarning)
with Agent.from_env(os.environ) as agent:
    agent.run("parent")
    if os.fork() == 0:
        agent.run("child")
        asyncio.run(agent.arun("child"))
        agent.close()
        os._exit(0)
    assert os.wait()[1] == 0
    assert agent.run_result("parent").text == 'Hi'
"""


def test_one_connection_serves_a_run_and_its_retries(each_api, mode):
    turns = [each_api.reply(call("add", a=n, b=1)) for n in range(2)]
    each_api.server.add(Reply("Busy.", 429), *turns, each_api.reply("Done."))
    with each_api.agent([add]) as agent:
        mode.run(agent)
    assert each_api.server.connections == 1
    each_api.wait_until(lambda: not each_api.server.open_connections)


@pytest.mark.parametrize("kind", [httpx.Client, httpx.AsyncClient])
def test_a_users_client_keeps_its_connection_and_stays_open(own, kind):
    async def main():
        client = kind(trust_env=False, verify=False, headers={"x-team": "tea"})
        async with Agent.from_env(chat_env(own.server), http_client=client) as agent:
            await agent.arun("One")
            async with agent.astream("Two") as stream:
                async for _ in stream:
                    pass
            await agent.arun("Three")
        assert not client.is_closed
        client.close() if kind is httpx.Client else await client.aclose()

    own.server.default = own.reply("Hi")
    asyncio.run(main())
    assert own.server.connections == 1
    assert own.server.requests[0].headers["x-team"] == "tea"


@pytest.mark.parametrize("last_words", [b"", b"HTTP/1.1 408 Idle\r\ncontent-length: 0\r\n\r\n"])
def test_a_connection_that_went_stale_while_idle_costs_no_attempt(own, mode, last_words):
    idle = threading.Event()

    def rest() -> str:
        """Let time pass."""
        idle.set()
        own.wait_until(lambda: not own.server.open_connections)
        return "Rested."

    def then_hang_up(reply):
        kind, body = reply.in_pieces([]).headers["content-type"], b"".join(reply.pieces())
        head = f"HTTP/1.1 200 OK\r\ncontent-type: {kind}\r\ncontent-length: {len(body)}\r\n\r\n"
        later = (last_words for _ in [0] if idle.wait(10))
        return Reply(chunks=chain([head.encode() + body], later), raw=True)

    own.server.add(altered(own.reply(call("rest")), then_hang_up), own.reply("Done."))
    result = mode.run(own.agent([rest], env={"LLM_MAX_ATTEMPTS": "1"}))
    assert (result.text, own.server.connections) == ("Done.", 2)


def test_a_request_carries_none_of_the_headers_of_the_one_before(own, mode):
    class Sign:
        @hookimpl
        def prepare_request(self, request, context):
            if context.correlation_id:
                request.extra_headers["x-user"] = context.correlation_id

    agent, users = own.agent(hooks=[Sign()]), ["a", "a", "b", None, "a"]
    for user in users:
        own.server.add(own.reply("Hi"))
        mode.run(agent, correlation_id=user)
    assert [request.headers.get("x-user") for request in own.server.requests] == users


def test_a_connection_that_has_idled_too_long_is_not_trusted(own, mode, monkeypatch):
    monkeypatch.setattr(pool, "IDLE_SECONDS", -1)
    own.server.add(own.reply(call("add", a=1, b=1)), own.reply("Done."))
    mode.run(own.agent([add]))
    assert own.server.connections == 2


def test_a_stream_that_is_held_open_after_its_end_is_not_waited_for(each_api, mode):
    def held(reply):
        return reply if reply.chunks is None else replace(reply, end="hang")

    each_api.server.add(altered(each_api.reply("Hi"), held))
    assert mode.run(each_api.agent(deadline_seconds=20)).text == "Hi"


def test_an_answer_before_the_request_was_read_is_heard(own, mode):
    def refuse():
        with listener.accept()[0] as connection:
            connection.recv(100)
            connection.sendall(b"HTTP/1.1 413 Too large\r\ncontent-length: 0\r\n\r\n")
            # asyncio gives up unread bytes when a write fails, so there the server must linger.
            with suppress(OSError):
                while mode.is_async and connection.recv(2**20):
                    pass

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=refuse, daemon=True).start()
        url, env = f"http://127.0.0.1:{listener.getsockname()[1]}", {"LLM_MAX_ATTEMPTS": "1"}
        error = own.failure(mode, url=url, env=env, system="x" * 2**23)
    assert (error.status_code, error.request_sent) == (413, True)


@pytest.mark.parametrize("is_async", [False, True], ids=["sync", "async"])
def test_a_consumer_that_leaves_closes_the_connection(scene, is_async):
    def never_ending(reply):
        pieces = reply.pieces()
        shown = next(n for n, piece in enumerate(pieces) if b"First" in piece) + 1
        return reply.in_pieces(chain(pieces[:shown], repeat(b": wait\n\n")), gap_seconds=0.002)

    async def leave():
        async with agent.astream("Hello") as stream:
            async for event in stream:
                if isinstance(event, TextDelta):
                    raise KeyError

    scene.server.add(altered(scene.reply("First"), never_ending))
    agent = scene.agent(hooks=[summaries := Summaries()])
    if is_async:
        with pytest.raises(KeyError):
            asyncio.run(leave())
    else:
        with agent.stream("Hello") as stream:
            next(event for event in stream if isinstance(event, TextDelta))
    assert [summary.status for summary in summaries] == ["cancelled"]
    scene.wait_until(lambda: not scene.server.open_connections)


def test_a_cancelled_task_closes_its_connection(each_transport):
    async def main():
        task = asyncio.create_task(each_transport.agent().arun("Hello"))
        await asyncio.to_thread(each_transport.wait_until, lambda: server.requests)
        task.cancel()
        await asyncio.wait([task])
        assert task.cancelled()
        await asyncio.to_thread(each_transport.wait_until, lambda: not server.open_connections)

    server = each_transport.server
    server.add(Reply(chunks=repeat(b" "), gap_seconds=0.002))
    asyncio.run(main())


@pytest.mark.parametrize("transport", ["own", "httpx", "httpx2"])
def test_a_connection_that_opens_after_the_deadline_is_closed_unused(
    make_scene, transport, monkeypatch
):
    scene, late, look_up = make_scene("chat", transport), threading.Event(), socket.getaddrinfo
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: late.wait(10) and look_up(*a, **k))
    with pytest.raises(errors.LoopBudgetExceeded):
        scene.agent(deadline_seconds=0.2).run("Hello")
    late.set()
    scene.wait_until(lambda: scene.server.connections)
    scene.wait_until(lambda: not scene.server.open_connections)
    assert not scene.server.requests


def test_a_sync_run_works_inside_a_running_loop(scene):
    async def main():
        return scene.agent().run("Hello")

    scene.server.add(scene.reply("Hi"))
    assert asyncio.run(main()) == "Hi"


def test_one_agent_serves_many_loops_and_leaves_no_connection_of_theirs_open(own):
    async def ask(number):
        prompts = [f"{number}.{each}" for each in range(3)]
        assert await asyncio.gather(*map(agent.arun, prompts)) == prompts

    own.server.default = lambda sent: own.reply(sent.json["messages"][0]["content"])(sent)
    agent = own.agent(env={"LLM_MAX_ATTEMPTS": "1"})
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda number: asyncio.run(ask(number)), range(40)))
    own.wait_until(lambda: not own.server.open_connections)


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no fork")
def test_a_forked_child_shares_no_connection_with_its_parent(own):
    served_by = []

    def note(sent):
        served_by.append(threading.current_thread())  # the server has a thread for each connection
        return own.reply("Hi")(sent)

    own.server.default = note
    command = [sys.executable, "-W", "error", "-c", FORK]
    done = subprocess.run(
        command, env=chat_env(own.server, LLM_MAX_ATTEMPTS="1"), capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    before, child, child_async, after = served_by
    assert before is after
    assert len({before, child, child_async}) == 3
