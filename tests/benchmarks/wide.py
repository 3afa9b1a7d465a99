"""Times agentloop alone on awkward jobs, at a usual size and at ten times that size.

    python wide.py [JOB ... | --publish]

Each figure is the client's CPU in ms, the least of up to five runs. The model is a script in
another process. Growth is the larger figure over the smaller, for the mode that grows most.
"""

import asyncio
import json
import multiprocessing
import os
import resource
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import task
import trustme
from agentloop_openai.testing import chat_reply
from publish import SPEED_PAGE, replace_figures
from pydantic import BaseModel
from run import mock_server

from agentloop import Agent, Transcript, hookimpl, tool
from agentloop.testing import MODES, Reply, ScriptedServer, call
from agentloop.transcript import ImagePart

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


@job(20)
def tls_rounds(size):
    def answer(request):
        more = request.body.count(b'"tool_call_id"') < size
        return chat_reply(call("search", key="k", size=64) if more else "done")(request)

    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    with (
        authority.cert_pem.tempfile() as file,
        scripted(answer, context) as url,
        agent_at(url, env={"SSL_CERT_FILE": file}) as agent,
    ):
        yield expecting("done", agent, "Go")


@job(200)
def tools_offered(size):
    more = [tool(task.TOOLS[0], name=f"tool_{number}") for number in range(size)]
    with rounds_of(10, tools=[*task.TOOLS, *more]) as work:
        yield work


@job(64)
def parallel_calls(size):
    calls = [call("search", key=str(number), size=64) for number in range(size)]
    with scripted(first_then_done(chat_reply(*calls))) as url, agent_at(url) as agent:
        yield expecting("done", agent, "Go")


@job(200)
def rounds(size):
    with rounds_of(size) as work:
        yield work


@job(1)
def argument_megabytes(size):
    wanted = call("search", key="x" * size * 10**6, size=8)
    text = json.dumps(wanted.arguments)
    pieces = [{"name": "search"}] + [
        {"arguments": text[n : n + 20]} for n in range(0, len(text), 20)
    ]
    deltas = [{"delta": {"tool_calls": [{"index": 0, "function": piece}]}} for piece in pieces]
    stream = Reply.sse([*({"choices": [delta]} for delta in deltas), "[DONE]"])
    stream = Reply(b"".join(stream.chunks), headers=stream.headers)
    first = first_then_done(lambda r: stream if r.json.get("stream") else chat_reply(wanted)(r))
    with scripted(first) as url, agent_at(url) as agent:
        yield expecting("done", agent, "Go")


@job(10)
def image_megabytes(size):
    images = [ImagePart.from_bytes(os.urandom(10**6), "image/png") for _ in range(size)]
    with rounds_of(5, images) as work:
        yield work


@job(100)
def output_items(size):
    class Item(BaseModel):
        name: str
        cents: int

    text = json.dumps({"value": [{"name": "tea", "cents": number} for number in range(size)]})
    with scripted(chat_reply(text)) as url, agent_at(url, ()) as agent:
        yield expecting(text, agent, "Go", output_type=list[Item])


@job(10)
def hooks(size):
    names = (
        "on_request on_response on_text_delta on_tool_start on_tool_end prepare_request before_tool"
    )
    idle = type("Idle", (), {name: hookimpl(lambda self, context: None) for name in names.split()})
    with rounds_of(10, hooks=[idle() for _ in range(size)]) as work:
        yield work


@job(200)
def rounds_saved_and_loaded(size):
    with mock_server() as port, agent_at(f"http://127.0.0.1:{port}") as agent:
        transcript = agent.run_result(task.prompt(size, size=2048)).transcript
    yield lambda mode: Transcript.model_validate_json(transcript.model_dump_json())


@job(500)
def conversations_at_once(size):
    prompt = task.prompt(3, delay=100)

    async def one(agent, streamed):
        if not streamed:
            return await agent.arun(prompt)
        async with agent.astream(prompt) as stream:
            async for _ in stream:
                pass
        return stream.result.text

    async def gather(agent, streamed):
        return await asyncio.gather(*(one(agent, streamed) for _ in range(size)))

    def work(mode):
        with agent_at(url, task.ASYNC_TOOLS if mode.is_async else task.TOOLS) as agent:
            if mode.is_async:
                texts = asyncio.run(gather(agent, mode.streamed))
            else:
                with ThreadPoolExecutor(size) as pool:
                    texts = list(pool.map(lambda _: mode.run(agent, prompt).text, range(size)))
        assert texts == ["done:3"] * size

    with mock_server() as port:
        url = f"http://127.0.0.1:{port}"
        yield work


def cpu_ms(works, mode):
    """The least for each piece of work. They take turns, so that a slow spell falls on both."""
    samples = [[] for _ in works]
    while len(samples[-1]) < 5 and sum(samples[-1]) < 10:
        for work, taken in zip(works, samples, strict=True):
            began = time.process_time()
            work(mode)
            taken.append(time.process_time() - began)
    return [min(taken) * 1e3 for taken in samples]


def help_command():
    def least_ms(*command):
        def once():
            began = time.perf_counter()
            subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
            return time.perf_counter() - began

        return min(once() for _ in range(20)) * 1e3

    bare, click = (least_ms(sys.executable, "-c", code) for code in ("pass", "import click"))
    ours = least_ms(Path(sys.executable).with_name("agentloop"), "--help")
    return (
        f"`agentloop --help` takes {ours:.0f} ms. A bare interpreter takes {bare:.0f} ms, "
        f"and one that imports click {click:.0f} ms."
    )


def report_lines(names):
    yield f"| job | size | {' | '.join(map(str, MODES))} | growth |\n|---{'|--:' * 6}|"
    for name in names:
        usual, prepare = JOBS[name]
        with prepare(usual) as small_job, prepare(10 * usual) as large_job:
            pairs = [cpu_ms([small_job, large_job], mode) for mode in MODES]
        cells = [f"{small:,.1f} / {large:,.1f}" for small, large in pairs]
        growth = max(large / small for small, large in pairs)
        label = name.replace("_", " ")
        yield f"| {label} | {usual:,} / {10 * usual:,} | {' | '.join(cells)} | {growth:.1f}x |"
    yield f"\n{help_command()}"


def main():
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    publishing, lines = sys.argv[1:] == ["--publish"], []
    for line in report_lines(JOBS if publishing else sys.argv[1:] or JOBS):
        print(line, flush=True)
        lines.append(line)
    if publishing:
        replace_figures(SPEED_PAGE, "large jobs", "\n".join(lines))


if __name__ == "__main__":
    main()
