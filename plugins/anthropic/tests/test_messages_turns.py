"""How replies are read, and how they are sent back in later requests."""

import pytest
from agentloop_anthropic.testing import (
    CITED,
    CODE,
    FETCH,
    SEARCH,
    hosted_blocks,
    messages_events,
    messages_reply,
)
from scenes import add, results

from agentloop import HostedTool, Transcript
from agentloop.errors import ContextLengthExceeded, ResponseInvalid
from agentloop.events import DeltasDiscarded
from agentloop.testing import Reply
from agentloop.transcript import Citation, HostedToolPart, Source, ThinkingPart, ToolCallPart

CALL = ToolCallPart(id="t1", tool_name="add", arguments={"a": 1, "b": 2})
USE = {"type": "tool_use", "id": "t1", "name": "add", "input": {"a": 1, "b": 2}}
PAGE = Source(url="https://example.com/tides", title="Tides")
WEB = HostedTool(kind="web_search")
FOUND = HostedToolPart(kind="web_search", id="srv1", arguments={"query": "tides"}, sources=[PAGE])


def replayed(server, place=1):
    return server.requests[-1].json["messages"][place]["content"]


def events_of(*blocks, stop="tool_use"):
    return list(messages_events({"content": blocks, "stop_reason": stop, "usage": {}}))


def test_a_saved_turn_is_replayed_exactly_with_blocks_that_we_do_not_know(server, claude, mode):
    blocks = [
        {"type": "thinking", "thinking": "", "signature": "sig"},
        {"type": "redacted_thinking", "data": "sealed"},
        {"type": "novelty", "payload": [1]},
        *SEARCH,
        CITED | {"novel_field": None},
    ]
    server.add(messages_reply(*blocks, ""), messages_reply("Yes."))
    saved = mode.run(claude([WEB])).transcript.model_dump_json()
    transcript = Transcript.model_validate_json(saved)
    transcript.add_user_message("Sure?")
    mode.run(claude([WEB]), transcript)
    assert replayed(server) == blocks


def test_hosted_calls_and_citations_take_the_portable_form(server, claude, mode):
    failed = hosted_blocks("web_search", {"query": "x"}, {"error_code": "max_uses_exceeded"}, "s4")
    by_title = {"type": "char_location", "document_title": "Tides", "cited_text": "At six."}
    text = CITED | {"citations": [*CITED["citations"], by_title]}
    server.add(messages_reply(SEARCH[0], *FETCH, SEARCH[1], *CODE, *failed, text))
    *calls, answer = mode.run(claude([WEB])).transcript.messages[1].content
    assert [(c.kind, c.arguments, c.output, c.sources, c.is_error) for c in calls] == [
        ("web_search", {"query": "tides"}, "", (PAGE,), False),
        ("web_fetch", {"url": PAGE.url}, "At six.", (PAGE,), False),
        ("code_execution", {"code": "echo 6"}, "6\n", (), False),
        ("web_search", {"query": "x"}, "max_uses_exceeded", (), True),
    ]
    assert answer.citations == tuple(
        Citation(**vars(PAGE), quote=quote) for quote in ("High tide: 6.", "At six.")
    )


def test_a_paused_turn_is_resent_unchanged_and_ends_as_one_message(server, claude, mode):
    server.add(
        messages_reply(SEARCH[0], finish="pause_turn"),
        messages_reply(SEARCH[1], USE),
        messages_reply("Done."),
    )
    transcript = mode.run(claude([WEB, add])).transcript
    assert server.requests[1].json["messages"][1:] == [{"role": "assistant", "content": SEARCH[:1]}]
    assert replayed(server) == [*SEARCH, USE]
    assert (len(transcript.messages), transcript.messages[1].content[1]) == (4, FOUND)


def test_a_hosted_result_may_follow_our_own_tools_result(server, claude, mode):
    server.add(messages_reply(SEARCH[0], USE), messages_reply(SEARCH[1], CITED))
    agent = claude([WEB, add])
    transcript = mode.run(agent).transcript
    assert transcript.messages[3].content[0] == FOUND
    server.add(messages_reply("Yes."))
    transcript.add_user_message("Sure?")
    mode.run(agent, transcript)
    assert (replayed(server), replayed(server, 3)) == ([SEARCH[0], USE], [SEARCH[1], CITED])


@pytest.mark.parametrize(
    ("expiry", "kind", "named"),
    [
        ("2999-01-01T00:00:00.5Z", "code_execution", "box"),
        ("2020-01-01T00:00:00Z", "code_execution", None),
        ("2999-01-01T00:00:00Z", "web_search", None),
    ],
)
def test_a_container_is_named_while_it_can_be_used(server, claude, mode, expiry, kind, named):
    server.add(
        messages_reply(*CODE, USE, container={"id": "box", "expires_at": expiry}),
        messages_reply(USE | {"id": "t2"}),
        messages_reply("Done."),
    )
    mode.run(claude([HostedTool(kind=kind), add]))
    assert [request.json.get("container") for request in server.requests] == [None, named, named]


