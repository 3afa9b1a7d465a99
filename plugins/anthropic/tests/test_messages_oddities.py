"""Replies that are cut, split or decorated, as Claude, gateways and other servers send them."""

import json

import pytest
from agentloop_anthropic.testing import CITED, SEARCH, messages_events, messages_reply
from pydantic import BaseModel

from agentloop import HostedTool
from agentloop.errors import ProviderError, ResponseInvalid
from agentloop.events import TextDelta, ThinkingDelta, ToolCallDelta
from agentloop.provider import ModelRequest, ToolSchema, Usage
from agentloop.testing import Reply
from agentloop.transcript import ImagePart, Message, ThinkingPart, ToolCallPart, ToolResultPart

ONCE = {"LLM_MAX_ATTEMPTS": "1"}
ASK = ModelRequest(messages=[Message.from_prompt("Go")])
BEGIN = {"type": "message_start", "message": {"id": "m1", "usage": {"input_tokens": 70}}}
CLOSE = {"type": "content_block_stop", "index": 0}
STOP = {"type": "message_stop"}
WHOLE = '{"shelf": "4"}'


@pytest.fixture
def clear():
    def clear_shelf(shelf: str = "all"):
        """Clear a shelf."""
        clear_shelf.cleared.append(shelf)

    clear_shelf.cleared = []
    return clear_shelf


def opening(name="clear_shelf", **fields):
    block = {"type": "tool_use", "id": "t1", "name": name, "input": {}, **fields}
    return {"type": "content_block_start", "index": 0, "content_block": block}


def piece(text):
    delta = {"type": "input_json_delta", "partial_json": text}
    return {"type": "content_block_delta", "index": 0, "delta": delta}


