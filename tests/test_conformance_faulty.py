"""Each check of the conformance suite fails a provider that has the fault which it looks for."""

import inspect
import logging
import math
from contextlib import ExitStack, aclosing
from dataclasses import replace

import httpx
import pytest
from agentloop_openai import compatible
from agentloop_openai.testing import chat_reply

from agentloop import errors
from agentloop.client import Wrapper
from agentloop.events import TextDelta, ToolCallDelta
from agentloop.provider import ModelResponse, StopReason, Usage
from agentloop.retry import Retrying
from agentloop.testing import Mode, Reply
from agentloop.testing.conformance import ProviderConformance
from agentloop.testing.conformance._over_http import KEY
from agentloop.transcript import AudioPart, TextPart, ToolCallPart


def same(value):
    return value


class Faulty(Wrapper):
    """A sound client, with a change to what goes in or comes out."""

    def __init__(self, settings, *, build=compatible, **faults):
        super().__init__(build(settings))
        vars(self).update(faults)

    request = response = delta = error = call = staticmethod(same)

    async def exchange(self, request, call):
        call = self.call(call)
        try:
            async with aclosing(self.clients[0].exchange(self.request(request), call)) as steps:
                async for step in steps:
                    yield (self.response if isinstance(step, ModelResponse) else self.delta)(step)
            return
        except errors.ProviderError as error:
            outcome = self.error(error)
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome


class Sound(ProviderConformance):
    variables = {  # noqa: RUF012
        "COMPATIBLE_BASE_URL": "{url}",
        "COMPATIBLE_API_KEY": "{key}",
        "COMPATIBLE_MODEL": "scripted",
    }
    reply = chat_reply
    samples = ((StopReason.MAX_TOKENS, chat_reply("Cut", finish="length")),)


def changing(**changes):
    return lambda value: value.model_copy(update=changes)


def setting(**attributes):
    def change(value):
        vars(value).update(attributes)
        return value

    return change


def with_parts(change):
    return lambda turn: turn.model_copy(update={"content": tuple(change(turn.content))})


def with_messages(change):
    return lambda asked: asked.model_copy(update={"messages": tuple(map(change, asked.messages))})


def crossing_results(parts):
    if parts[0].type != "tool_result":
        return parts
    return [
        p.model_copy(update={"call_id": q.call_id}) for p, q in zip(parts, parts[::-1], strict=True)
    ]


def speaking_thoughts(parts):
    return [TextPart(text=part.text) if part.type == "thinking" else part for part in parts]


def half_an_answer(error):
    return ModelResponse(content=(TextPart(text="Tea"),), stop_reason=StopReason.END_TURN)


def stripping(step):
    return TextDelta(step.text.strip()) if isinstance(step, TextDelta) else step


def misplacing(step):
    return replace(step, index=1) if isinstance(step, ToolCallDelta) else step


def half_a_call(error):
    blank = ToolCallPart(id="c1", tool_name="look_up")
    return ModelResponse(content=(blank,), stop_reason=StopReason.TOOL_USE)


def mute(parts):
    return [p.model_copy(update={"content": ""}) if p.type == "tool_result" else p for p in parts]


def deaf(parts):
    return [part for part in parts if part.type != "audio"]


def sending_drawings(message):
    return message.model_copy(update={"stop_reason": None})


def logging_the_key(settings):
    logging.getLogger("acme").debug("Using %s", settings.env["COMPATIBLE_API_KEY"])
    return compatible(settings)


def chaining_the_key(error):
    error.__cause__ = ValueError(KEY)
    return error


def following_redirects(settings):
    class Careless(httpx.Client):
        def send(self, request, **options):
            request.headers["acme-key"] = request.headers["authorization"]
            with httpx.Client(trust_env=False) as own:
                return own.send(request, follow_redirects=True)

    return compatible(replace(settings, http_client=Careless(transport=httpx.MockTransport(same))))


def decoding_each_piece(settings):
    def respond(request):
        with httpx.Client(trust_env=False) as own:
            reply = own.send(request, stream=True)
            text = "".join(piece.decode(errors="replace") for piece in reply.iter_raw())
        return httpx.Response(200, headers={"content-type": "text/event-stream"}, text=text)

    return compatible(
        replace(settings, http_client=httpx.Client(transport=httpx.MockTransport(respond)))
    )


QUOTA = Reply({"error": {"code": "insufficient_quota"}}, 429)
CACHED = {
    "prompt_tokens": 10,
    "completion_tokens": 5,
    "prompt_tokens_details": {"cached_tokens": 9},
}