def test_odd_calls_run_or_fail_once_and_are_replayed_in_a_legal_form(server, claude, mode):
    odd = [USE, USE, USE | {"id": "", "name": "add<|channel|>x"}, USE | {"id": "t4", "input": "{"}]
    server.add(messages_reply(*odd), messages_reply("Done."))
    answers = results(mode.run(claude([add])).transcript)
    assert [answer.is_error for answer in answers] == [False, False, True, True]
    assert [block["id"] for block in replayed(server)] == [answer.call_id for answer in answers]
    assert [(b["name"], b["input"]) for b in replayed(server)[2:]] == [
        ("add__channel__x", USE["input"]),
        ("add", {}),
    ]


@pytest.mark.parametrize("index", [0, None])
def test_two_streamed_calls_at_one_index_are_two_calls(server, claude, index):
    events = events_of(USE, USE | {"id": "t2", "input": {"a": 5, "b": 5}})
    server.add(Reply.sse(event | {"index": index} for event in events), messages_reply("Done."))
    assert [r.content for r in results(claude([add]).run_result("Go").transcript)] == ["3", "10"]


def test_a_stream_is_whole_only_at_its_stop_event(server, claude):
    events = events_of({"type": "text", "text": "Hi"}, stop="end_turn")
    server.add(Reply.sse(events[:-1]), Reply.sse([*events[:-2], {"type": "ping"}, events[-1]]))
    agent = claude(env={"LLM_MAX_ATTEMPTS": "1"})
    with pytest.raises(ResponseInvalid, match="stopped before"):
        agent.run("Go")
    assert agent.run("Go") == "Hi"


def test_an_overload_midway_discards_half_a_call(server, claude):
    error = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}
    half = events_of({"type": "text", "text": "Adding."}, USE)[:6]
    server.add(Reply.sse([*half, error]), messages_reply(CALL), messages_reply("3"))
    with claude([add]).stream("Go") as stream:
        assert [type(event) for event in stream].count(DeltasDiscarded) == 1
    assert stream.result.transcript.messages[1].content == (CALL,)


@pytest.mark.parametrize("piece", [ThinkingPart(text="Hm."), USE | {"input": '{"a": 1, "b": 2'}])
def test_a_reply_cut_off_before_an_answer_gets_more_allowance(server, claude, mode, piece):
    server.add(messages_reply(piece, finish="max_tokens"), messages_reply("Done."))
    result = mode.run(claude([add]))
    assert (result.text, results(result.transcript)) == ("Done.", [])
    assert [request.json["max_tokens"] for request in server.requests] == [16000, 32000]


@pytest.mark.parametrize(
    ("reply", "status"),
    [
        (messages_reply(), "completed"),
        (messages_reply(ThinkingPart(text="Nothing to add.")), "completed"),
        (messages_reply(finish="refusal"), "refused"),
    ],
)
def test_an_empty_turn_is_counted_but_not_retried_or_replayed(server, claude, mode, reply, status):
    server.add(messages_reply(CALL), reply, messages_reply("Hi"))
    agent = claude([add])
    result = mode.run(agent)
    assert (result.text, result.summary.status) == ("", status)
    assert result.summary.usage.output_tokens == 10
    result.transcript.add_user_message("Well?")
    mode.run(agent, result.transcript)
    roles = [message["role"] for message in server.requests[-1].json["messages"]]
    assert roles == ["user", "assistant", "user", "user"]


def test_a_prompt_that_another_server_cut_silently_is_an_error(server, claude):
    server.add(
        messages_reply("Hi", usage={"input_tokens": 300, "cache_read_input_tokens": 9000}),
        messages_reply("Hi", usage={"input_tokens": 2048}),
    )
    agent, prompt = claude(model="smollm2"), "one more word " * 3000
    assert agent.run(prompt) == "Hi"
    with pytest.raises(ContextLengthExceeded, match="2048"):
        agent.run(prompt)


def test_code_that_calls_our_tools_stays_open_over_several_turns(server, claude):
    caller = {"caller": {"type": "code_execution_20260120", "tool_id": CODE[0]["id"]}}
    first, second = USE | caller, USE | caller | {"id": "t2"}
    server.add(messages_reply(CODE[0], first), messages_reply(second), messages_reply(CODE[1], "6"))
    claude([HostedTool(kind="code_execution"), add]).run("Go")
    assert (replayed(server), replayed(server, 3)) == ([CODE[0], first], [second])
