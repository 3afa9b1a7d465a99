"""The checks that hold for every client, however it reaches its model."""

# ruff: noqa: S101

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, ClassVar

import pytest

from agentloop.agent import Agent
from agentloop.client import Client, as_client
from agentloop.errors import ConfigurationError, ProviderError
from agentloop.events import TextDelta, ThinkingDelta, ToolCallDelta
from agentloop.provider import (
    HostedTool,
    LLMClient,
    ModelRequest,
    ModelResponse,
    StopReason,
    Usage,
)
from agentloop.testing._modes import MODES, Mode
from agentloop.testing._recording import real_calls
from agentloop.tools import tool
from agentloop.transcript import Message, ToolCallPart, Transcript


@tool
def look_up(item: str) -> str:
    """Say where an item is kept."""
    return f"shelf-of-{item}"


# Line separators that JSON leaves bare, a character of four bytes, and a look-alike of framing.
TEXTS = ("Tea\u2028and\u2029", "\u0085milk \U0001f375", "\n\ndata: \u00e9nd")
CALLS = (
    ToolCallPart(id="callFirst", tool_name="look_up", arguments={"item": "tea"}),
    ToolCallPart(id="callOther", tool_name="look_up", arguments={"item": "milk"}),
)
REQUEST = ModelRequest(
    messages=(Message.from_prompt("Where is the tea?"),), tools=(look_up.schema,), max_tokens=2000
)


def meaning(response: ModelResponse) -> tuple[object, ...]:
    """The content and stop reason, without call ids, which a client may mint."""
    return [part.model_dump(exclude={"id"}) for part in response.content], response.stop_reason


