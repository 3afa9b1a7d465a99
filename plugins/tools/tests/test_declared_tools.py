"""Helpers that carry their own declarations, on codecs that do not know them."""

import json
from contextlib import ExitStack

import pytest
from agentloop_anthropic.testing import hosted_blocks, messages_reply
from agentloop_bedrock.testing import converse_reply
from agentloop_openai.testing import responses_reply
from agentloop_tools import file_search, hosted_calls, image_generation, remote_mcp, web_search
from anthropic.types.beta import BetaMCPToolsetParam, BetaRequestMCPServerURLDefinitionParam
from openai.types.responses import FileSearchToolParam, tool_param
from pydantic import TypeAdapter

from agentloop import Agent, HostedTool, ModelOptions, Transcript, errors
from agentloop.provider import Declaration, HostedItem
from agentloop.testing import Recorder, Replay, Reply
from agentloop.transcript import ImagePart, Source

TOKEN = "canary-token-of-the-mcp-server"
WIKI = remote_mcp("wiki", "https://wiki.example/mcp", token=TOKEN, allowed_tools=["read"])
PNG = ImagePart.from_bytes(b"\x89PNG picture", "image/png")
PASSAGES = [
    {"filename": "tides.pdf", "text": "High at 6."},
    {"filename": "tides.pdf", "text": "Low."},
]
FOUND = {
    "type": "file_search_call",
    "id": "fs_1",
    "status": "completed",
    "queries": ["tides"],
    "results": PASSAGES,
}
DRAWN = {
    "type": "image_generation_call",
    "id": "ig_1",
    "status": "completed",
    "result": PNG.data,
    "revised_prompt": "A wave",
}
LISTED = {"type": "mcp_list_tools", "id": "ml_1", "server_label": "wiki", "tools": []}
CALLED = {
    "type": "mcp_call",
    "id": "m1",
    "server_label": "wiki",
    "name": "read",
    "arguments": '{"page": 1}',
    "output": "High at 6.",
}
USED = {
    "type": "mcp_tool_use",
    "id": "m1",
    "server_name": "wiki",
    "name": "read",
    "input": {"page": 1},
}
ANSWERED = {
    "type": "mcp_tool_result",
    "tool_use_id": "m1",
    "is_error": False,
    "content": [{"type": "text", "text": "High at 6."}],
}
READ = {"server": "wiki", "tool": "read", "arguments": {"page": 1}}


@pytest.fixture
def agent_on(server):
    def make(provider, *tools, **arguments):
        prefix = provider.upper()
        env = {f"{prefix}_API_KEY": "fake", f"{prefix}_BASE_URL": server.url}
        return opened.enter_context(Agent.from_env(env, tools, model=provider, **arguments))

    with ExitStack() as opened:
        yield make


def saved_and_continued(transcript):
    transcript = Transcript.model_validate_json(transcript.model_dump_json())
    transcript.add_user_message("Sure?")
    return transcript


def fits(kind, value):
    """The SDK's type takes the value, and knows each of its fields."""
    return value.keys() == TypeAdapter(kind).validate_python(value).keys()


def test_declarations_fit_the_vendors_types(agent_on, server):
    server.add(responses_reply("Hi"), messages_reply("Hi"))
    search, draw = file_search(["vs_1"], max_results=3), image_generation(quality="low")
    agent_on("openai", web_search(), search, draw, WIKI).run("Hello")
    other, beta = remote_mcp("mail", "https://mail.example"), {"Anthropic-Beta": "mine"}
    agent_on("anthropic", WIKI, other, model_options=ModelOptions(extra_headers=beta)).run("Hello")
    openai, anthropic = (request.json for request in server.requests)
    kinds = FileSearchToolParam, tool_param.ImageGeneration, tool_param.Mcp
    assert [*map(fits, kinds, openai["tools"][1:])] == [True] * 3
    assert {"web_search_call.action.sources", "file_search_call.results"} <= set(openai["include"])
    assert [fits(BetaMCPToolsetParam, tool) for tool in anthropic["tools"]] == [True] * 2
    servers = anthropic["mcp_servers"]
    assert [fits(BetaRequestMCPServerURLDefinitionParam, each) for each in servers] == [True] * 2
    assert (servers[0]["authorization_token"], openai["tools"][3]["authorization"]) == (
        TOKEN,
        TOKEN,
    )
    betas = server.requests[1].headers["anthropic-beta"].split(",")
    assert (betas[0], betas.count("mcp-client-2025-11-20")) == ("mine", 1)


