"""Jobs that are large in one way or another, over HTTP."""

import json
import os
import ssl

import task
import trustme
from agentloop_openai.testing import chat_reply
from pydantic import BaseModel
from run import mock_server

from agentloop import Transcript, hookimpl, tool
from agentloop.testing import Reply, call
from agentloop.transcript import ImagePart

from .harness import agent_at, all_at_once, expecting, first_then_done, job, rounds_of, scripted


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

    def work(mode):
        with agent_at(url, task.ASYNC_TOOLS if mode.is_async else task.TOOLS) as agent:
            assert all_at_once(mode, agent, prompt, size) == ["done:3"] * size

    with mock_server() as port:
        url = f"http://127.0.0.1:{port}"
        yield work


@job(10)
def result_megabytes(size):
    def read() -> str:
        return text

    text = "x" * size * 10**6
    with scripted(first_then_done(chat_reply(call("read")))) as url, agent_at(url, [read]) as agent:
        yield expecting("done", agent, "Go")
