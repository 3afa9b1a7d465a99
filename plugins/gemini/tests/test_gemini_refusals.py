"""Google's errors, and what the client learns from those that blame a choice of ours."""

import warnings

import pytest
from agentloop_gemini.testing import gemini_error, gemini_reply
from agentloop_tools import web_search
from pydantic import BaseModel

from agentloop import errors, tool
from agentloop.testing import Reply, call
from agentloop.transcript import ImagePart, VideoPart

QUOTA = "You exceeded your current quota, please check your plan and billing details."
DELAY = {"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "12.5s"}


class Tide(BaseModel):
    hour: int


@tool(strict=True)
def get_schema(day: tuple[int, int] = (1, 1)) -> ImagePart:
    """Draw the tides."""
    return ImagePart.from_bytes(b"\x89PNG chart", "image/png")


def refusing(marker, words, status=400):
    """A model that calls its tool once, and refuses each request that holds the marker."""

    def answer(request):
        if marker in request.body:
            return gemini_error(status, words)
        if b"functionDeclarations" in request.body and b"functionResponse" not in request.body:
            asking = {"functionCall": {"name": "get_schema"}, "thoughtSignature": "b3du"}
            return gemini_reply(asking)(request)
        return gemini_reply('{"hour": 6}')(request)

    return answer


def quota(period):
    return {"violations": [{"quotaId": f"GenerateRequestsPer{period}PerProjectPerModel"}]}


@pytest.mark.parametrize(
    ("reply", "kind", "wait"),
    [
        (gemini_error(429, QUOTA, quota("Minute"), DELAY), errors.RateLimited, 12.5),
        (Reply([gemini_error(429, "Please retry in 3s.").body], 429), errors.RateLimited, 3),
        (gemini_error(429, QUOTA, quota("Day")), errors.InsufficientCredits, None),
        (
            gemini_error(429, "Your prepayment credits are depleted."),
            errors.InsufficientCredits,
            None,
        ),
        (
            gemini_error(403, "No.", {"reason": "BILLING_DISABLED"}),
            errors.InsufficientCredits,
            None,
        ),
        (gemini_error(400, "API key expired. Please renew the API key."), errors.AuthError, None),
        (gemini_error(404, "Publisher Model `a` was not found."), errors.ModelNotFound, None),
        (gemini_error(499, "The operation was cancelled."), errors.ProviderUnavailable, None),
        (
            gemini_error(400, "The input token count is 9 but model only supports up to 8."),
            errors.ContextLengthExceeded,
            None,
        ),
        (
            gemini_error(400, "Request payload size exceeds the limit: 20971520 bytes."),
            errors.ContextLengthExceeded,
            None,
        ),
    ],
)
def test_an_error_is_classified(gemini, server, reply, kind, wait):
    server.add(reply)
    with pytest.raises(errors.ProviderError) as caught:
        gemini(env={"LLM_MAX_ATTEMPTS": "1"}).run("When?")
    assert (caught.type, caught.value.retry_after, len(server.requests)) == (kind, wait, 1)


@pytest.mark.parametrize(
    ("marker", "words"),
    [
        (
            b":16000",
            "maxOutputTokens is 16000, but the range is 1 (inclusive) to 8193 (exclusive).",
        ),
        (b"thinkingLevel", "Thinking level XHIGH is not supported for this model."),
        (b"includeThoughts", "Thinking_config.include_thoughts is only enabled when thinking is."),
        (b"temperature", "temperature is not supported by this model."),
        (b"VALIDATED", "The specified schema produces a constraint that has too many states."),
        (b"responseMimeType", "Function calling with a response mime type is unsupported"),
        (b"prefixItems", "* GenerateContentRequest.tools[0].function_declarations[0]: bad field."),
        (b"systemInstruction", "Developer instruction is not enabled for models/gemma-3"),
        (
            b"includeServerSide",
            "Unknown name \"includeServerSideToolInvocations\" at 'tool_config'",
        ),
        (
            b'"id"',
            "Unknown name \"id\" at 'contents[1].parts[0].function_call': Cannot find field.",
        ),
        (b'""},"parts"', "Multimodal function responses are not supported for this model."),
    ],
)
def test_a_refused_choice_is_given_up_for_good(gemini, server, mode, marker, words):
    server.default = refusing(marker, words)
    options = {"reasoning_effort": "xhigh", "temperature": 1, "system": "Be brief."}
    agent = gemini([get_schema, web_search()], **options)
    with warnings.catch_warnings(action="ignore", category=errors.OptionIgnored):
        for _ in range(2):
            assert mode.run(agent, output_type=Tide).output == Tide(hour=6)
    assert [marker in request.body for request in server.requests].count(True) == 1
    assert len(server.requests) == 5
    for kept in (b"Be brief.", b"hour", b"inlineData", b"googleSearch", b"b3du"):
        assert kept in server.requests[-1].body


def test_the_stated_limit_on_output_is_used(gemini, server):
    server.default = refusing(b":16000", "maxOutputTokens must be from 1 to 4097 (exclusive).")
    gemini().run("When?")
    assert server.requests[1].json["generationConfig"]["maxOutputTokens"] == 4096


@pytest.mark.parametrize(
    "words",
    ["Corrupted thought signature.", "`default_api:get_schema` is missing a `thought_signature`."],
)
def test_a_refused_turn_is_rebuilt(gemini, server, mode, words):
    server.default = refusing(b"b3du", words)
    assert mode.run(gemini([get_schema])).text == '{"hour": 6}'
    _, refused, rebuilt = server.requests
    assert rebuilt.json["tools"] == refused.json["tools"]
    assert rebuilt.json["contents"][1]["parts"][0]["thoughtSignature"]


def test_an_old_name_for_a_new_model_gets_what_that_needs(gemini, server):
    words = "Please enable tool_config.include_server_side_tool_invocations to use Built-in tools."
    server.add(gemini_error(400, words), gemini_reply("Six."))
    gemini([get_schema, web_search()], "gemini-2.5-flash").run("When?")
    assert server.requests[1].json["toolConfig"]["includeServerSideToolInvocations"]


@pytest.mark.parametrize(
    ("video", "status", "words"),
    [
        (
            VideoPart(url="https://a.example/FILM"),
            400,
            "Cannot fetch content from the provided URL.",
        ),
        (VideoPart(url="https://a.example/FILM"), 403, "You lack permission to access the File a."),
        (
            VideoPart(data="FILM" * 2000, media_type="video/mp4"),
            400,
            "Request payload size exceeds the limit: 5000 bytes.",
        ),
    ],
)
def test_a_tools_file_that_is_refused_becomes_a_note(gemini, server, mode, video, status, words):
    server.add(gemini_reply(call("film")))
    server.default = refusing(b'FILM"', words, status)
    assert mode.run(gemini([tool(lambda: video, name="film")])).summary.status == "completed"
    assert b"is not shown" in server.requests[-1].body
