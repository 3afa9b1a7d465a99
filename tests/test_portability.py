"""A conversation can move between APIs at any turn, and go on after its past has changed."""

import dataclasses
import re
import struct
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strict_apis import MEDIA, TARGETS, Target, TextOnly, Turn, look_up, spare

from agentloop import Compaction, Transcript, hookimpl, tool
from agentloop.transcript import AudioPart, DocumentPart, ImagePart, TextPart, VideoPart


@pytest.fixture(scope="module")
def targets():
    with ExitStack() as opened:
        yield {name: Target(name, *played, opened) for name, played in TARGETS.items()}


EMPTY = Transcript().model_dump_json()
ODD_IDS = ["call_1", "call_2", "", "x" * 55, "y" * 200, "functions.look_up:0", "é 1", "fc|1"]
CALLS = st.tuples(
    st.sampled_from(ODD_IDS),
    st.sampled_from(["look_up", "look_up", "look_up", "look_up<|channel|>x"]),
    st.sampled_from(["text", "", *MEDIA]),
)
TURNS = st.builds(
    Turn,
    st.booleans(),
    st.booleans(),
    st.sampled_from([None, "whole", "open"]),
    st.lists(CALLS, max_size=3).map(tuple),
)
PROMPTS = st.sampled_from([None, None, None, ["More."], *([media] for media in MEDIA.values())])
NAMES = st.sampled_from(list(TARGETS))


@settings(max_examples=25)
@given(NAMES, st.lists(st.tuples(st.none() | NAMES, TURNS, PROMPTS), min_size=1, max_size=5))
def test_a_conversation_goes_on_with_every_other_api_and_loses_nothing(targets, home, steps):
    saved = EMPTY
    for guest, turn, prompt in steps:
        saved = targets[guest or home].take(saved, turn, prompt)
    messages = Transcript.model_validate_json(saved).messages
    for name, target in targets.items():
        target.take(saved, Turn())
        sent = target.sent.body.decode()
        assert set(re.findall(r"kept-\d+", sent)) >= set(re.findall(r"kept-\d+", saved)), name
        for media in MEDIA.values():
            assert sent.count(media.data) == saved.count(media.data), name
        own = [m for m in messages if m.origin and name == f"{m.origin.provider}:{m.origin.model}"]
        assert set(re.findall(r"thought-\d+", sent)) <= set(re.findall(r"thought-\d+", str(own)))


class Rewrite:
    """A hook that adds a sentence to one message, counted from the end."""

    def __init__(self, place):
        self.place = place

    @hookimpl
    def prepare_request(self, request):
        messages = list(request.messages)
        place = max(len(messages) - self.place, 0)
        content = (*messages[place].content, TextPart(text="Edited."))
        messages[place] = messages[place].model_copy(update={"content": content})
        return request.model_copy(update={"messages": tuple(messages)})


CHANGES = st.one_of(
    st.sampled_from([{}, {"system": "Be new."}, {"tools": (look_up, spare)}, {"search": False}]),
    st.integers(1, 5).map(lambda place: {"hooks": [Rewrite(place)]}),
    st.integers(1, 400).map(lambda limit: {"hooks": [Compaction(limit)]}),
)


@settings(max_examples=35)
@given(
    st.just("anthropic:claude-sonnet-5-6") | NAMES,
    st.lists(st.tuples(TURNS, CHANGES), min_size=2, max_size=6),
)
def test_a_conversation_goes_on_after_its_past_has_changed(targets, name, steps):
    target, saved = targets[name], EMPTY
    for turn, changes in steps:
        saved = target.take(saved, turn, **changes)
    assert Transcript.model_validate_json(target.take(saved, Turn())).messages[-1].text


def test_a_search_that_an_edit_cut_short_is_never_sent_as_running_again(targets):
    claude, calls = targets["anthropic:claude-sonnet-5-6"], [("", "look_up", "text")]
    saved = claude.take(EMPTY, Turn(search="open", calls=calls))
    saved = claude.take(saved, Turn(calls=calls), hooks=[Rewrite(1)])
    claude.take(saved, Turn())
    assert b"server_tool_use" not in claude.sent.body


def test_claude_keeps_its_thinking_until_the_past_changes(targets):
    claude, saved = targets["anthropic:claude-sonnet-5-6"], EMPTY
    claude.api.dropped, calls = 0, [("", "look_up", "image")]
    for turn in Turn(search="open"), Turn(search="open", calls=calls), Turn(), Turn(), Turn():
        saved = claude.take(saved, turn)
    assert (claude.sent.body.count(b'"signature"'), claude.api.dropped) == (4, 0)
    claude.take(saved, Turn(), system="Be new.")
    assert claude.api.dropped == 5


def png(side):
    return b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + struct.pack(">II", side, side) + b"\x08\x02\0\0\0"


class Unprintable:
    def __repr__(self):
        raise RuntimeError


@dataclasses.dataclass
class Row:
    value: object


def circular():
    loop = []
    loop.append(loop)
    return loop


FILES = st.builds(
    lambda kind, content, declared: kind.from_bytes(content, declared),
    st.sampled_from([ImagePart, DocumentPart, AudioPart, VideoPart]),
    st.sampled_from(
        [png(1), png(3000), png(9000), b"\xff\xd8\xff\xe0", b"%PDF-1.7", b"PK\3\4", b"<svg/>", b"?"]
    ),
    st.sampled_from(["image/png", "image/jpg", "image/svg+xml", "application/pdf", "audio/wav"]),
) | st.sampled_from(
    [
        ImagePart(data="not base64!", media_type="image/png"),
        ImagePart(url="https://example.com/a.png"),
        ImagePart(url="file:///a.png"),
        DocumentPart(url="https://example.com/a.pdf"),
    ]
)
SCALARS = st.one_of(
    st.sampled_from([None, "", " \n", "\0", "\udce9", "x" * 300_000]),
    st.just(5000).map(lambda digits: 10**digits),
    st.builds(Unprintable),
    st.builds(circular),
    st.sampled_from([object(), ValueError("No."), "<think>", "[DONE]"]),
    *(st.text(), st.binary(), st.floats(), st.decimals(), st.datetimes(), st.complex_numbers()),
)
NESTED = st.recursive(
    SCALARS | FILES,
    lambda inner: st.one_of(
        st.lists(inner, max_size=3),
        st.builds(Row, inner),
        st.dictionaries(
            st.text(max_size=2) | st.none() | st.tuples(st.integers()), inner, max_size=3
        ),
    ),
    max_leaves=5,
)
RETURNS = NESTED | st.lists(FILES, max_size=3) | FILES.map(lambda file: [file] * 21)


@settings(max_examples=40)
@given(st.lists(st.tuples(NAMES, RETURNS.map(lambda value: lambda: value)), min_size=1, max_size=3))
def test_whatever_a_tool_returns_any_provider_can_go_on(targets, steps):
    saved, asking = EMPTY, Turn(calls=[("", "look_up", "")])
    for name, give in steps:
        odd = tool(lambda give=give, **_: give(), name="look_up", parameters={"type": "object"})
        saved = targets[name].take(saved, asking, tools=[odd], may_learn=True)
    results = [r for m in Transcript.model_validate_json(saved).messages for r in m.tool_results]
    assert [result.is_error for result in results] == [False] * len(steps)
    with ExitStack() as opened:
        for target in (*targets.values(), Target("compatible:words", TextOnly, {}, opened)):
            answered = target.take(saved, Turn(), may_learn=True)
            assert Transcript.model_validate_json(answered).messages[-1].text.startswith("kept")
