"""A user's SDK client as the transport. Each has fake credentials and a loopback address."""

import asyncio
import base64
import gzip
import json
import os
import socket
import struct
import traceback
import zlib
from dataclasses import replace
from types import SimpleNamespace

import anthropic
import httpx2
import pytest
from agentloop_anthropic.testing import messages_reply
from scenes import add, results

from agentloop import Agent, HostedTool, ModelOptions, errors
from agentloop.testing import Reply
from agentloop.transcript import ThinkingPart, ToolCallPart

SECRET = "fake-credential-0123456789"
MODEL = "claude-sonnet-5-6"
AWS = {"aws_access_key": "AKIAFAKE", "aws_secret_key": "fake-signing", "aws_region": "us-east-1"}
VERTEX_PATH = f"/projects/p/locations/global/publishers/anthropic/models/{MODEL}"
# The class, its arguments, and the paths of a plain and of a streamed call.
CLIENTS = {
    "direct": ("Anthropic", {"api_key": SECRET}, ["/v1/messages"] * 2),
    "foundry": (
        "AnthropicFoundry",
        {"azure_ad_token_provider": lambda: SECRET},
        ["/v1/messages"] * 2,
    ),
    "mantle": (
        "AnthropicBedrockMantle",
        {"api_key": SECRET, "aws_region": "us-east-1"},
        ["/v1/messages"] * 2,
    ),
    "bedrock": (
        "AnthropicBedrock",
        {**AWS, "aws_session_token": SECRET},
        [f"/model/{MODEL}/invoke", f"/model/{MODEL}/invoke-with-response-stream"],
    ),
    "vertex": (
        "AnthropicVertex",
        {"access_token": SECRET, "region": "global", "project_id": "p"},
        [f"{VERTEX_PATH}:rawPredict", f"{VERTEX_PATH}:streamRawPredict"],
    ),
}
every_client = pytest.mark.parametrize("kind", CLIENTS)


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, tmp_path):
    """Hide this machine's settings from the SDK, and fail a test that names any other host."""
    for name in list(os.environ):
        if name.upper().endswith("_PROXY") or name.startswith(("AWS_", "ANTHROPIC_", "GOOGLE_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    strangers, resolve = [], socket.getaddrinfo

    def guarded(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            strangers.append(host)
            raise OSError(f"{host} is not the scripted server")
        return resolve(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", guarded)
    yield
    assert not strangers


@pytest.fixture
def agent_on(server):
    """Makes agents on SDK clients. These keep no connection, so that any event loop will do."""

    def make(kind, tools=(), *, is_async=False, client=None, model=MODEL, **arguments):
        name, credentials, _ = CLIENTS[kind]
        http = (httpx2.AsyncClient if is_async else httpx2.Client)(
            verify=False, follow_redirects=True, limits=httpx2.Limits(max_keepalive_connections=0)
        )
        options = {"base_url": server.url, "http_client": http, **credentials, **(client or {})}
        sdk = getattr(anthropic, "Async" * is_async + name)(**options)
        env = {"LLM_RETRY_WAIT_SECONDS": "0.001"}
        return Agent.from_env(env, tools, model=f"anthropic:{model}", http_client=sdk, **arguments)

    return make


def aws_frame(payload, **headers):
    """One message of AWS's binary event stream."""
    fields = b""
    for name, value in headers.items():
        label = f":{name.replace('_', '-')}".encode()
        fields += bytes([len(label)]) + label + struct.pack(">BH", 7, len(value)) + value.encode()
    body = json.dumps(payload).encode()
    frame = struct.pack(">II", 16 + len(fields) + len(body), len(fields))
    frame += struct.pack(">I", zlib.crc32(frame)) + fields + body
    return frame + struct.pack(">I", zlib.crc32(frame))


def aws_stream(*frames):
    return Reply(chunks=frames, headers={"content-type": "application/vnd.amazon.eventstream"})


def cloud_reply(*pieces, **fields):
    """A `messages_reply` that also streams as Bedrock does."""
    answer = messages_reply(*pieces, **fields)

    def framed(request):
        if not request.path.endswith("invoke-with-response-stream"):
            return answer(request)
        events = answer(replace(request, body=b'{"stream": true}')).chunks
        payloads = [{"bytes": base64.b64encode(e.partition(b"data: ")[2]).decode()} for e in events]
        return aws_stream(
            *(aws_frame(p, message_type="event", event_type="chunk") for p in payloads)
        )

    return framed


@every_client
def test_a_tool_loop_runs_with_no_key_variable(server, agent_on, mode, kind):
    call = ToolCallPart(id="t1", tool_name="add", arguments={"a": 1, "b": 2})
    server.add(cloud_reply(ThinkingPart(text="Add."), call), cloud_reply("It is ", "3."))
    result = mode.run(agent_on(kind, [add], is_async=mode.is_async))
    assert (result.text, results(result.transcript)[0].content) == ("It is 3.", "3")
    assert result.summary.usage.output_tokens == 10
    assert [request.path for request in server.requests] == [CLIENTS[kind][2][mode.streamed]] * 2
    last = server.requests[1]
    assert SECRET in str(last.headers)
    assert last.json["messages"][1]["content"][0]["signature"] == "scripted"
    betas = last.json.get("anthropic_beta") or [last.headers["anthropic-beta"]]
    assert betas == ["thinking-binding-controls-2026-08-01"]
    on_block = "cache_control" in last.json["messages"][-1]["content"][-1]
    assert (on_block, "cache_control" in last.json) == (kind != "direct", kind == "direct")


def test_either_kind_of_client_serves_either_kind_of_run(server, agent_on):
    server.default = messages_reply("Hi")
    assert agent_on("direct", is_async=True).run("Hello") == "Hi"
    assert asyncio.run(agent_on("direct").arun("Hello")) == "Hi"


@every_client
@pytest.mark.parametrize("is_async", [False, True])
def test_every_attempt_is_ours_and_is_logged(server, agent_on, kind, is_async):
    server.default = Reply({"message": "Slow down."}, 429, {"retry-after": "0", "request-id": "r"})
    with pytest.raises(errors.RateLimited, match="Slow down") as caught:
        agent_on(kind, is_async=is_async, client={"max_retries": 5}).run("Hello")
    log = caught.value.attempt_log
    assert [(each.status_code, each.request_id) for each in log] == [(429, "r")] * 3
    assert len(server.requests) == 3


@every_client
def test_an_echoed_credential_is_scrubbed(server, agent_on, kind):
    server.add(lambda request: Reply({"message": f"Refused: {request.headers}"}, 401))
    with pytest.raises(errors.AuthError, match=r"\*\*\*") as caught:
        agent_on(kind).run("Hello")
    shown = traceback.TracebackException.from_exception(caught.value, capture_locals=True)
    assert SECRET not in "".join(shown.format())


@pytest.mark.parametrize("status", [303, 307])
def test_a_redirect_is_not_followed(server, agent_on, status):
    server.add(Reply(status=status, headers={"location": "/elsewhere"}))
    with pytest.raises(errors.ProviderError, match="base_url") as caught:
        agent_on("direct").run("Hello")
    assert (caught.value.phase, len(server.requests)) == ("redirect", 1)


def test_a_refused_connection_counts_as_not_sent(agent_on):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        agent = agent_on("direct", client={"base_url": f"http://127.0.0.1:{deaf.getsockname()[1]}"})
        with pytest.raises(errors.ProviderUnavailable) as caught:
            agent.run("Hello")
    assert (caught.value.phase, caught.value.request_sent) == ("connect", False)


def test_a_client_that_cannot_get_its_token_fails_once_with_the_cause(server, agent_on):
    def token():
        raise RuntimeError("the login has expired")

    with pytest.raises(errors.ProviderError, match="the login has expired") as caught:
        agent_on("foundry", client={"azure_ad_token_provider": token}).run("Hello")
    assert [each.request_sent for each in caught.value.attempt_log] == [False]
    assert not server.requests


def test_the_deadline_holds_on_a_silent_server(server, agent_on):
    server.default = Reply(delay_seconds=60)
    with pytest.raises(errors.LoopBudgetExceeded) as caught:
        agent_on("direct", deadline_seconds=0.3).run("Hello")
    assert caught.value.status == "deadline_exceeded"


def test_a_compressed_reply_is_read(server, agent_on):
    def compressed(request):
        body = gzip.compress(json.dumps(messages_reply("Hi")(request).body).encode())
        return Reply(body, headers={"content-encoding": "gzip"})

    server.add(compressed)
    assert agent_on("direct").run("Hello") == "Hi"


def test_throttling_inside_a_bedrock_stream_is_retried_as_a_rate_limit(server, agent_on):
    kinds = {"message_type": "exception", "exception_type": "throttlingException"}
    server.default = aws_stream(aws_frame({"message": "Too many tokens."}, **kinds))
    with pytest.raises(errors.RateLimited, match="Too many tokens"):
        agent_on("bedrock", max_tokens=64_000).run("Hello")
    assert len(server.requests) == 3


@pytest.mark.parametrize("kind", ["direct", "vertex", "bedrock"])
def test_the_clients_own_beta_header_is_kept(server, agent_on, kind):
    server.add(messages_reply("Hi"))
    agent_on(kind, client={"default_headers": {"Anthropic-Beta": "mine"}}).run("Hello")
    sent = server.requests[0]
    betas = sent.json.get("anthropic_beta") or sent.headers["anthropic-beta"].split(",")
    assert sorted(map(str.strip, betas)) == ["mine", "thinking-binding-controls-2026-08-01"]


def test_a_deployment_is_claude_and_its_reply_tells_which(server, agent_on):
    server.default = messages_reply(ThinkingPart(text="Hm."), "Hi", model=MODEL)
    with pytest.warns(errors.OptionIgnored, match="temperature"):
        agent = agent_on("foundry", model="prod", model_options=ModelOptions(temperature=0))
    transcript = agent.run_result("Hello").transcript
    transcript.add_user_message("More")
    agent.converse(transcript)
    first, second = (request.json for request in server.requests)
    assert "thinking" not in first
    assert second["thinking"]["block_binding"] == {"prefix_mismatch_behavior": "drop_block"}


def test_a_hosted_tool_that_the_cloud_lacks_is_refused(agent_on):
    with pytest.raises(errors.ConfigurationError, match="cannot run the hosted tool web_search"):
        agent_on("bedrock", [HostedTool(kind="web_search")])


def test_another_vendors_client_is_refused(server):
    other = SimpleNamespace(post=print, base_url=server.url, max_retries=0)
    with pytest.raises(errors.ConfigurationError, match="client of the anthropic package"):
        Agent.from_env({}, model="anthropic", http_client=other)
