"""Recorded traffic, served again. What to expect comes from the recording, read with botocore."""

import base64
import json
import os
from collections import defaultdict
from pathlib import Path
from urllib.parse import unquote

import pytest
from botocore.eventstream import EventStreamBuffer

from agentloop import errors
from agentloop.events import TextDelta, ToolCallDelta
from agentloop.provider import ModelRequest, ToolSchema
from agentloop.testing import Reply
from agentloop.transcript import Message, ToolResultPart

ROOT = Path(os.environ.get("AGENTLOOP_RECORDINGS", "no-recordings"))
FILES = sorted(ROOT.glob("bedrock_converse/*.json"))
ANY_TOOL = ToolSchema(name="any", parameters={"type": "object"})
ASK = ModelRequest(messages=[Message.from_prompt("Hello")], tools=[ANY_TOOL], cache=False)

pytestmark = pytest.mark.skipif(not FILES, reason="AGENTLOOP_RECORDINGS names no recordings")


def load(path):
    """The exchange, its reply as it was served, and that reply as one value."""
    exchange = json.loads(path.read_text("utf-8"))
    if not exchange.get("body_base64"):
        body = exchange["body"]
        body = json.loads(body) if isinstance(body, str) else body
        return exchange, Reply(body, exchange["status"]), body
    data = base64.b64decode(exchange["body_base64"])
    return exchange, Reply(data, headers=exchange["headers"]), accumulated(data)


def accumulated(data):
    buffer, whole, blocks = EventStreamBuffer(), {}, defaultdict(dict)
    buffer.add_data(data)
    for event in (json.loads(frame.payload) for frame in buffer):
        if "contentBlockIndex" not in event:
            whole |= event
            continue
        block, delta = blocks[event["contentBlockIndex"]], event.get("delta", {})
        block |= event.get("start", {})
        if "text" in delta:
            block["text"] = block.get("text", "") + delta["text"]
        elif "toolUse" in delta:
            block["json"] = block.get("json", "") + delta["toolUse"]["input"]
    for block in blocks.values():
        if "toolUse" in block:
            block["toolUse"]["input"] = json.loads(block.get("json") or "{}")
    return {**whole, "output": {"message": {"content": list(blocks.values())}}}


def client_for(on_bedrock, exchange):
    return on_bedrock(model=unquote(exchange["url_path"].split("/")[2])).client


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_recording_is_decoded_and_can_be_sent_back(on_bedrock, server, mode, path):
    exchange, served, whole = load(path)
    client, server.default = client_for(on_bedrock, exchange), served
    if exchange["status"] != 200:
        with pytest.raises(errors.ModelNotFound, match=whole["message"]):
            mode.complete(client, ASK)
        server.requests.clear()  # its model's id is invalid on purpose
        return
    response = mode.complete(client, ASK, events=(events := []))
    blocks = whole["output"]["message"]["content"]
    text = "".join(block.get("text", "") for block in blocks)
    assert response.text == (text.partition("</thinking>")[2].lstrip() or text)
    uses = [block["toolUse"] for block in blocks if "toolUse" in block]
    calls = [use for use in uses if use.get("type") != "server_tool_use"]
    assert [(c.id, c.tool_name, c.arguments) for c in response.tool_calls] == [
        (call["toolUseId"], call["name"], call["input"]) for call in calls
    ]
    assert sum(part.type == "hosted_tool" for part in response.content) == len(uses) - len(calls)
    assert response.stop_reason == response.raw_stop_reason == whole["stopReason"]
    assert response.usage.total_tokens == whole["usage"]["totalTokens"]
    assert response.usage.output_tokens == whole["usage"]["outputTokens"]
    if mode.streamed:
        assert "".join(e.text for e in events if isinstance(e, TextDelta)) == response.text
        assert len({e.index for e in events if isinstance(e, ToolCallDelta)}) == len(calls)
    mode.complete(client, continued(response))


def continued(response):
    results = [ToolResultPart.failure(call, "No.") for call in response.tool_calls]
    answer = Message(role="user", content=results) if results else Message.from_prompt("More.")
    return ASK.model_copy(update={"messages": (*ASK.messages, response.to_message(), answer)})


@pytest.mark.parametrize(
    "name",
    [
        "anthropic_tool_with_thinking",
        "model_thinking_part_redacted",
        "strict_tool_with_native_output",
    ],
)
def test_a_turn_is_replayed_as_bedrock_was_seen_to_accept_it(on_bedrock, server, name):
    first, second = (load(ROOT / f"bedrock_converse/bedrock_{name}_{n}.json") for n in (0, 1))
    client, server.default = client_for(on_bedrock, first[0]), first[1]
    client.complete(continued(client.complete(ASK)))
    assert server.requests[1].path == second[0]["url_path"]
    assert server.requests[1].json["messages"][1] == second[0]["request"]["messages"][1]
