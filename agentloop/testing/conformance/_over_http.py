"""The checks for a provider that talks HTTP, against a scripted server on 127.0.0.1.

They know no API's format. Faults are made by damaging the author's own replies, and a request is
judged by the marked text that must, or must not, be somewhere in it.
"""

# ruff: noqa: S101

import json
import logging
import socket
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from traceback import TracebackException
from typing import Any, ClassVar

import pytest

from agentloop import errors
from agentloop.agent import Agent
from agentloop.client import as_client
from agentloop.config import Settings
from agentloop.provider import HostedTool, LLMClient, OutputSchema, StopReason, ToolSchema
from agentloop.retry import Retrying
from agentloop.testing._modes import Mode
from agentloop.testing._server import Received, Reply, ScriptedServer, altered
from agentloop.testing.conformance._contract import (
    CALLS,
    REQUEST,
    TEXTS,
    ClientConformance,
    look_up,
    meaning,
)
from agentloop.transcript import (
    AudioPart,
    DocumentPart,
    ImagePart,
    Message,
    Origin,
    TextPart,
    ThinkingPart,
    ToolResultPart,
    VideoPart,
)

KEY = "canary0Key0Of0The0Conformance0Suite"

STATUSES = {
    400: errors.BadRequestError,
    401: errors.AuthError,
    429: errors.RateLimited,
    500: errors.ProviderUnavailable,
    502: errors.ProviderUnavailable,
}
TUNING = {
    "temperature": 0.5,
    "reasoning_effort": "high",
    "stop_sequences": ("STOP",),
    "parallel_tool_calls": False,
}
_IMAGE = ImagePart.from_bytes(b"\x89PNG\r\n\x1a\n", "image/png")
_DOCUMENT = DocumentPart.from_bytes(b"%PDF-1.7", "application/pdf", "stock.pdf")
_AUDIO = AudioPart.from_bytes(b"RIFF\x24\0\0\0WAVEfmt ", "audio/wav")
_VIDEO = VideoPart.from_bytes(b"\0\0\0\x10ftypmp42\0\0\0\0", "video/mp4")
MEANINGFUL = (
    ("max_tokens", 3000),
    ("tool_choice", "required"),
    ("tool_choice", "none"),
    ("output_schema", OutputSchema(name="Place", json_schema=look_up.schema.parameters)),
    ("messages", (Message.from_prompt([REQUEST.messages[0].text, _IMAGE]),)),
    ("messages", (Message.from_prompt([REQUEST.messages[0].text, _DOCUMENT]),)),
)
_PAIR = {"type": "array", "items": [{"type": "integer"}, {"type": "integer"}]}
_AWKWARD_SCHEMA = {
    "anyOf": [
        {"type": "object", "properties": {"item": {"type": "string", "pattern": "^(?!x)"}}},
        {"type": "object", "properties": {"aisles": {"$ref": "#/definitions/Pair"}}},
    ],
    "definitions": {"Pair": _PAIR},
}
_AWKWARD_MEDIA = (
    _IMAGE,
    _DOCUMENT,
    ImagePart.from_bytes(b"<svg/>", "image/svg+xml"),
    DocumentPart.from_bytes(b"PK\x03\x04", "application/zip"),
    DocumentPart(url="file:///stock.pdf"),
)


