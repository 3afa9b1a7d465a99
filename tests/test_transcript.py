"""Transcripts as saved files: what comes back, and what is refused."""

import copy
import json
import pickle
from pathlib import Path
from typing import get_args

import pytest
from agentloop_openai.testing import chat_reply
from hypothesis import given
from hypothesis import strategies as st
from scenes import chat_agent, results

from agentloop import Agent, ApprovalRequired, Transcript, tool
from agentloop.errors import TranscriptError
from agentloop.testing import FakeClient
from agentloop.transcript import (
    FORMAT_VERSION,
    NEVER_RAN,
    OUTCOME_UNKNOWN,
    Message,
    Origin,
    Part,
    TextPart,
    ToolCallPart,
    ToolResultPart,
    ToolStart,
)

FIXTURES = Path(__file__).parent / "fixtures" / "transcripts"
SAVED = (FIXTURES / "version-1.json").read_text(encoding="utf-8")

load = Transcript.model_validate_json


def user(*parts):
    return Message(role="user", content=parts)


def assistant(*parts, **fields):
    return Message(role="assistant", content=parts, **fields)


TEXT = TextPart(text="Hello")
A, B = (ToolCallPart(id=name, tool_name="t") for name in "ab")
A_DONE, B_DONE = (ToolResultPart(call_id=name, tool_name="t", content="ok") for name in "ab")


def contains(whole, part):
    """Whether every saved value is still there. A later release may add fields."""
    if isinstance(part, dict):
        return all(contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_a_file_of_each_format_version_resumes(version, mode):
    transcript = load((FIXTURES / f"version-{version}.json").read_bytes())
    assert transcript.messages[1].intact_origin().provider == "example"
    tools = [tool(lambda order: f"ran {order}", name=name) for name in ("charge", "refund")]
    agent = Agent(tools, client=FakeClient("Done."))
    # Version 1 cannot tell whether a call that had not started was waiting, so it waits.
    with pytest.raises(ApprovalRequired, match="call_refund"):
        mode.run(agent, transcript)
    mode.run(agent, transcript, decisions={"call_refund": True})
    assert [result.content for result in results(transcript)][1:] == [OUTCOME_UNKNOWN, "ran 7"]


def test_the_newest_saved_transcript_holds_every_kind_of_part():
    messages = load((FIXTURES / "version-2.json").read_bytes()).messages
    parts = [part for message in messages for part in message.content]
    parts += [file for part in parts for file in getattr(part, "media", ())]
    assert set(map(type, parts)) == set(get_args(get_args(Part)[0]))


@pytest.mark.parametrize("version", [1, 2])
def test_every_part_comes_back_whole(version):
    saved = (FIXTURES / f"version-{version}.json").read_bytes()
    transcript = load(saved)
    assert contains(transcript.model_dump(mode="json"), json.loads(saved) | {"version": 2})
    assert load(transcript.model_dump_json()) == transcript


VALUES = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False, allow_infinity=False)
    | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(text=st.text(st.characters()), value=VALUES)
def test_any_text_and_arguments_come_back_with_their_origin_intact(text, value):
    call = ToolCallPart(id="a", tool_name="t", arguments={"value": value})
    origin = Origin(provider="p", api="a", model="m", raw=[value])
    transcript = Transcript(messages=[user(TextPart(text=text)), assistant(call, origin=origin)])
    loaded = load(transcript.model_dump_json())
    assert loaded == transcript
    assert loaded.messages[1].intact_origin()