class ClientConformance:
    """Subclass this under a name that starts with `Test`, and supply `scripted` and these.

    Attributes:
        reply: From pieces of text and `ToolCallPart`s to a scripted reply that holds them.
        usage: What such a reply reports. Only its input and output totals are compared.
        samples: Pairs of an outcome and a scripted reply that must have it. An outcome is a
            `StopReason`, a `Usage`, a `ProviderError` class, or a `HostedTool` whose use the
            reply shows. A reply that was cut off at `MAX_TOKENS` must be among them.
    """

    reply: ClassVar[Callable[..., Any]]
    usage: ClassVar[Usage] = Usage(input_tokens=10, output_tokens=5)
    samples: ClassVar[Sequence[tuple[Any, Any]]] = ()

    def scripted(self, *replies: Any) -> LLMClient:
        """A new client, without retries, whose model gives these replies in order."""
        raise NotImplementedError(f"{type(self).__name__} must define scripted(*replies).")

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "sample" in metafunc.fixturenames:
            names = [_label(outcome) for outcome, _ in self.samples]
            metafunc.parametrize("sample", self.samples, ids=names)

    @pytest.fixture(params=MODES, ids=str)
    def mode(self, request: pytest.FixtureRequest) -> Mode:
        mode: Mode = request.param
        return mode

    @pytest.fixture(autouse=True)
    def _close_afterwards(self) -> Iterator[None]:
        with real_calls(True), ExitStack() as self._opened:  # the models here are scripted
            yield

    def _client(self, *replies: Any) -> Client:
        return self._opened.enter_context(as_client(self.scripted(*replies)))

    def _reply(self, *pieces: str | ToolCallPart) -> Any:
        return type(self).reply(*pieces)

    def test_text_arrives_exactly(self, mode: Mode) -> None:
        response = mode.complete(self._client(self._reply(*TEXTS)), REQUEST)
        assert response.text == "".join(TEXTS)
        assert response.stop_reason is StopReason.END_TURN

    def test_a_response_names_its_provider_and_model(self, mode: Mode) -> None:
        client = self._client(self._reply("Here."))
        response = mode.complete(client, REQUEST)
        assert all((client.name, client.model, response.model))
        assert response.provider == client.name
        assert (response.attempts, response.attempt_log) == (1, ())

    def test_usage_is_reported(self, mode: Mode) -> None:
        usage = mode.complete(self._client(self._reply("Here.")), REQUEST).usage
        assert usage.total_input_tokens == self.usage.total_input_tokens
        assert usage.output_tokens == self.usage.output_tokens

    def test_tool_calls_arrive_whole_and_in_order(self, mode: Mode) -> None:
        response = mode.complete(self._client(self._reply("Looking.", *CALLS)), REQUEST)
        calls = response.tool_calls
        assert [(c.tool_name, c.arguments) for c in calls] == [
            (c.tool_name, c.arguments) for c in CALLS
        ]
        assert len({call.id for call in calls if call.id.strip()}) == len(CALLS)
        assert response.stop_reason is StopReason.TOOL_USE

    def test_any_deltas_of_calls_add_up_to_their_arguments(self, mode: Mode) -> None:
        events: list[Any] = []
        mode.complete(self._client(self._reply("Looking.", *CALLS)), REQUEST, events=events)
        deltas = [event for event in events if isinstance(event, ToolCallDelta)]
        for index, call in enumerate(CALLS) if deltas else ():
            own = [delta for delta in deltas if delta.index == index]
            assert {delta.tool_name for delta in own} == {call.tool_name}
            assert json.loads("".join(delta.text for delta in own)) == call.arguments

    def test_a_tool_loop_finishes_and_its_transcript_can_be_saved(self, mode: Mode) -> None:
        client = self._client(self._reply(*CALLS), self._reply("Found."))
        result = mode.run(Agent([look_up], client=client))
        assert (result.text, result.summary.status) == ("Found.", "completed")
        saved = Transcript.model_validate_json(result.transcript.model_dump_json())
        assert [m.content for m in saved.messages] == [
            m.content for m in result.transcript.messages
        ]

    @pytest.mark.parametrize("mode", MODES[1:], ids=str)
    def test_every_mode_gives_the_same_response(self, mode: Mode) -> None:
        replies = [self._reply(*TEXTS, *CALLS)]
        replies += [reply for outcome, reply in self.samples if not isinstance(outcome, type)]
        for reply in replies:
            client = self._client(reply, reply)
            events: list[Any] = []
            plain, other = client.complete(REQUEST), mode.complete(client, REQUEST, events=events)
            assert meaning(other) == meaning(plain), (
                "Each mode must give the same parts. If a stream joins its pieces of text, "
                "`reply` must join them in the plain reply too."
            )
            assert other.usage == plain.usage
            for kind, part_type in ((TextDelta, "text"), (ThinkingDelta, "thinking")):
                whole = [getattr(p, "text", "") for p in plain.content if p.type == part_type]
                shown = [event.text for event in events if isinstance(event, kind)]
                assert "".join(shown) == ("".join(whole) if mode.streamed else "")

    def test_a_cut_off_reply_is_among_the_samples(self) -> None:
        assert any(outcome is StopReason.MAX_TOKENS for outcome, _ in self.samples), (
            "Add (StopReason.MAX_TOKENS, a reply that was cut off) to samples."
        )

    def test_a_sample_has_its_outcome(self, mode: Mode, sample: tuple[Any, Any]) -> None:
        outcome, reply = sample
        client = self._client(reply)
        if isinstance(outcome, type):
            with pytest.raises(ProviderError) as caught:
                mode.complete(client, REQUEST)
            assert (caught.type, caught.value.provider) == (outcome, client.name)
            assert caught.value.request_sent
        elif isinstance(outcome, HostedTool):
            request = REQUEST.model_copy(update={"hosted_tools": (outcome,)})
            response = mode.complete(client, request)
            kinds = [part.kind for part in response.content if part.type == "hosted_tool"]
            assert outcome.kind in kinds
            assert not response.tool_calls
        elif isinstance(outcome, Usage):
            # A sum has one convention for cached tokens, whichever the provider used.
            assert mode.complete(client, REQUEST).usage + Usage() == outcome + Usage()
        else:
            assert mode.complete(client, REQUEST).stop_reason is outcome

    def test_a_client_that_claims_to_report_cost_does(self) -> None:
        replies = [self._reply("Here."), *(r for o, r in self.samples if isinstance(o, Usage))]
        client = self._client(*replies)
        costs = [client.complete(REQUEST).usage.cost_usd for _ in replies]
        assert not client.reports_cost or any(cost is not None for cost in costs)

    def test_a_hosted_tool_that_is_not_claimed_is_refused(self, mode: Mode) -> None:
        client, hosted = self._client(self._reply("Here.")), HostedTool(kind="no_such_kind")
        with pytest.raises(ConfigurationError, match=hosted.kind):
            Agent([hosted], client=client)
        with pytest.raises(ConfigurationError, match=hosted.kind):
            mode.complete(client, REQUEST.model_copy(update={"hosted_tools": (hosted,)}))


def _label(outcome: Any) -> str:
    if isinstance(outcome, Usage):
        return "usage"
    return str(getattr(outcome, "__name__", None) or getattr(outcome, "kind", outcome))
