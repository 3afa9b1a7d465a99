"""Reading a model's output, however it is cut into pieces."""

import pytest
from agentloop_local.reply import Reply
from agentloop_local.syntax import NATIVE, PROMPTED
from hypothesis import given
from hypothesis import strategies as st

HERMES, MISTRAL, LLAMA = NATIVE
CALL = '{"name": "f", "arguments": {"a": 1}}'
F = ("f", {"a": 1})


def read(pieces, syntax=PROMPTED, stops=()):
    """The parts, once it is checked that the deltas add up to them."""
    reply = Reply(syntax, stops)
    deltas = [delta for piece in pieces for delta in reply.feed(piece)] + reply.finish()
    parts = reply.parts()
    assert "".join(delta.text for delta in deltas) == "".join(getattr(p, "text", "") for p in parts)
    return list(map(plainly, parts))


def plainly(part):
    if part.type == "tool_call":
        return part.tool_name, part.arguments if part.unparsed is None else "unparsed"
    return part.text if part.type == "text" else [part.text]


@pytest.mark.parametrize(
    ("syntax", "output", "parts"),
    [
        (PROMPTED, f"<tool_call>[{CALL}, {CALL}]</tool_call>", [F, F]),
        (PROMPTED, f"Wait. <tool_call>{CALL}", ["Wait. ", F]),
        (PROMPTED, f"<tool_call>[{CALL}]</tool_call> It returned 9.", [F]),
        (PROMPTED, "a <tool> and a <tool_", ["a <tool> and a <tool_"]),
        (None, f"<tool_call>{CALL}", [f"<tool_call>{CALL}"]),
        (HERMES, f"<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", [F, F]),
        (HERMES, "<think>\nUse <tool_call>?</think>\n\nNo.", [["Use <tool_call>?"], "No."]),
        (HERMES, "<think>\n\n</think>\n\nNo.", ["No."]),
        (HERMES, '<tool_call>{"name": "f"}</tool_call>', [("f", {})]),
        (HERMES, '<tool_call>{"name": "f", "arguments": "{\\"a\\": 1}"}', [F]),
        (
            HERMES,
            '<tool_call>{"name": "f", "arguments": {"a": "</tool_call><tool_call>"}}</tool_call>',
            [("f", {"a": "</tool_call><tool_call>"})],
        ),
        (MISTRAL, f"[TOOL_CALLS] [{CALL}, {CALL}]", [F, F]),
        (LLAMA, '{"name": "f", "parameters": {"a": 1}}', [F]),
        (LLAMA, '<|python_tag|>{"type": "function", "name": "f", "parameters": {"a": 1}}', [F]),
        (LLAMA, '{"name": "Ada", "age": 36}', ['{"name": "Ada", "age": 36}']),
    ],
)
def test_output_is_read_alike_whole_and_by_the_character(syntax, output, parts):
    assert read([output], syntax) == read(output, syntax) == parts


@pytest.mark.parametrize(
    "markup",
    [
        '[{"name": "f", "arguments": {"a": 1',
        '{"name": "f", "args": {"a": 1}}',
        '{"name": "f", "a": 1}',
        '{"name": "f", "arguments": [1]}',
        '{"name": "f", "arguments": {"a": NaN}}',
        '{"name": "f", "arguments": {"a": "\\ud800"}}',
        pytest.param('{"name": "f", "arguments": ' + "[" * 100_000, id="deep"),
    ],
)
def test_a_malformed_call_keeps_its_name_and_cannot_run(markup):
    assert read([f"<tool_call>{markup}</tool_call>"]) == [("f", "unparsed")]


@pytest.mark.parametrize(("syntax", "output"), [(HERMES, "<tool_c"), (LLAMA, '{"name": "f", "p')])
def test_the_start_of_a_call_that_was_cut_off_is_not_text(syntax, output):
    reply = Reply(syntax)
    assert reply.feed(output) + reply.finish(cut=True) + reply.parts() == []


def test_a_stop_sequence_does_not_cut_thinking_or_a_call():
    output = f"<think>1</think><tool_call>{CALL}"
    assert read(output, HERMES, ["1"]) == [["1"], F]


@given(
    st.lists(st.sampled_from(["<", "tool_call>", "<think>", "</think>", " ", "a", "b", CALL, "{"])),
    st.sampled_from([*NATIVE, None]),
    st.lists(st.sampled_from(["ab", "b", "aab", "<t", ""]), max_size=2),
)
def test_any_output_is_read_alike_however_it_is_cut(pieces, syntax, stops):
    output = "".join(pieces)
    assert (
        read(pieces, syntax, stops) == read(output, syntax, stops) == read([output], syntax, stops)
    )