FAULTS = [
    (
        "text_arrives_exactly",
        {
            "response": with_parts(
                lambda parts: [TextPart(text=parts[0].text.replace("\u2028", "\n"))]
            )
        },
    ),
    ("a_response_names_its_provider_and_model", {"response": changing(provider="other")}),
    ("usage_is_reported", {"response": changing(usage=Usage())}),
    ("tool_calls_arrive_whole_and_in_order", {"response": with_parts(reversed)}),
    (
        "a_tool_loop_finishes_and_its_transcript_can_be_saved",
        {"response": changing(stop_reason=StopReason.REFUSAL)},
    ),
    ("every_mode_gives_the_same_response", {"delta": stripping}),
    ("any_deltas_of_calls_add_up_to_their_arguments", {"delta": misplacing}),
    ("a_cut_off_reply_is_among_the_samples", {"samples": ()}),
    (
        "a_sample_has_its_outcome",
        {"response": changing(stop_reason=StopReason.END_TURN), "sample": Sound.samples[0]},
    ),
    (
        "a_sample_has_its_outcome",
        {
            "error": lambda error: errors.RateLimited("Slow down."),
            "sample": (errors.InsufficientCredits, QUOTA),
        },
    ),
    (
        "a_sample_has_its_outcome",
        {
            "response": changing(
                usage=Usage(input_tokens=10, output_tokens=5, cache_read_tokens=9)
            ),
            "sample": (
                Usage(input_tokens=1, output_tokens=5, cache_read_tokens=9),
                chat_reply("Hi", usage=CACHED),
            ),
        },
    ),
    ("a_client_that_claims_to_report_cost_does", {"reports_cost": True}),
    ("a_hosted_tool_that_is_not_claimed_is_refused", {"request": changing(hosted_tools=())}),
    ("the_prompt_the_tools_and_the_key_are_sent", {"request": changing(system=None)}),
    ("each_result_is_sent_with_its_call", {"request": with_messages(with_parts(crossing_results))}),
    (
        "another_providers_turn_is_rebuilt_without_its_reasoning",
        {"request": with_messages(with_parts(speaking_thoughts))},
    ),
    ("no_media_of_a_tool_blocks_the_conversation", {"request": with_messages(with_parts(mute))}),
    ("an_awkward_schema_is_offered_whole_and_can_be_called", {"request": changing(tools=())}),
    ("a_stream_that_skips_to_its_last_event_gives_no_half_call", {"error": half_a_call}),
    ("audio_and_video_are_taken_or_refused_by_name", {"request": with_messages(with_parts(deaf))}),
    (
        "an_image_that_another_model_made_blocks_no_later_turn",
        {"request": with_messages(sending_drawings)},
    ),
    ("no_option_is_dropped_silently", {"request": changing(tool_choice=None)}),
    (
        "each_claimed_hosted_tool_is_sent",
        {"hosted_tools": {"web_search"}, "request": changing(hosted_tools=())},
    ),
    ("a_status_gives_its_error_class", {"error": setting(retry_after=None)}),
    ("nonsense_in_a_200_is_worth_a_retry", {"error": setting(retryable=False)}),
    ("a_refused_connection_counts_as_not_sent", {"error": setting(request_sent=True)}),
    ("a_reset_counts_as_sent", {"error": setting(request_sent=False)}),
    ("a_reply_that_is_cut_short_is_never_an_answer", {"error": half_an_answer}),
    ("a_reply_may_arrive_in_any_pieces", {"build": decoding_each_piece}),
    ("retries_send_the_same_request_and_are_logged", {"error": setting(status_code=None)}),
    (
        "a_reset_counts_as_sent",
        {"build": lambda settings: Retrying(compatible(settings), 2, 0.001)},
    ),
    (
        "a_silent_server_times_out",
        {"build": lambda settings: compatible(replace(settings, timeout_seconds=600))},
    ),
    (
        "a_dripping_server_cannot_move_the_deadline",
        {"call": lambda call: call.replace(call.waiter, math.inf)},
    ),
    ("the_key_is_in_no_error_log_or_repr", {"build": logging_the_key}),
    ("the_key_is_in_no_error_log_or_repr", {"error": chaining_the_key}),
    ("the_key_follows_no_redirect_to_another_origin", {"build": following_redirects}),
]


def run_check(name, faults, caplog):
    class Suite(Sound):
        samples = faults.get("samples", Sound.samples)
        _stall_seconds = 0.2 if faults.keys() - {"sample"} else Sound._stall_seconds

        def factory(settings):  # noqa: N805
            return Faulty(settings, **faults)

    suite = Suite()
    check = getattr(suite, f"test_{name}")
    fixtures = {"mode": Mode(False, True), "caplog": caplog, "sample": faults.get("sample")}
    fixtures["part"] = AudioPart.from_bytes(b"RIFF", "audio/wav")
    with ExitStack() as suite._opened:
        check(*[fixtures[wanted] for wanted in inspect.signature(check).parameters])


@pytest.mark.parametrize(("name", "faults"), FAULTS, ids=[name for name, _ in FAULTS])
def test_a_check_fails_its_fault_and_passes_without_it(name, faults, caplog):
    run_check(name, {"sample": faults.get("sample")}, caplog)
    with pytest.raises((AssertionError, pytest.fail.Exception)):
        run_check(name, faults, caplog)


def test_every_check_has_a_fault():
    checks = {name for name in dir(ProviderConformance) if name.startswith("test_")}
    assert checks == {f"test_{name}" for name, _ in FAULTS}
