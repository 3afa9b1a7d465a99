"""Tools that watch or replace httpx see our requests, with default settings."""

import gzip
from dataclasses import replace

import httpx
import pytest
import respx
import vcr
from agentloop_openai.testing import chat_reply
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from scenes import add, chat_agent

from agentloop import errors
from agentloop.testing import Received, ScriptedServer, altered, call

# The larger is sent in slices.
SIZES = pytest.mark.parametrize("size", [10, 2**19], ids=["small", "large"])


def compressed(reply):
    headers = reply.in_pieces([]).headers | {"content-encoding": "gzip"}
    body = gzip.compress(b"".join(reply.pieces()))
    return replace(reply, body=body, chunks=None, headers=headers)


@SIZES
def test_respx_answers_in_place_of_the_server(server, mode, size):
    def answer(request):
        reply = chat_reply("Mocked.")(Received("POST", "", {}, request.content))
        headers = reply.in_pieces([]).headers
        return httpx.Response(200, headers=headers, content=b"".join(reply.pieces()))

    with respx.mock as mocks, chat_agent(server) as agent:
        route = mocks.post(f"{server.url}/v1/chat/completions").mock(side_effect=answer)
        assert mode.run(agent, "x" * size).text == "Mocked."
        assert b"x" * size in route.calls.last.request.content
    assert not server.connections


def test_respx_takes_over_from_a_connection_that_is_already_open(server, mode):
    server.add(chat_reply("Real."))
    with chat_agent(server) as agent:
        mode.run(agent)
        with respx.mock, pytest.raises(errors.ProviderError, match="not mocked"):
            mode.run(agent)
    assert len(server.requests) == 1


@SIZES
def test_vcrpy_records_and_then_replays_with_the_server_gone(mode, tmp_path, size):
    def run(record_mode):
        with (
            vcr.use_cassette(str(tmp_path / "tape.yaml"), record_mode=record_mode) as cassette,
            chat_agent(server, [add]) as agent,
        ):
            return mode.run(agent, "x" * size).text, len(cassette), cassette.play_count

    replies = chat_reply(call("add", a=2, b=3)), altered(chat_reply("Fi", "ve."), compressed)
    with ScriptedServer(*replies) as server:
        assert run("once") == ("Five.", 2, 0)
    assert "x" * size in server.requests[0].body.decode()
    assert run("none") == ("Five.", 2, 2)


def test_vcrpy_stops_a_request_that_it_has_not_recorded(server, mode, tmp_path):
    with (
        vcr.use_cassette(str(tmp_path / "tape.yaml"), record_mode="none"),
        chat_agent(server) as agent,
        pytest.raises(errors.ProviderError, match="cassette"),
    ):
        mode.run(agent)
    assert not server.connections


def test_opentelemetry_makes_a_span_of_each_request_beneath_the_callers(server, mode):
    exporter, provider = InMemorySpanExporter(), TracerProvider()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    server.add(chat_reply(call("add", a=2, b=3)), chat_reply("Five."))
    HTTPXClientInstrumentor().instrument(tracer_provider=provider)
    try:
        tracer = provider.get_tracer("shop")
        with tracer.start_as_current_span("checkout"), chat_agent(server, [add]) as agent:
            assert mode.run(agent).text == "Five."
    finally:
        HTTPXClientInstrumentor().uninstrument()
    *posts, caller = exporter.get_finished_spans()
    assert [(span.name, span.parent) for span in posts] == [("POST", caller.context)] * 2
    for span, request in zip(posts, server.requests, strict=True):
        assert f"{span.context.span_id:016x}" in request.headers["traceparent"]
