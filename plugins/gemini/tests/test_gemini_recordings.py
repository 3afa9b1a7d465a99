"""Recorded traffic, served again. What to expect comes from the recording, read by the SDK."""

import json
import os
from pathlib import Path

import pytest
from agentloop_prices import Prices
from google.genai import types

from agentloop import Transcript, errors
from agentloop.events import TextDelta
from agentloop.provider import ModelRequest, StopReason
from agentloop.testing import Reply
from agentloop.transcript import Message, ToolResultPart

FILES = sorted(Path(os.environ.get("AGENTLOOP_RECORDINGS", "no-recordings")).glob("gemini/*.json"))
ASK = ModelRequest(messages=[Message.from_prompt("Hello")])
STOPS = {
    "STOP": StopReason.END_TURN,
    "MAX_TOKENS": StopReason.MAX_TOKENS,
    "UNEXPECTED_TOOL_CALL": StopReason.ERROR,
}


def events_in(body):
    if isinstance(body, dict):
        return [body]
    return [json.loads(line[5:]) for line in body.split("\n") if line.startswith("data:")]


def check_citations(response, candidates):
    grounding = [each.grounding_metadata for each in candidates if each.grounding_metadata]
    chunks = [chunk for each in grounding for chunk in each.grounding_chunks or ()]
    expected = [
        (support.segment.text, chunks[n].web and chunks[n].web.uri)
        for each in grounding
        for support in each.grounding_supports or ()
        for n in support.grounding_chunk_indices
    ]
    texts = [part for part in response.content if part.type == "text"]
    cited = [(part.text[c.start : c.end], c.url) for part in texts for c in part.citations]
    assert cited[: len(expected)] == expected
    hosted = [part for part in response.content if part.type == "hosted_tool"]
    urls = {source.url for part in hosted for source in part.sources}
    assert urls >= {chunk.web.uri for chunk in chunks if chunk.web}


def test_there_are_recordings(recordings):
    assert FILES


@pytest.mark.parametrize("path", FILES, ids=lambda path: path.stem)
def test_a_recording_is_decoded_priced_and_replayed(path, mode, gemini, server):
    recorded = json.loads(path.read_text("utf-8"))
    body, status = recorded["body"], recorded["status"]
    server.default = Reply.sse([body.encode()]) if isinstance(body, str) else Reply(body, status)
    client, shown = gemini(env={"LLM_MAX_ATTEMPTS": "1"}).client, []
    if status != 200:
        with pytest.raises(errors.ModelNotFound if status == 404 else errors.BadRequestError):
            mode.complete(client, ASK)
        return
    response = mode.complete(client, ASK, events=shown)

    replies = [
        types.GenerateContentResponse._from_response(response=e, kwargs={}) for e in events_in(body)
    ]
    candidates = [reply.candidates[0] for reply in replies if reply.candidates]
    parts = [part for each in candidates if each.content for part in each.content.parts or ()]
    assert response.text == "".join(part.text or "" for part in parts if not part.thought)
    streamed = "".join(event.text for event in shown if isinstance(event, TextDelta))
    assert streamed == (response.text if mode.streamed else "")
    thoughts = "".join(part.text for part in response.content if part.type == "thinking")
    assert thoughts == "".join(part.text or "" for part in parts if part.thought)
    calls = [(c.name, c.args or {}) for part in parts if (c := part.function_call)]
    assert [(call.tool_name, call.arguments) for call in response.tool_calls] == calls
    images = [part for part in response.content if part.type == "image"]
    assert len(images) == sum(bool(part.inline_data and not part.thought) for part in parts)
    stop = STOPS.get((candidates and candidates[-1].finish_reason) or None, StopReason.REFUSAL)
    assert response.stop_reason is (StopReason.TOOL_USE if calls else stop)
    assert response.usage.total_tokens == (replies[-1].usage_metadata.total_token_count or 0)
    assert response.request_id == replies[-1].response_id
    assert Prices().estimate_cost("gemini", response.model, response.usage) is not None
    check_citations(response, candidates)

    if response.origin:
        transcript = Transcript(messages=[*ASK.messages, response.to_message()])
        messages = Transcript.model_validate_json(transcript.model_dump_json()).messages
        results = [
            ToolResultPart(call_id=call.id, tool_name=call.tool_name, content="Done.")
            for call in response.tool_calls
        ]
        more = Message(role="user", content=results) if results else Message.from_prompt("More.")
        client.complete(ModelRequest(messages=[*messages, more]))
        sent = types.Content.model_validate_json(
            json.dumps(server.requests[-1].json["contents"][1])
        )
        signatures = [part.thought_signature for part in sent.parts if part.thought_signature]
        assert signatures == [part.thought_signature for part in parts if part.thought_signature]