class ProviderConformance(ClientConformance):
    """Subclass this under a name that starts with `Test`, and supply `reply`, `samples` and these.

    A scripted reply is whatever `ScriptedServer` takes. Make it a function of the request, so that
    it can be a stream when one is asked for.

    Attributes:
        factory: What your entry point names: from `Settings` to a client.
        variables: Those that it reads. `{url}` stands for the server, and `{key}` for a credential.
    """

    factory: ClassVar[Callable[[Settings], LLMClient]]
    variables: ClassVar[Mapping[str, str]]

    _stall_seconds = 10.0

    def scripted(self, *replies: Any, url: str | None = None, **settings: Any) -> LLMClient:
        self._server = self._opened.enter_context(ScriptedServer(*replies))
        env = {
            name: value.replace("{url}", url or self._server.url).replace("{key}", KEY)
            for name, value in {**self.variables, "no_proxy": "*"}.items()
        }
        made = type(self).factory(Settings(env, **{"max_attempts": 1, **settings}))
        # A factory may bring its own retries, which these checks must see past.
        return self._opened.enter_context(
            made.clients[0] if isinstance(made, Retrying) else as_client(made)
        )

    def _failure(self, mode: Mode, *replies: Any, **settings: Any) -> errors.ProviderError:
        client = self.scripted(*replies, **settings)
        with pytest.raises(errors.ProviderError) as caught:
            mode.complete(client, REQUEST)
        assert caught.value.provider == client.name
        assert len(self._server.requests) <= 1, "A client must leave retries to build_client."
        return caught.value

    def _changes_the_request(self, mode: Mode, field: str, value: object) -> bool:
        client = self.scripted(self._reply("Here."), self._reply("Here."))
        mode.complete(client, REQUEST.model_copy(update={field: value}))
        mode.complete(client, REQUEST)
        changed, usual = self._server.requests
        return changed.body != usual.body

    def test_the_prompt_the_tools_and_the_key_are_sent(self, mode: Mode) -> None:
        client = self.scripted(self._reply("Here."))
        assert not self._server.connections, "Making a client must open nothing."
        mode.complete(client, REQUEST.model_copy(update={"system": "Be brief."}))
        (sent,) = self._server.requests
        for text in ("Be brief.", "Where is the tea?", "look_up", look_up.schema.description):
            assert text in sent.body.decode()
        has_key = any("{key}" in value for value in self.variables.values())
        assert bool(_credentials(sent)) == has_key, (
            "{key} must reach the server as it is. For a secret that is exchanged for tokens, "
            "write a fixed value in `variables`, and check the tokens with CredentialConformance."
        )

    def test_each_result_is_sent_with_its_call(self, mode: Mode) -> None:
        client = self.scripted(self._reply(*CALLS), self._reply("Found."))
        _, asked, answered, _ = mode.run(Agent([look_up], client=client)).transcript.messages
        sent, ids = self._server.requests[1], [call.id for call in CALLS]
        places = [sent.body.find(result.content.encode()) for result in answered.tool_results]
        assert 0 < places[0] < places[1], "Results must be sent, in the order of their calls."
        if [call.id for call in asked.tool_calls] == ids:  # some APIs pair by order alone
            for result in answered.tool_results:
                assert sent.body.count(result.call_id.encode()) >= 2
                assert _nearest(sent.json, result.content, ids) == [result.call_id]

    def test_another_providers_turn_is_rebuilt_without_its_reasoning(self, mode: Mode) -> None:
        turn = Message(
            role="assistant",
            content=(ThinkingPart(text="foreign-thought"), TextPart(text="Looking."), CALLS[0]),
            origin=Origin(provider="other", api="other", model="other", raw=[{"foreign-raw": 1}]),
        )
        result = ToolResultPart(call_id=CALLS[0].id, tool_name="look_up", content="top-shelf")
        history = (*REQUEST.messages, turn, Message(role="user", content=(result,)))
        client = self.scripted(self._reply("Found."))
        mode.complete(client, REQUEST.model_copy(update={"messages": history}))
        sent = self._server.requests[0].body.decode()
        assert "Looking." in sent
        assert "top-shelf" in sent
        assert "foreign" not in sent

    def test_no_media_of_a_tool_blocks_the_conversation(self, mode: Mode) -> None:
        result = ToolResultPart(
            call_id=CALLS[0].id, tool_name="look_up", content="top-shelf", media=_AWKWARD_MEDIA
        )
        turns = (
            Message(role="assistant", content=CALLS[:1]),
            Message(role="user", content=(result,)),
        )
        client = self.scripted(self._reply("Found."))
        try:
            mode.complete(client, REQUEST.model_copy(update={"messages": REQUEST.messages + turns}))
        except errors.ConfigurationError:
            pytest.xfail("Send a note for what the model cannot take. Codec.media does that.")
        assert b"top-shelf" in self._server.requests[0].body

    @pytest.mark.parametrize("part", [_AUDIO, _VIDEO], ids=["audio", "video"])
    def test_audio_and_video_are_taken_or_refused_by_name(
        self, part: AudioPart | VideoPart
    ) -> None:
        def sent_for(*messages: Message) -> str:
            client = self.scripted(self._reply("Heard."))
            client.complete(REQUEST.model_copy(update={"messages": messages}))
            return json.dumps(self._server.requests[0].json)

        refusal = None
        try:
            taken = str(part.data) in sent_for(Message.from_prompt(["What is this?", part]))
        except errors.ConfigurationError as error:
            refusal = str(error)
        else:
            assert taken, f"The {part.type} was neither sent nor refused."
        assert refusal is None or (part.type in refusal and not self._server.requests)

        result = ToolResultPart(call_id=CALLS[0].id, tool_name="look_up", content="", media=(part,))
        asked = Message(role="assistant", content=CALLS[:1])
        try:
            sent = sent_for(*REQUEST.messages, asked, Message(role="user", content=(result,)))
        except errors.ConfigurationError:
            pytest.xfail("Send a note for what the model cannot take. Codec.media does that.")
        assert str(part.data) in sent or part.type in sent, "A note must name what is left out."

    def test_an_image_that_another_model_made_blocks_no_later_turn(self) -> None:
        drawn = Message(role="assistant", content=(_IMAGE,), stop_reason=StopReason.END_TURN)
        history = (*REQUEST.messages, drawn, Message.from_prompt("And the milk?"))
        client = self.scripted(self._reply("Here."))
        try:
            response = client.complete(REQUEST.model_copy(update={"messages": history}))
        except errors.ConfigurationError:
            pytest.fail("Send a note for what another model generated. The kit's Rebuilder does.")
        assert response.text == "Here."

    def test_an_awkward_schema_is_offered_whole_and_can_be_called(self, mode: Mode) -> None:
        awkward = ToolSchema(name="look_up", parameters=_AWKWARD_SCHEMA, strict=True)
        client = self.scripted(self._reply(CALLS[0]))
        response = mode.complete(client, REQUEST.model_copy(update={"tools": (awkward,)}))
        assert all(word in self._server.requests[0].body for word in (b"item", b"aisles"))
        assert [call.arguments for call in response.tool_calls] == [CALLS[0].arguments]

    def test_no_option_is_dropped_silently(self, mode: Mode) -> None:
        for field, value in (*TUNING.items(), *MEANINGFUL):
            with warnings.catch_warnings(record=True) as given:
                warnings.simplefilter("always", errors.OptionIgnored)
                try:
                    sent = self._changes_the_request(mode, field, value)
                except errors.ConfigurationError:
                    assert not self._server.requests, f"Refuse {field} before sending."
                    continue
            warned = field in TUNING and any(w.category is errors.OptionIgnored for w in given)
            assert sent or warned, f"{field}={value!r} was neither sent nor refused."

    def test_each_claimed_hosted_tool_is_sent(self, mode: Mode) -> None:
        for kind in as_client(self.scripted()).hosted_tools:
            assert self._changes_the_request(mode, "hosted_tools", (HostedTool(kind=kind),)), kind

    def test_a_status_gives_its_error_class(self, mode: Mode) -> None:
        for status, kind in STATUSES.items():
            error = self._failure(mode, Reply("<html>No.</html>", status, {"retry-after": "7"}))
            assert isinstance(error, kind), f"HTTP {status}"
            assert (error.status_code, error.phase, error.request_sent) == (status, "status", True)
            assert error.retryable == (status >= 429)
            assert error.retry_after == 7 or not error.retryable

    def test_nonsense_in_a_200_is_worth_a_retry(self, mode: Mode) -> None:
        for body in ("<html>Welcome</html>", "", {"id": "1"}, [None]):
            error = self._failure(mode, Reply(body))
            assert (error.retryable, error.request_sent) == (True, True), body

    def test_a_refused_connection_counts_as_not_sent(self, mode: Mode) -> None:
        with socket.socket() as deaf:
            deaf.bind(("127.0.0.1", 0))
            error = self._failure(mode, url=f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert (error.retryable, error.phase, error.request_sent) == (True, "connect", False)

    def test_a_reset_counts_as_sent(self, mode: Mode) -> None:
        error = self._failure(mode, Reply(raw=True, end="reset"))
        assert (error.retryable, error.request_sent) == (True, True)

    def test_a_reply_that_is_cut_short_is_never_an_answer(self, mode: Mode) -> None:
        reply, lengths = self._reply(*TEXTS, *CALLS), []

        def cut(whole: Reply) -> Reply:
            pieces = whole.pieces()
            if len(pieces) == 1:
                pieces = [pieces[0][: len(pieces[0]) // 2], pieces[0][len(pieces[0]) // 2 :]]
            lengths.append(len(pieces))
            return whole.in_pieces(pieces[: len(lengths) - 1])

        client = self.scripted(reply)
        self._server.default = altered(reply, cut)
        expected = meaning(mode.complete(client, REQUEST))
        while not lengths or len(lengths) < lengths[0]:
            try:
                # What is missing at the very end, such as usage, takes nothing from the answer.
                outcome: object = meaning(mode.complete(client, REQUEST))
            except errors.ProviderError as error:
                outcome = error.retryable, error.request_sent
            assert outcome in (expected, (True, True)), f"cut after {len(lengths) - 1} pieces"

    def test_a_stream_that_skips_to_its_last_event_gives_no_half_call(self, mode: Mode) -> None:
        """A gateway whose upstream has dropped still sends the end marker."""
        lengths: list[int] = []

        def skip(whole: Reply) -> Reply:
            *pieces, last = whole.pieces()
            lengths.append(len(pieces))
            return whole.in_pieces([*pieces[: len(lengths) - 1], last])

        client = self.scripted()
        self._server.default = altered(self._reply(*CALLS), skip)
        while not lengths or len(lengths) < lengths[0]:
            with suppress(errors.ProviderError):
                response = mode.complete(client, REQUEST)
                calls = response.tool_calls if response.stop_reason is StopReason.TOOL_USE else ()
                runnable = [call.arguments for call in calls if call.unparsed is None]
                assert runnable == [call.arguments for call in CALLS][: len(runnable)]

    def test_a_reply_may_arrive_in_any_pieces(self, mode: Mode) -> None:
        def bytewise(whole: Reply) -> Reply:
            data = b"".join(whole.pieces())
            cuts = [0, *(place for place, byte in enumerate(data) if byte > 127), len(data)]
            pieces = [data[start:end] for start, end in pairwise(cuts)]
            return whole.in_pieces(pieces, gap_seconds=0.0005)

        client = self.scripted(altered(self._reply(*TEXTS), bytewise))
        assert mode.complete(client, REQUEST).text == "".join(TEXTS)

    def test_retries_send_the_same_request_and_are_logged(self, mode: Mode) -> None:
        failures = Reply("", 500), Reply("", 429, {"retry-after": "0"})
        client = Retrying(self.scripted(*failures, self._reply("Here.")), 3, 0.001)
        response = mode.complete(client, REQUEST)
        assert [(each.ok, each.status_code) for each in response.attempt_log[:2]] == [
            (False, 500),
            (False, 429),
        ]
        assert (response.text, response.attempts, len(self._server.requests)) == ("Here.", 3, 3)
        assert len({sent.body for sent in self._server.requests}) == 1

    def test_a_silent_server_times_out(self, mode: Mode) -> None:
        late = altered(
            self._reply("Late."), lambda r: replace(r, delay_seconds=self._stall_seconds)
        )
        error = self._failure(mode, late, timeout_seconds=0.05)
        assert isinstance(error, errors.ProviderTimeout)
        assert error.request_sent or not self._server.requests

    def test_a_dripping_server_cannot_move_the_deadline(self, mode: Mode) -> None:
        drops = [b" "] * int(self._stall_seconds / 0.01)
        drip = altered(self._reply("Late."), lambda r: r.in_pieces(drops, gap_seconds=0.01))
        agent, began = Agent(client=self.scripted(drip), deadline_seconds=0.05), time.monotonic()
        with pytest.raises(errors.LoopBudgetExceeded) as caught:
            mode.run(agent)
        assert caught.value.status == "deadline_exceeded"
        assert time.monotonic() - began < self._stall_seconds

    def test_the_key_is_in_no_error_log_or_repr(
        self, mode: Mode, caplog: pytest.LogCaptureFixture
    ) -> None:
        caplog.set_level(logging.DEBUG)
        client = self.scripted(
            lambda sent: Reply({"error": {"message": f"Bad key: {_credentials(sent)}"}}, 401)
        )
        with pytest.raises(errors.AuthError) as caught:
            mode.run(Agent(client=client))
        trace = TracebackException.from_exception(caught.value, capture_locals=True)
        assert KEY not in "".join(trace.format())
        assert KEY not in repr(caught.value.summary)
        assert KEY not in caplog.text
        assert KEY not in repr((client, vars(as_client(client))))

    def test_the_key_follows_no_redirect_to_another_origin(self, mode: Mode) -> None:
        with ScriptedServer() as other:
            for status in (303, 307):
                self._failure(mode, Reply("", status, {"location": other.url}))
        assert not any(map(_credentials, other.requests))


def _credentials(sent: Received) -> list[str]:
    return [text for text in (sent.path, *sent.headers.values()) if KEY in text]


def _nearest(body: Any, text: str, ids: list[str]) -> list[str]:
    """The ids in the smallest piece of JSON that holds both `text` and an id."""

    def nodes(value: Any) -> Iterator[str]:
        if isinstance(value, dict | list):
            yield json.dumps(value)
            for child in value.values() if isinstance(value, dict) else value:
                yield from nodes(child)

    holding = [node for node in nodes(body) if text in node and any(i in node for i in ids)]
    return [each for each in ids if each in min(holding, key=len)]