@pytest.mark.parametrize(
    ("provider", "tool", "items", "arguments", "output"),
    [
        ("openai", file_search(["vs_1"]), [FOUND], {"query": "tides"}, "High at 6.\nLow."),
        ("openai", image_generation(), [DRAWN], {"prompt": "A wave"}, ""),
        ("openai", WIKI, [LISTED, CALLED], READ, "High at 6."),
        ("anthropic", WIKI, [USED, ANSWERED], READ, "High at 6."),
    ],
)
def test_a_result_is_read_replayed_and_told_to_another_provider(
    agent_on, server, mode, provider, tool, items, arguments, output
):
    reply = responses_reply if provider == "openai" else messages_reply
    server.add(reply(*items, "At six."), reply("Yes."), converse_reply("Yes."))
    transcript = mode.run(agent_on(provider, tool)).transcript
    (call,) = hosted_calls(transcript)
    assert (call.kind, call.arguments, call.output, call.is_error) == (
        tool.kind,
        arguments,
        output,
        False,
    )
    mode.run(agent_on(provider, tool), saved_and_continued(transcript))
    sent = server.requests[1].json
    history = sent["input"] if provider == "openai" else sent["messages"][1]["content"]
    assert [item for item in history if item in items] == items
    mode.run(agent_on("bedrock"), saved_and_continued(transcript))
    told = "".join(block["text"] for block in server.requests[2].json["messages"][1]["content"])
    assert all(text in told for text in (tool.kind, json.dumps(arguments), output))


def test_an_image_may_be_the_whole_reply_and_files_are_sources(agent_on, server, mode):
    server.add(responses_reply(FOUND, DRAWN))
    result = mode.run(agent_on("openai", file_search(["vs_1"]), image_generation()))
    found, _, image = result.transcript.messages[-1].content
    assert (found.sources, image) == ((Source(title="tides.pdf"),), PNG)
    assert result.summary.status == "completed"


def test_a_failed_call_is_an_error_part(agent_on, server, mode):
    error = {"type": "http_error", "code": 502, "message": "Down."}
    server.add(responses_reply(CALLED | {"output": None, "error": error}, "Sorry."))
    server.add(messages_reply(USED, ANSWERED | {"is_error": True, "content": "Down."}, "Sorry."))
    for provider in ("openai", "anthropic"):
        (call,) = hosted_calls(mode.run(agent_on(provider, WIKI)).transcript)
        assert (call.is_error, call.output) == (True, "Down.")


def test_a_result_that_follows_a_pause_finds_its_call(agent_on, server, mode):
    server.add(messages_reply(USED, finish="pause_turn"), messages_reply(ANSWERED, "At six."))
    (call,) = hosted_calls(mode.run(agent_on("anthropic", WIKI)).transcript)
    assert (call.arguments, call.output) == (READ, "High at 6.")
    assert server.requests[1].json["messages"][-1]["content"][0]["type"] == "mcp_tool_use"


def test_an_outside_helper_improves_on_what_a_codec_reads(agent_on, server, mode):
    items = (
        HostedItem(match={"name": "tides"}, arguments={"port": "input.port"}),
        HostedItem(match={"type": "tides_tool_result"}, id="tool_use_id", output=("content.high",)),
    )
    declared = {"anthropic:messages": Declaration(tool={"type": "tides_1"}, items=items)}
    server.add(
        messages_reply("Hm.", *hosted_blocks("tides", {"port": "Oslo"}, {"high": 6}), "Six.")
    )
    agent = agent_on("anthropic", HostedTool(kind="tide_table", declarations=declared))
    _, call, _ = mode.run(agent).transcript.messages[-1].content
    assert (call.kind, call.arguments, call.output) == ("tide_table", {"port": "Oslo"}, "6")


def test_a_provider_without_a_declaration_refuses_the_tool(agent_on):
    with pytest.raises(errors.ConfigurationError, match=r"file_search.*the API responses only"):
        agent_on("anthropic", file_search(["vs_1"]))


def test_a_token_is_in_no_repr_error_or_recording(agent_on, server, tmp_path):
    server.add(lambda sent: Reply({"error": {"message": str(sent.json["tools"])}}, 400))
    server.add(responses_reply(CALLED, "At six."))
    path = tmp_path / "recording.json"
    agent = Agent([WIKI], client=Recorder(agent_on("openai").client, path))
    with pytest.raises(errors.BadRequestError, match=r"wiki\.example") as caught:
        agent.run("Hello")
    agent.run("Again")
    assert TOKEN not in f"{WIKI!r} {caught.value} {path.read_text()}"
    assert Agent([WIKI], client=Replay(path)).run("Again") == "At six."


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: file_search("vs_1"), "vector_store_ids"),
        (lambda: file_search(["vs_1"], max_results=0), "max_results"),
        (lambda: image_generation(size=1024), "size"),
        (lambda: remote_mcp("my wiki", "https://a.example"), "name"),
        (lambda: remote_mcp("wiki", "http://a.example"), "url"),
        (lambda: remote_mcp("wiki", "https://a.example", token=" "), "token"),
        (lambda: remote_mcp("wiki", "https://a.example", allowed_tools=[]), "allowed_tools"),
    ],
)
def test_a_bad_argument_is_named(make, named):
    with pytest.raises(errors.ConfigurationError, match=named):
        make()