def ending(reason, **usage):
    return {"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage}


@pytest.mark.parametrize(
    "rest",
    [
        [b"data: [DONE]\n\n"],
        [STOP],
        [ending("end_turn"), STOP],
        [CLOSE, ending("network_error"), STOP],
        [CLOSE, ending("server_timeout"), STOP],
        [CLOSE, ending("something_new"), STOP],
        [BEGIN, opening(), piece(WHOLE), CLOSE, ending("tool_use"), STOP],
    ],
)
def test_a_call_that_may_be_cut_does_not_run(server, claude, clear, rest):
    server.add(Reply.sse([BEGIN, opening(), *rest]))
    with pytest.raises(ProviderError) as caught:
        claude([clear], env=ONCE).run("Go")
    assert (clear.cleared, caught.value.retryable) == ([], True)
    assert caught.value.usage.input_tokens == 70


@pytest.mark.parametrize(
    "rest",
    [
        [CLOSE, ending("length")],
        [CLOSE, ending("sensitive")],
        [CLOSE | {"incomplete": True}, ending("end_turn")],
        [piece(WHOLE), piece('{"shelf": "5"}'), CLOSE, ending("tool_use")],
        [piece("{}"), piece('{"shelf'), CLOSE, ending("tool_use")],
    ],
)
def test_a_call_that_is_withdrawn_or_unclear_does_not_run(server, claude, clear, rest):
    server.add(Reply.sse([BEGIN, opening(), *rest, STOP]))
    server.default = messages_reply("Done.")
    claude([clear]).run_result("Go")
    assert clear.cleared == []


@pytest.mark.parametrize("reason", ["tool_use", "end_turn"])
def test_a_whole_call_without_arguments_runs(server, claude, clear, reason):
    server.add(Reply.sse([BEGIN, opening(), CLOSE, ending(reason), STOP]), messages_reply("Done."))
    claude([clear]).run("Go")
    assert clear.cleared == ["all"]


def test_text_that_ends_in_a_bare_marker_is_no_answer(server, claude):
    message = {"content": [{"type": "text", "text": "The first"}], "stop_reason": "", "usage": {}}
    server.add(Reply.sse([*list(messages_events(message))[:3], b"data: [DONE]\n\n"]))
    with pytest.raises(ResponseInvalid):
        claude(env=ONCE).run("Go")


@pytest.mark.parametrize(
    "events",
    [
        [opening("clear"), opening("_shelf"), piece(WHOLE)],
        [opening(), piece(WHOLE[:5]), opening(), piece(WHOLE[5:])],
        [opening(), piece(WHOLE[:5]), opening("", id=""), piece(WHOLE[5:])],
        [BEGIN, opening(input={"shelf": "4"})],
        [opening(input={"shelf": "4"}), piece(WHOLE)],
        [opening(input={"shelf": "4"}), piece("{}")],
        [opening(input=WHOLE[:5]), piece(WHOLE[5:])],
        [opening(), piece("{}"), piece(WHOLE[:5]), piece(WHOLE[5:])],
        [opening(), piece(WHOLE[:5]), piece(WHOLE[5:]), piece(WHOLE)],
        [opening(), piece(WHOLE[:5]), piece(WHOLE[:9]), piece(WHOLE)],
    ],
)
def test_fragments_make_one_call(server, claude, clear, events):
    server.add(Reply.sse([BEGIN, *events, CLOSE, ending("tool_use"), STOP]), messages_reply("Ok."))
    claude([clear]).run("Go")
    assert clear.cleared == ["4"]
    assert len(server.requests[1].json["messages"][1]["content"]) == 1


def test_the_arguments_of_our_own_calls_are_streamed(server, claude):
    first = ToolCallPart(id="t1", tool_name="a", arguments={"n": 1})
    server.add(messages_reply(*SEARCH, first, ToolCallPart(id="t2", tool_name="b")))
    with claude().client.stream(ASK) as stream:
        assert list(stream) == [
            ToolCallDelta('{"n"', 0, "a", "t1"),
            ToolCallDelta(": 1}", 0, "a", "t1"),
            ToolCallDelta("{}", 1, "b", "t2"),
        ]


@pytest.mark.parametrize(
    "events",
    [
        [opening(input={"shelf": "4"})],
        [opening(input=WHOLE[:5]), piece(WHOLE[5:])],
        [opening(), piece("{}"), piece(WHOLE)],
    ],
)
def test_prefilled_arguments_are_streamed_once(server, claude, events):
    server.add(Reply.sse([BEGIN, *events, CLOSE, ending("tool_use"), STOP]))
    with claude().client.stream(ASK) as stream:
        assert json.loads("".join(delta.text for delta in stream)) == {"shelf": "4"}


def test_renamed_arguments_are_streamed_under_their_real_names(server, claude):
    tool = ToolSchema(name="a", parameters={"properties": {"$top": {"type": "integer"}}})
    server.add(messages_reply(ToolCallPart(id="t1", tool_name="a", arguments={"top": 1})))
    with claude().client.stream(ASK.model_copy(update={"tools": (tool,)})) as stream:
        assert list(stream) == [ToolCallDelta('{"$top": 1}', 0, "a", "t1")]


def text(words, **fields):
    return {"type": "text", "text": words, **fields}


def test_what_the_api_writes_but_refuses_is_not_sent_back(server, claude, mode, clear):
    citation = {"type": "char_location", "cited_text": "Six."}
    cited = text("Six.", citations=[citation | {"file_id": None}])
    call = ToolCallPart(id="t1", tool_name="clear_shelf")
    server.add(messages_reply("\n\n", CITED, " ", cited, ThinkingPart(text="Hm."), "\n", call))
    server.add(messages_reply("Done."))
    transcript = mode.run(claude([clear])).transcript
    first, second, thinking, use = server.requests[1].json["messages"][1]["content"]
    assert (first, second) == (CITED | {"text": "At six. "}, text("Six.", citations=[citation]))
    assert (thinking["type"], use["type"]) == ("thinking", "tool_use")
    assert transcript.messages[1].text == "\n\nAt six. Six.\n"


def test_a_paused_turn_is_continued_without_its_trailing_whitespace(server, claude):
    server.add(messages_reply("So far.\n", finish="pause_turn"), messages_reply("Done."))
    claude().run("Go")
    assert server.requests[1].json["messages"][1]["content"] == [text("So far.")]


def test_a_failed_tools_image_is_sent_without_the_error_flag(server, claude):
    image = ImagePart(url="https://example.com/a.png")
    result = ToolResultPart(
        call_id="t1", tool_name="tap", content="No button.", is_error=True, media=[image]
    )
    call = Message(role="assistant", content=[ToolCallPart(id="t1", tool_name="tap")])
    messages = [*ASK.messages, call, Message(role="user", content=[result])]
    server.add(messages_reply("Hi"))
    claude().client.complete(ModelRequest(messages=messages))
    (block,) = server.requests[0].json["messages"][2]["content"]
    assert "is_error" not in block
    assert block["content"][0] == text("The tool failed. No button.")
    assert block["content"][1]["type"] == "image"


@pytest.mark.parametrize(
    ("model", "thought", "said"),
    [("qwen3", "Hm {.", "Six <"), ("claude-opus-5", "", "<think>Hm {.</think>\nSix <")],
)
def test_another_models_think_tags_are_thinking(server, claude, model, thought, said):
    server.add(messages_reply("<think>Hm {.</think>\nSix <"))
    with claude(model=model).client.stream(ASK) as stream:
        deltas = list(stream)
    assert "".join(d.text for d in deltas if isinstance(d, TextDelta)) == stream.result.text == said
    thoughts = [part.text for part in stream.result.content if part.type == "thinking"]
    assert "".join(d.text for d in deltas if isinstance(d, ThinkingDelta)) == thought
    assert "".join(thoughts) == thought


def test_a_call_written_as_text_is_never_the_answer(server, claude, clear):
    server.default = messages_reply('<tool_call>{"name": "clear_shelf"}</tool_call>')
    with pytest.raises(ResponseInvalid, match="tool parser"):
        claude([clear], model="qwen3", env=ONCE).run("Go")
    _, turn, answer = server.requests[1].json["messages"]
    assert turn["content"][-1]["id"] == answer["content"][0]["tool_use_id"]
    assert (answer["content"][0]["is_error"], clear.cleared) == (True, [])


def test_a_hosted_services_low_count_is_no_sign_of_a_cut_prompt(claude):
    client = next(
        claude(model="glm", env={"ANTHROPIC_BASE_URL": "https://a.example"}).client.members()
    )
    request = ModelRequest(messages=[Message.from_prompt("one more word " * 3000)])
    reply = {"content": [text("Hi")], "stop_reason": "end_turn", "usage": {"input_tokens": 2048}}
    response = client.decode(reply, request)
    assert (response.text, response.usage.host) == ("Hi", "a.example")


class Answer(BaseModel):
    said: str


TAG = "cite"


@pytest.mark.parametrize(
    ("pieces", "said"),
    [
        ([json.dumps({"said": f'At <{TAG} index="1-2,3-4">six</{TAG}>.'})], "At six."),
        ([f'{{"said": "<{TAG} index="0-1">At', f' six</{TAG}>"}}'], "At six"),
        ([json.dumps({"said": f"<{TAG}>Tides</{TAG}>"})], f"<{TAG}>Tides</{TAG}>"),
    ],
)
def test_citation_markup_stays_out_of_a_typed_result(server, claude, mode, pieces, said):
    server.add(messages_reply(*pieces))
    agent = claude([HostedTool(kind="web_search")])
    assert mode.run(agent, output_type=Answer).output.said == said


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize(
    ("reported", "read"),
    [
        (
            {
                "cache_creation_input_tokens": 9,
                "cache_creation": {"ephemeral_1h_input_tokens": 7},
                "server_tool_use": {"web_search_requests": 2},
            },
            Usage(cache_write_tokens=9, cache_write_1h_tokens=7, web_searches=2),
        ),
        (
            {"service_tier": "priority", "speed": "fast", "inference_geo": "us"},
            Usage(service_tier="priority", speed="fast", region="us"),
        ),
        (
            {
                "input_tokens": 5,
                "iterations": [
                    {"type": "compaction", "input_tokens": 900},
                    {"type": "message", "input_tokens": 5},
                ],
            },
            Usage(input_tokens=905),
        ),
        (
            {"input_tokens": "12", "output_tokens": -3, "cache_creation": 4, "speed": 1},
            Usage(input_tokens=12),
        ),
    ],
)
def test_all_that_is_billed_is_read(server, claude, streamed, reported, read):
    server.add(messages_reply("Hi", usage=reported))
    request = ASK.model_copy(update={"max_tokens": 64_000 if streamed else 100})
    usage = claude().client.complete(request).usage
    assert usage.model_copy(update={"output_tokens": 0}) == read


def test_a_gateways_zero_does_not_erase_the_input(server, claude):
    server.add(Reply.sse([BEGIN, ending("end_turn", input_tokens=0, output_tokens=4), STOP]))
    assert claude().client.complete(ASK).usage == Usage(input_tokens=70, output_tokens=4)
