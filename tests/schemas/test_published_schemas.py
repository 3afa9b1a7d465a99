"""Published tool schemas go through every codec, and no vendor's rule is broken or field lost."""

import json

import pytest
import vendor_rules as rules
from agentloop_anthropic.testing import messages_reply
from agentloop_bedrock.testing import converse_reply
from agentloop_gemini.testing import gemini_reply
from agentloop_openai.testing import chat_reply, responses_reply

from agentloop import Settings, build_client
from agentloop.provider import ModelRequest
from agentloop.testing import Received
from agentloop.transcript import Message, ToolCallPart

pytestmark = [pytest.mark.schemas, pytest.mark.timeout(600)]

TOOLS_IN_A_REQUEST = 100
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
REGION = {"AWS_REGION": "us-east-1"}
# Nothing is sent: an address only chooses the quirks.
TARGETS = {
    "anthropic:claude-sonnet-5-6": (rules.check_claude, messages_reply, {}),
    "anthropic:claude-haiku-5-5": (rules.check_claude, messages_reply, {}),
    "openai:gpt-6.2-sol": (rules.check_openai, responses_reply, {}),
    "openai:gpt-5.4": (rules.check_openai, chat_reply, {"OPENAI_API": "completions"}),
    "openrouter:anthropic/claude-sonnet-5.6": (rules.check_openai_and_claude, chat_reply, {}),
    "compatible:gemini-3.8-flash": (
        rules.check_gemini,
        chat_reply,
        {"COMPATIBLE_BASE_URL": GEMINI},
    ),
    "compatible:kimi-k3": (
        rules.check_kimi,
        chat_reply,
        {"COMPATIBLE_BASE_URL": "https://api.moonshot.ai/v1"},
    ),
    "gemini:gemini-4-hydrogen": (rules.check_gemini_json, gemini_reply, {}),
    "bedrock:us.anthropic.claude-haiku-5-5": (rules.check_claude, converse_reply, REGION),
    "bedrock:qwen.qwen3-32b-v1:0": (rules.check_claude, converse_reply, REGION),
    "vllm:qwen3": (rules.check_openai, chat_reply, {"VLLM_BASE_URL": "http://127.0.0.1:8000"}),
}
WITHOUT_STRICT_MODE = ("compatible:gemini-3.8-flash", "compatible:kimi-k3")


def offered(body):
    """The name, schema and strictness of each tool in a request of any API."""
    if "tools" not in body:
        for spec in (
            each["toolSpec"] for each in body["toolConfig"]["tools"] if "toolSpec" in each
        ):
            yield spec["name"], spec["inputSchema"]["json"], bool(spec.get("strict"))
        return
    for each in body["tools"][0].get("functionDeclarations", ()):
        yield each["name"], each["parametersJsonSchema"], "VALIDATED" in str(body.get("toolConfig"))
    for envelope in () if "contents" in body else body["tools"]:
        each = envelope.get("function", envelope)
        yield each["name"], each.get("input_schema") or each["parameters"], bool(each.get("strict"))


def facts(schema):
    """The descriptions and listed values of a schema, which the model must still be shown."""
    for node, _ in rules.subschemas({**schema, "$defs": {}}):
        yield from filter(None, [node.get("description")])
        yield from (str(value) for value in node.get("enum", ()) if isinstance(value, str))


def words(text):
    """Text without what JSON escapes, which a description may hold at any depth of quoting."""
    return json.dumps(text).replace("\\", "")


def check_nothing_is_lost(original, sent):
    assert len(sent["properties"]) >= len(original.get("properties", ()))
    shown = words(sent)
    assert [fact for fact in facts(original) if words(fact)[1:-1] not in shown] == []


def called_back(client, request, reply, sent):
    """The calls that we read, when the model gives every field that it was shown."""
    calls = [
        ToolCallPart(id=f"c{n}", tool_name=name, arguments=dict.fromkeys(schema["properties"], 1))
        for n, (name, schema, _) in enumerate(sent)
    ]
    return client.decode(reply(*calls)(Received("POST", "/", {}, b"{}")).body, request).tool_calls


@pytest.mark.parametrize("strict", [False, True], ids=["loose", "strict"])
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("source", ["bfcl", "mcp"])
def test_no_published_schema_is_refused_or_lost(request, source, target, strict):
    check, reply, env = TARGETS[target]
    env = {**env, f"{target.partition(':')[0].upper()}_API_KEY": "fake"}
    (client,) = build_client(Settings.from_env(env, model=target)).members()
    tools = [t.model_copy(update={"strict": strict}) for t in request.getfixturevalue(source)]
    faults, made_strict = [], 0
    for start in range(0, len(tools), TOOLS_IN_A_REQUEST):
        batch = tools[start : start + TOOLS_IN_A_REQUEST]
        asked = ModelRequest(messages=(Message.from_prompt("Go."),), tools=batch, max_tokens=999)
        sent = list(offered(json.loads(client.encode(asked).body)))
        made_strict += (count := sum(is_strict for _, _, is_strict in sent))
        assert count <= 20 or "haiku" not in target, "Claude before 5.6 takes 20 strict tools."
        for tool, form, call in zip(
            batch, sent, called_back(client, asked, reply, sent), strict=True
        ):
            try:
                check(*form)
                check_nothing_is_lost(tool.parameters, form[1])
                assert call.tool_name == tool.name
                assert call.arguments.keys() >= tool.parameters.get("properties", {}).keys()
            except (ValueError, AssertionError) as fault:
                faults.append(f"{tool.name}: {fault}")
    assert faults == []
    assert bool(made_strict) == (strict and target not in WITHOUT_STRICT_MODE)
