"""Registers jobs, and gives them models to talk to."""

import asyncio
import multiprocessing
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import task
from agentloop_openai.testing import chat_reply
from run import mock_server

from agentloop import Agent
from agentloop.testing import ScriptedServer

JOBS = {}


def job(size):
    """Registers a context manager that takes a size and gives the work to time, by mode."""

    def register(function):
        JOBS[function.__name__] = size, contextmanager(function)

    return register


def agent_at(url, tools=task.TOOLS, env=None, **arguments):
    env = {"COMPATIBLE_BASE_URL": f"{url}/v1", "COMPATIBLE_MODEL": "m", **(env or {})}
    return Agent.from_env(env, tools, model="compatible", max_iterations=10**6, **arguments)


@contextmanager
def scripted(answer, tls=None):
    """A server in a child process, so that its CPU is not counted as ours."""

    def serve():
        with ScriptedServer(
            default=lambda r: (server.requests.clear(), answer(r))[1], tls=tls
        ) as server:
            theirs.send(server.url)
            theirs.recv()

    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=serve, daemon=True)
    child.start()
    yield ours.recv()
    ours.send("stop")
    child.join()


def first_then_done(first):
    return lambda r: (chat_reply("done") if b'"tool_call_id"' in r.body else first)(r)


def expecting(text, agent, prompt, **options):
    def work(mode):
        result = mode.run(agent, prompt, **options)
        assert result.text == text, result.text[:200]
        assert not result.summary.tool_errors

    return work


@contextmanager
def rounds_of(count, start=(), **arguments):
    with mock_server() as port, agent_at(f"http://127.0.0.1:{port}", **arguments) as agent:
        yield expecting(f"done:{count}", agent, [task.prompt(count), *start])


def all_at_once(mode, agent, prompt, count):
    """The answers of as many runs, on a thread or in a task each."""

    async def one():
        if not mode.streamed:
            return await agent.arun(prompt)
        async with agent.astream(prompt) as stream:
            async for _ in stream:
                pass
        return stream.result.text

    async def gather():
        return await asyncio.gather(*(one() for _ in range(count)))

    if mode.is_async:
        return asyncio.run(gather())
    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(lambda _: mode.run(agent, prompt).text, range(count)))
