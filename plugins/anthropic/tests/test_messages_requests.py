"""What is sent for each option, model and kind of content."""

import subprocess
import sys

import pytest
from agentloop_anthropic.testing import messages_reply
from pydantic import BaseModel, Field
from scenes import add

from agentloop import HostedTool
from agentloop.errors import ConfigurationError, OptionIgnored
from agentloop.provider import ModelRequest, ToolSchema
from agentloop.transcript import DocumentPart, ImagePart, Message, ToolCallPart, ToolResultPart

CALL = ToolCallPart(id="t1", tool_name="add", arguments={"a": 1, "b": 2})
MARKER = {"type": "ephemeral"}
BETA = "thinking-binding-controls-2026-08-01"


@pytest.fixture
def sent(server, claude):
    """The JSON of a run's only request."""

    def run(*arguments, prompt="Hello", **options):
        server.add(messages_reply("Hi"))
        assert claude(*arguments, **options).run(prompt) == "Hi"
        return server.requests[-1].json

    return run


def test_a_bare_request_holds_only_what_the_api_needs(server, sent):
    assert sent(model="claude-haiku-4-5") == {
        "model": "claude-haiku-4-5",
        "max_tokens": 16000,
        "messages": [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
    }
    headers = server.requests[0].headers
    assert (headers["anthropic-version"], headers["authorization"]) == (
        "2026-10-21",
        "Bearer fake-key",
    )
    assert "anthropic-beta" not in headers


@pytest.mark.parametrize("tail", ["", "/", "/v1", "/v1/", "/v1/messages"])
def test_the_base_url_may_hold_part_of_the_path(server, sent, tail):
    sent(env={"ANTHROPIC_BASE_URL": f"{server.url}/gate{tail}?team=7"})
    assert server.requests[0].path == "/gate/v1/messages?team=7"


def test_making_an_agent_imports_neither_the_sdk_nor_httpx():
    program = (
        "import sys, agentloop; agentloop.Agent.from_env({'ANTHROPIC_API_KEY': 'k'});"
        "assert 'anthropic' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_with_tools_each_request_extends_the_last_and_is_cached(server, claude, mode):
    server.add(messages_reply(CALL), messages_reply("3"))
    mode.run(claude([add], system="Be exact."))
    first, second = server.requests
    assert second.body.startswith(first.body.removesuffix(b"]}"))
    assert first.json["cache_control"] == first.json["system"][0]["cache_control"] == MARKER


def test_without_tools_caching_starts_at_the_second_turn(server, claude):
    server.default = messages_reply("Hi")
    agent = claude(system="Be brief.")
    transcript = agent.run_result("Hello").transcript
    transcript.add_user_message("More")
    agent.converse(transcript)
    first, second = (request.json for request in server.requests)
    assert (first.get("cache_control"), second["cache_control"]) == (None, MARKER)
    assert second["system"] == [first["system"][0] | {"cache_control": {"type": "ephemeral"}}]


def test_caching_can_be_forced_forbidden_and_lengthened(sent):
    assert sent(cache=True)["cache_control"] == MARKER
    assert "cache_control" not in str(sent([add], system="Hm.", cache=False))
    body = sent([add], system="Hm.", extra_body={"cache_control": {"ttl": "1h"}})
    assert body["cache_control"] == body["system"][0]["cache_control"] == MARKER | {"ttl": "1h"}


def test_a_long_reply_is_streamed_even_in_a_plain_call(sent):
    assert "stream" not in sent(max_tokens=21_333)
    assert sent(max_tokens=21_334)["stream"] is True


@pytest.mark.parametrize(
    ("model", "option", "value"),
    [
        ("claude-sonnet-5-6", "temperature", 0),
        ("claude-sonnet-5-6", "reasoning_effort", "none"),
        ("claude-opus-4-6", "reasoning_effort", "xhigh"),
        ("claude-haiku-4-5-20251001", "reasoning_effort", "low"),
        ("smollm2", "reasoning_effort", "low"),
    ],
)
def test_tuning_that_a_model_lacks_is_left_out_with_one_warning(sent, model, option, value):
    with pytest.warns(OptionIgnored, match=option) as warned:
        body = sent(model=model, **{option: value})
    assert (len(warned), body) == (1, sent(model=model))


def test_effort_switches_thinking_on_where_it_is_off_by_default(sent):
    body = sent(model="us.anthropic.claude-opus-4-8-v1:0", reasoning_effort="xhigh")
    assert body["output_config"] == {"effort": "xhigh"}
    assert body["thinking"] == {"type": "adaptive", "display": "summarized"}


def test_the_users_own_betas_and_thinking_are_kept(server, sent):
    sent(extra_headers={"Anthropic-Beta": "mine"})
    assert server.requests[0].headers["anthropic-beta"] == f"mine,{BETA}"
    off = {"thinking": {"type": "disabled"}}
    assert sent(model="claude-haiku-5-5", extra_body=off)["thinking"] == off["thinking"]


def test_another_model_gets_its_temperature_and_none_of_claudes_fields(sent):
    body = sent([add], model="smollm2", temperature=0, tool_choice="required")
    assert (body["temperature"], body["tool_choice"]) == (0, {"type": "any"})
    assert not body.keys() & {"cache_control", "thinking"}


@pytest.mark.parametrize(
    ("wish", "choice"),
    [
        (None, {"type": "auto", "disable_parallel_tool_use": True}),
        ("required", {"type": "any", "disable_parallel_tool_use": True}),
        ("none", {"type": "none"}),
    ],
)
def test_tool_choice_and_serial_calls_share_a_field(sent, wish, choice):
    body = sent([add], model="claude-opus-5", tool_choice=wish, parallel_tool_calls=False)
    assert body["tool_choice"] == choice


def search(**options):
    return HostedTool(kind="web_search", options=options)


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ({"tools": [add], "tool_choice": "required"}, "cannot be forced"),
        ({"model": "claude-opus-5", "tool_choice": "required"}, "at least one tool"),
        ({"stop_sequences": ["\n"]}, "whitespace"),
        ({"tools": [search(engine="x")]}, "no option engine"),
        ({"tools": [search(allowed_domains=["a"], blocked_domains=["b"])]}, "not both"),
        ({"tools": [search(), search(max_uses=1)]}, "Two tools are named web_search"),
    ],
)
def test_what_cannot_be_honoured_is_refused_when_the_agent_is_made(claude, arguments, complaint):
    with pytest.raises(ConfigurationError, match=complaint):
        claude(**arguments)


