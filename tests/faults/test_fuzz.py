"""Whatever bytes we parse, the outcome is a result or a typed error."""

import json
import random
import re
from contextlib import suppress
from itertools import pairwise

import httpx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scenes import add

from agentloop import Agent, Settings, Transcript, errors
from agentloop.testing import MODES, Received, call
from agentloop.transcript import ImagePart
from agentloop.wire import WireClient
from agentloop.wire._failures import retry_after
from agentloop.wire._sse import EventParser

pytestmark = pytest.mark.lengthy

ROUNDS = 150
ODD = [None, True, -1, 1.5, 10**30, 1e400, "", "x", "\udce9", [], [None], [[]], {}, {"a": None}]
DATE_WORDS = ["Mon,", "1", "Jan", "99999", "0", "25:61", ":", ",", "-", "+9", "GMT"]
TOKENS = [b"data:", b"data: ", b"event: a", b":", b"\n", b"\r", b"\r\n", b"{}", b"\xe2\x80\xa8"]


def with_odd_value(value, chance):
    """JSON in which one value, at any depth, is dropped or of the wrong kind."""
    if not (isinstance(value, dict | list) and value) or chance.random() < 0.1:
        return chance.choice(ODD)
    changed = value.copy()
    place = chance.choice(list(value) if isinstance(value, dict) else range(len(value)))
    changed[place] = with_odd_value(value[place], chance)
    if chance.random() < 0.05:
        del changed[place]
    return changed


def damaged(pieces, chance):
    """The pieces joined, with one of them moved, or changed as bytes or as JSON."""
    pieces, way = list(pieces), chance.random()
    piece = pieces[place := chance.randrange(len(pieces))]
    start, end = piece.find(b"{"), piece.rfind(b"}") + 1
    if way < 0.1:
        pieces.insert(chance.randrange(len(pieces)), pieces.pop(place))
    elif way < 0.25 or start < 0:
        cut = chance.randrange(len(piece))
        pieces[place] = piece[:cut] + chance.randbytes(2) + piece[cut + chance.randrange(4) :]
    else:
        changed = json.dumps(with_odd_value(json.loads(piece[start:end]), chance))
        pieces[place] = piece[:start] + changed.encode() + piece[end:]
    return b"".join(pieces)


@given(st.lists(st.sampled_from(TOKENS) | st.binary(max_size=3), max_size=40), st.data())
def test_events_are_the_same_wherever_the_bytes_are_cut(tokens, data):
    whole, parser = b"".join(tokens), EventParser()
    cuts = sorted([0, len(whole), *data.draw(st.lists(st.integers(0, len(whole))))])
    events = [event for start, end in pairwise(cuts) for event in parser.feed(whole[start:end])]
    expected = []
    for block in re.sub(rb"\r\n?", b"\n", whole).split(b"\n\n"):
        lines = [line[5:] for line in block.split(b"\n") if line.startswith(b"data:")]
        expected.append(b"\n".join(lines).strip())
    assert events + parser.finish() == list(filter(None, expected))


def test_a_damaged_reply_gives_a_typed_error_or_a_turn_that_can_be_sent_back(each_api):
    chance, outcomes = random.Random(1), set()
    script = each_api.reply("Adding.", call("add", a=1, b=2), call("add", a=3, b=4))

    def damaging(request):
        reply = script(Received("POST", "/", {}, request.read()))
        body, status = damaged(reply.pieces(), chance), chance.choice([200] * 9 + [400])
        headers = reply.in_pieces([]).headers
        return httpx.Response(status, headers=headers, stream=httpx.ByteStream(body))

    settings = Settings(http_client=httpx.Client(transport=httpx.MockTransport(damaging)))
    (real,) = each_api.agent().client.members()
    agent = Agent(
        [add],
        client=WireClient(real.codec, real.endpoint, settings),
        max_iterations=2,
    )
    for mode in MODES[:2] * ROUNDS:
        try:
            ending = mode.run(agent)
        except (errors.ProviderError, errors.LoopBudgetExceeded) as error:
            ending = error
        Transcript.model_validate_json(ending.transcript.model_dump_json())
        outcomes.add(type(ending))
    assert {errors.ResponseInvalid, errors.LoopBudgetExceeded} <= outcomes


def test_a_damaged_transcript_is_refused_or_can_be_continued(each_api):
    chance, loaded = random.Random(2), 0
    each_api.server.add(each_api.reply("Adding.", call("add", a=1, b=2)), each_api.reply("3"))
    agent = each_api.agent([add])
    prompt = ["Add.", ImagePart.from_bytes(b"png", "image/png")]
    saved = agent.run_result(prompt).transcript.model_dump_json().encode()
    each_api.server.default = each_api.reply("Again.")
    for _ in range(ROUNDS):
        with suppress(errors.TranscriptError, errors.ConfigurationError):
            transcript = Transcript.model_validate_json(damaged([saved], chance))
            transcript.add_user_message("Once more.")
            assert agent.run_result(transcript).text == "Again."
            loaded += 1
    assert 0 < loaded < ROUNDS


def test_a_damaged_origin_is_refused_or_can_be_continued(each_api):
    each_api.server.default = each_api.reply("Hi")
    agent = each_api.agent()
    saved = agent.run_result("Hello").transcript.model_dump(mode="json")
    for raw in (*ODD, *([each] for each in ODD)):
        saved["messages"][1]["origin"]["raw"] = raw
        with suppress(errors.TranscriptError, errors.ConfigurationError):
            transcript = Transcript.model_validate_json(json.dumps(saved))
            transcript.add_user_message("Once more.")
            assert agent.run_result(transcript).text == "Hi"


@given(st.binary() | st.text(st.characters(codec=None)))
def test_any_bytes_or_text_load_as_a_transcript_or_are_refused(data):
    with suppress(errors.TranscriptError):
        assert Transcript.model_validate_json(data).messages == []


@given(st.text() | st.lists(st.sampled_from(DATE_WORDS)).map(" ".join))
def test_any_retry_after_is_a_wait_or_is_ignored(value):
    wait = retry_after({"retry-after": value})
    assert wait is None or wait >= 0