@pytest.mark.parametrize(
    "encoding", [None, "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_file_loads_however_an_editor_saved_it(encoding, newline):
    text = SAVED.replace("\n", newline)
    assert load(text.encode(encoding) if encoding else f"\ufeff{text}") == load(SAVED)


def test_an_edit_to_the_content_ends_the_replay_of_its_origin(server):
    server.add(chat_reply("The code is 1234."), chat_reply("Noted."))
    with chat_agent(server) as agent:
        saved = json.loads(agent.run_result("Hello").transcript.model_dump_json())
        saved["messages"][1]["content"][0]["text"] = "The code is hidden."
        edited = load(json.dumps(saved))
        edited.add_user_message("Thanks.")
        agent.converse(edited)
    assert b"hidden" in server.requests[1].body
    assert b"1234" not in server.requests[1].body


def test_a_copy_with_other_content_has_no_intact_origin():
    message = load(SAVED).messages[1]
    assert message.model_copy(update={"content": (TEXT,)}).intact_origin() is None
    assert assistant(TEXT, origin=message.origin).intact_origin() is None


def nested(depth):
    return '{"a":' * depth + "1" + "}" * depth


def run_with_arguments(server, arguments):
    anything = tool(lambda **_: "ok", name="t", parameters={"type": "object"}, needs_approval=True)
    wire_call = {"id": "a", "type": "function", "function": {"name": "t", "arguments": arguments}}
    server.add(chat_reply(wire_call), chat_reply("Done."))
    with chat_agent(server, [anything]) as agent:
        return agent.run_result("Go")


@pytest.mark.parametrize(
    "arguments", [nested(200), '{"a": "Infinity\\u0000"}'], ids=["deep", "odd"]
)
def test_a_waiting_call_is_saved_with_exactly_its_arguments(server, arguments):
    with pytest.raises(ApprovalRequired) as caught:
        run_with_arguments(server, arguments)
    (call,) = load(caught.value.transcript.model_dump_json()).pending_tool_calls()
    assert call.arguments == json.loads(arguments)


@pytest.mark.parametrize(
    "arguments",
    [nested(5000), '{"a": 1e999}', '{"a": NaN}', '{"a": "\\ud800"}'],
    ids=["too deep", "overflow", "nan", "lone surrogate"],
)
def test_arguments_that_could_not_be_saved_make_an_invalid_call(server, arguments):
    transcript = run_with_arguments(server, arguments).transcript
    assert "Invalid arguments" in results(transcript)[0].content
    assert load(transcript.model_dump_json()) == transcript


@pytest.mark.parametrize(
    ("messages", "complaint"),
    [
        ([assistant(TEXT)], "Message 0 .* must be the user's"),
        ([user()], "Message 0 .* is empty"),
        ([user(A)], "cannot hold a tool_call"),
        ([user(TEXT), assistant(A_DONE)], "Message 1 .* cannot hold a tool_result"),
        ([user(TEXT), assistant(A, A)], "blank or repeated"),
        ([user(TEXT), assistant(A), user(B_DONE)], "Message 2 .* result for 'b'"),
        ([user(TEXT), assistant(A), user(A_DONE, A_DONE)], "two results"),
        ([user(TEXT), assistant(A, B), user(A_DONE), assistant(TEXT)], "lacks .* 'b'"),
        ([user(TEXT), assistant(A), assistant(TEXT)], "lacks .* 'a'"),
    ],
)
def test_a_broken_history_is_neither_loaded_nor_sent(messages, complaint):
    transcript, client = Transcript(messages=messages), FakeClient()
    with pytest.raises(TranscriptError, match=complaint):
        load(transcript.model_dump_json())
    with pytest.raises(TranscriptError, match=complaint):
        Agent(client=client).converse(transcript)
    assert client.requests == []


@pytest.mark.parametrize(
    ("saved", "complaint"),
    [
        (SAVED[: len(SAVED) // 2], "not valid JSON.*line"),
        ("", "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
        (SAVED.encode("cp1252", errors="replace"), "not valid JSON.*utf-8"),
        ("[]", "damaged"),
        (SAVED.replace('"tool_name"', '"name"', 1), r"damaged: messages\.1\.content\.3.*tool_name"),
        ('{"version": 99, "turns": []}', "version 99.*Upgrade"),
    ],
    ids=["cut", "empty", "too deep", "not unicode", "list", "wrong field", "newer"],
)
def test_a_damaged_or_newer_file_is_refused_with_the_cause(saved, complaint):
    with pytest.raises(TranscriptError, match=complaint):
        load(saved)


def test_results_keep_the_order_of_their_calls_and_come_once():
    transcript = Transcript(messages=[user(TEXT), assistant(A, B)])
    transcript.apply(B_DONE)
    assert transcript.pending_tool_calls() == [A]
    transcript.apply(A_DONE)
    assert results(transcript) == [A_DONE, B_DONE]
    with pytest.raises(TranscriptError, match="'a'"):
        transcript.apply(A_DONE)


@given(st.permutations(range(7)), st.integers(0, 6))
def test_results_find_their_places_in_any_order_also_after_a_reload(arrivals, reloaded_at):
    calls = [ToolCallPart(id=str(number), tool_name="t") for number in range(7)]
    done = [ToolResultPart(call_id=call.id, tool_name="t", content="ok") for call in calls]
    transcript = Transcript(messages=[user(TEXT), assistant(TEXT, *calls)])
    for count, number in enumerate(arrivals):
        if count == reloaded_at:
            before, transcript = transcript, load(transcript.model_dump_json())
            assert transcript == before
        transcript.apply(done[number])
        with pytest.raises(TranscriptError, match="No call"):
            transcript.apply(done[arrivals[0]])
    assert results(transcript) == done


def test_a_result_is_placed_by_the_messages_as_they_are_now():
    transcript = Transcript(messages=[user(TEXT), assistant(A, B)])
    transcript.apply(A_DONE)
    transcript.messages[1] = assistant(B, A)
    transcript.apply(B_DONE)
    assert results(transcript) == [B_DONE, A_DONE]
    transcript.messages[2] = user(B_DONE)
    transcript.apply(A_DONE)
    assert results(transcript) == [B_DONE, A_DONE]
    assert pickle.loads(pickle.dumps(transcript)) == copy.deepcopy(transcript) == transcript


def test_a_new_message_says_of_each_pending_call_whether_it_had_started():
    transcript = Transcript(messages=[user(TEXT), assistant(A, B)])
    transcript.apply(ToolStart(call_id="a"))
    transcript.apply(ToolStart(call_id="b"))
    transcript.apply(ToolStart(call_id="b", withdrawn=True))
    transcript.add_user_message("Stop.")
    transcript.check_invariants()
    assert [result.content for result in results(transcript)] == [OUTCOME_UNKNOWN, NEVER_RAN]
    assert transcript.started_calls == []


@pytest.mark.parametrize(
    "after", [[assistant(B)], [assistant(A), user(A_DONE)], [assistant(A), assistant(TEXT)]]
)
def test_a_result_that_no_call_waits_for_changes_nothing(after):
    transcript = Transcript(messages=[user(TEXT), *after])
    with pytest.raises(TranscriptError, match="No call with the id 'a' waits"):
        transcript.apply(A_DONE)
    assert transcript.messages == [user(TEXT), *after]