def test_hosted_options_are_translated(sent):
    tool = search(max_uses=2, blocked_domains=["a.example"], location={"country": "GB"})
    assert sent([tool])["tools"] == [
        {
            "type": "web_search_20250305",
            "name": "web_search",
            "max_uses": 2,
            "blocked_domains": ["a.example"],
            "user_location": {"type": "approximate", "country": "GB"},
        }
    ]


class Tide(BaseModel):
    hour: int


class BoundedTide(BaseModel):
    hour: int = Field(lt=24)


@pytest.mark.parametrize(
    ("output_type", "arguments", "native"),
    [
        (Tide, {}, True),
        (BoundedTide, {}, False),
        (Tide, {"tools": [search()]}, False),
        (Tide, {"model": "smollm2"}, False),
    ],
)
def test_a_typed_result_is_native_where_it_can_be(server, claude, output_type, arguments, native):
    server.add(messages_reply('{"hour": 6}'))
    assert claude(**arguments).run_result("When?", output_type=output_type).output.hour == 6
    body = server.requests[0].json
    if native:
        assert body["output_config"]["format"]["schema"]["additionalProperties"] is False
    assert ("output_config" in body, '"hour"' in str(body.get("system"))) == (native, not native)


@pytest.mark.parametrize(
    ("version", "required", "strict"), [("5-5", ["a", "b"], 20), ("5-5", [], 12), ("5-6", [], 22)]
)
def test_tools_are_strict_only_within_the_apis_limits(server, claude, version, required, strict):
    properties = {"a": {"type": "integer"}, "b": {"type": "integer"}}
    schema = {"type": "object", "properties": properties, "required": required}
    tools = [ToolSchema(name=f"t{n}", parameters=schema, strict=True) for n in range(22)]
    server.add(messages_reply("Hi"))
    client = claude(model=f"claude-sonnet-{version}").client
    client.complete(ModelRequest(messages=[Message.from_prompt("Hi")], tools=tools))
    entries = server.requests[0].json["tools"]
    assert [entry.get("strict") for entry in entries] == [True] * strict + [None] * (22 - strict)
    closed = {"additionalProperties": False} if strict == 22 else {}
    assert entries[-1]["input_schema"] == schema | closed


def test_media_goes_in_prompts_and_in_results(server, claude):
    media = (
        ImagePart(url="data:image/png;base64,AAAA"),
        ImagePart(url="https://example.com/a.png"),
        DocumentPart.from_bytes(b"%PDF", "application/pdf", "a.pdf"),
    )
    result = ToolResultPart(call_id="t1", tool_name="add", content="", media=media)
    messages = [
        Message.from_prompt(media),
        Message(role="assistant", content=(CALL,)),
        Message(role="user", content=(result,)),
    ]
    server.add(messages_reply("Hi"))
    claude().client.complete(ModelRequest(messages=messages))
    prompt, _, answer = server.requests[0].json["messages"]
    assert prompt["content"] == answer["content"][0]["content"]
    assert prompt["content"] == [
        {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}},
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {
            "type": "document",
            "title": "a.pdf",
            "source": {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="},
        },
    ]


def test_media_of_another_type_is_refused_before_sending(server, claude):
    with pytest.raises(ConfigurationError, match="image/tiff"):
        claude().run([ImagePart.from_bytes(b"II", "image/tiff")])
    assert not server.requests
