"""Recorded traffic, served again. What to expect comes from the recording and from the SDK."""

import json
import os
from pathlib import Path

import anthropic
import httpx2
import pytest

from agentloop import HostedTool, Transcript, errors
from agentloop.events import ToolCallDelta
from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.testing import Reply
from agentloop.transcript import Message, ToolResultPart

ROOT = Path(os.environ.get("AGENTLOOP_RECORDINGS", "no-recordings"))
FILES = [
    *sorted(ROOT.glob("anthropic_messages/*.json")),
    *sorted(
        path for path in ROOT.glob("local_servers/*/messages_*.http") if "count" not in path.stem
    ),
]
FAILURES = {
    400: errors.BadRequestError,
    404: errors.ModelNotFound,
    429: errors.RateLimited,
    503: errors.ProviderUnavailable,
}
ASK = ModelRequest(
    messages=[Message.from_prompt("Hello")], hosted_tools=[HostedTool(kind="web_search")]
)


def recorded(path):
    """The reply's status, and its JSON or the text of its stream."""
    if path.suffix == ".json":
        exchange = json.loads(path.read_text("utf-8"))
        return exchange["status"], exchange["body"]
    head, _, body = path.read_text("utf-8").partition("\n\n")
    return int(head.split()[1]), body if "event-stream" in head else json.loads(body)


def served(status, body):
    return Reply.sse([body.encode()]) if isinstance(body, str) else Reply(body, status)


def whole(body):
    """A reply's JSON. That of a stream is what the SDK's accumulator makes of it."""
    if isinstance(body, dict):
        return body
    headers = {"content-type": "text/event-stream"}
    answer = httpx2.MockTransport(
        lambda _: httpx2.Response(200, text=f"{body}\n\n", headers=headers)
    )
    http = httpx2.Client(transport=answer, trust_env=False)
    sdk = anthropic.Anthropic(api_key="fake", base_url="http://127.0.0.1", http_client=http)
    with sdk, sdk.messages.stream(model="any", max_tokens=1, messages=[]) as stream:
        return stream.get_final_message().to_dict(mode="json", warnings=False)


def filled(value):
    """Without the fields that are null or empty, which clients write and leave out at will."""
    if isinstance(value, dict):
        return {name: filled(v) for name, v in value.items() if v not in (None, [])}
    return [*map(filled, value)] if isinstance(value, list) else value


def plainly(value):
    """The recorder turned dashes and apostrophes into ASCII in requests, but not in streams."""
    text = json.dumps(value, ensure_ascii=False, sort_keys=True)
    return text.replace("\u2013", "-").replace("\u2019", "'")


@pytest.fixture
def client(claude):
    return next(claude().client.members())  # without retries


def test_the_recordings_are_there(recordings):
    assert {path.parent.name for path in FILES} == {"anthropic_messages", "llama-server", "ollama"}


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_a_recorded_reply_is_decoded(server, client, path):
    status, body = recorded(path)
    server.add(served(status, body))
    if status != 200:
        with pytest.raises(errors.ProviderError) as caught:
            client.complete(ASK)
        overflow = "overflow" in path.stem
        assert caught.type is (errors.ContextLengthExceeded if overflow else FAILURES[status])
        assert body["error"]["message"] in str(caught.value)
        return
    with client.stream(ASK) as stream:
        shown = "".join(delta.text for delta in stream if not isinstance(delta, ToolCallDelta))
    response, message = stream.result, whole(body)
    blocks, usage, reason = message["content"], message["usage"], message["stop_reason"]
    assert shown == "".join(block.get("text") or block.get("thinking", "") for block in blocks)
    assert response.text == "".join(block.get("text", "") for block in blocks)
    assert response.stop_reason is StopReason(reason.replace("pause_turn", "paused"))
    details = filled(usage)
    assert response.usage == Usage(
        input_tokens=usage["input_tokens"],
        output_tokens=usage["output_tokens"],
        cache_read_tokens=usage.get("cache_read_input_tokens"),
        cache_write_tokens=usage.get("cache_creation_input_tokens"),
        reasoning_tokens=details.get("output_tokens_details", {}).get("thinking_tokens"),
        web_searches=details.get("server_tool_use", {}).get("web_search_requests") or None,
        service_tier=usage.get("service_tier"),
        region="global" if usage.get("inference_geo") == "global" else None,
    )
    uses = [block for block in blocks if block["type"] == "tool_use"]
    assert [(c.id, c.tool_name) for c in response.tool_calls] == [
        (u["id"], u["name"]) for u in uses
    ]
    if reason != "max_tokens":  # the SDK guesses at the end of a call that was cut off
        assert [call.arguments for call in response.tool_calls] == [use["input"] for use in uses]
        kept = response.origin.raw[0]["content"] if response.origin else []
        assert filled(kept) == filled([block for block in blocks if block.get("text") != ""])
    assert_hosted_tools_agree(response, blocks)


def assert_hosted_tools_agree(response, blocks):
    parts = {part.id: part for part in response.content if part.type == "hosted_tool"}
    calls = {block["id"] for block in blocks if block["type"] == "server_tool_use"}
    answers = {block["tool_use_id"]: block["content"] for block in blocks if "tool_use_id" in block}
    assert parts.keys() == calls | answers.keys()
    for call_id, answer in answers.items():
        pages = answer if isinstance(answer, list) else [answer] if "url" in answer else []
        assert [source.url for source in parts[call_id].sources] == [page["url"] for page in pages]
        assert "stdout" not in answer or answer["stdout"] in parts[call_id].output
        assert "error_code" not in answer or parts[call_id].is_error
    ours = [c for part in response.content if part.type == "text" for c in part.citations]
    theirs = [citation for block in blocks for citation in block.get("citations") or ()]
    assert [(c.url, c.quote) for c in ours] == [(c["url"], c["cited_text"]) for c in theirs]


def follow_ups():
    """Each good reply whose next request was recorded and accepted, with that request's turn."""
    for path in FILES:
        if path.suffix == ".json":
            name, _, number = path.stem.rpartition("_")
            later = path.with_stem(f"{name}_{int(number) + 1}")
            if later.exists() and recorded(path)[0] == recorded(later)[0] == 200:
                turns = json.loads(later.read_text("utf-8"))["request"]["messages"]
                if ours := [turn for turn in turns if turn["role"] == "assistant"]:
                    yield pytest.param(path, ours[-1]["content"], id=path.stem)
        elif path.stem == "messages_tool_call":
            request = json.loads(
                path.with_name("messages_after_tool_stream.request.json").read_text()
            )
            yield pytest.param(path, request["body"]["messages"][1]["content"], id=path.parent.name)


@pytest.mark.parametrize(("path", "accepted"), list(follow_ups()))
def test_a_turn_is_replayed_as_the_api_accepted_it(server, client, path, accepted):
    server.default = served(*recorded(path))
    response = client.complete(ASK)
    transcript = Transcript(messages=[*ASK.messages, response.to_message()])
    for call in response.tool_calls:
        transcript.apply(ToolResultPart(call_id=call.id, tool_name=call.tool_name, content="Done."))
    if response.stop_reason is StopReason.END_TURN:
        transcript.add_user_message("More")
    loaded = Transcript.model_validate_json(transcript.model_dump_json())
    client.complete(ASK.model_copy(update={"messages": tuple(loaded.messages)}))
    ours = server.requests[1].json["messages"][1]["content"]
    for block, theirs in zip(ours, accepted, strict=True):
        # One of the recorded clients leaves out these optional fields.
        optional = {name: block.get(name) for name in ("caller", "citations")}
        assert plainly(filled(block)) == plainly(filled(optional | theirs))
