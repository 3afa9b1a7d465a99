"""Many runs at once on one agent, through the real exporter to a receiver on the loopback."""

import asyncio
import threading
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest
from agentloop_otel import OpenTelemetry
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from agentloop import Agent
from agentloop.testing import FakeClient, Reply, call

RUNS = 50


def make_agent(provider):
    tracer, hook = provider.get_tracer("test"), OpenTelemetry(tracer_provider=provider)
    all_under_way = threading.Barrier(RUNS, timeout=60)

    def lookup(number: str) -> None:
        with tracer.start_as_current_span(f"query {number}"):
            all_under_way.wait()

    async def fetch(number: str) -> None:
        with tracer.start_as_current_span(f"get {number}"):
            await asyncio.sleep(0)

    def client(calls):
        def answer(request):
            return "Done" if len(request.messages) > 1 else calls(request.messages[0].text)

        return FakeClient(*[answer] * 2 * RUNS, model="m")

    def same_ids(n):
        calls = call("lookup", number=n), call("helper", task=n)
        return [each.model_copy(update={"id": each.tool_name}) for each in calls]

    fetching = client(lambda n: call("fetch", number=n))
    helper = Agent([fetch], client=fetching, name="helper", hooks=[hook]).as_tool("Helps.")
    return Agent([lookup, helper], client=client(same_ids), name="lead", hooks=[hook])


def expected_tree(number):
    chats = [("chat m", [])] * 2
    helper = ("invoke_agent helper", [*chats, ("execute_tool fetch", [(f"get {number}", [])])])
    tools = [("execute_tool helper", [helper]), ("execute_tool lookup", [(f"query {number}", [])])]
    return f"caller {number}", [("invoke_agent lead", [*chats, *tools])]


def received_trees(requests):
    children = defaultdict(list)
    for request in requests:
        for resource in ExportTraceServiceRequest.FromString(request.body).resource_spans:
            for span in (span for scope in resource.scope_spans for span in scope.spans):
                children[span.parent_span_id and span.trace_id + span.parent_span_id].append(span)

    def below(key):
        return sorted((s.name, below(s.trace_id + s.span_id)) for s in children.pop(key, []))

    trees = below(b"")
    assert not children, "some spans have no parent"
    return trees


@pytest.fixture
def provider(server):
    server.default = Reply(b"", headers={"content-type": "application/x-protobuf"})
    traces = TracerProvider(shutdown_on_exit=False)
    traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(f"{server.url}/v1/traces")))
    yield traces
    traces.shutdown()


def test_each_of_many_runs_arrives_as_its_own_tree(mode, server, provider):
    agent, span = make_agent(provider), provider.get_tracer("test").start_as_current_span

    def run(number):
        with span(f"caller {number}"):
            mode.run(agent, str(number), conversation_id="shared")

    async def arun(number):
        with span(f"caller {number}"):
            if not mode.streamed:
                return await agent.arun(str(number), conversation_id="shared")
            async with agent.astream(str(number), conversation_id="shared") as stream:
                return [event async for event in stream]

    async def on_one_loop():
        await asyncio.gather(*map(arun, range(RUNS)))

    if mode.is_async:
        asyncio.run(on_one_loop())
    else:
        with ThreadPoolExecutor(RUNS) as pool:
            list(pool.map(run, range(RUNS)))
    assert provider.force_flush()
    assert received_trees(server.requests) == sorted(map(expected_tree, range(RUNS)))
