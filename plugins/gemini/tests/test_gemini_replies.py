"""Replies that the recordings lack: odd endings, streams, sources and counts."""

import pytest
from agentloop_gemini.testing import USAGE, gemini_reply
from agentloop_tools import citations, hosted_calls, web_search
from google.genai import types

from agentloop import errors, tool
from agentloop.events import ToolCallDelta
from agentloop.provider import ModelRequest, StopReason
from agentloop.testing import MODES, Reply, call
from agentloop.transcript import Message

ASK = ModelRequest(messages=[Message.from_prompt("When?")])
PURGE = {"functionCall": {"name": "purge"}}
ONCE = {"LLM_MAX_ATTEMPTS": "1"}


def event(*parts, usage=None, **fields):
    candidate = {"content": {"role": "model", "parts": list(parts)}, **fields}
    return {"candidates": [candidate], **({"usageMetadata": usage} if usage else {})}


@pytest.fixture
def purged():
    return []


@pytest.fixture
def purge(purged):
    return tool(lambda shelf="all": purged.append(shelf), name="purge")


@pytest.mark.parametrize(
    "reason",
    [*(r.value for r in types.FinishReason if r not in ("STOP", "CONTINUATION")), "NEW", None],
)
def test_a_call_runs_only_if_the_reply_ended_well(gemini, server, mode, purge, purged, reason):
    server.add(gemini_reply(PURGE, stop=reason), gemini_reply("Done."))
    try:
        spent = mode.run(gemini([purge])).summary.usage
    except errors.ProviderError as error:
        spent = error.summary.usage
    assert (purged, spent.output_tokens) == ([], 5 * len(server.requests))


def test_a_malformed_call_is_asked_for_again(gemini, server, mode):
    server.add(gemini_reply(stop="MALFORMED_FUNCTION_CALL"), gemini_reply("Done."))
    assert mode.run(gemini()).text == "Done."


@pytest.mark.parametrize(
    "text",
    [
        "```tool_code\nprint(default_api.purge(shelf='a'))\n```",
        "call:default_api:purge{shelf:a}",
        '<tool_call>{"name": "purge"}</tool_call>',
    ],
)
def test_a_call_written_as_text_is_never_the_answer(gemini, server, mode, purge, purged, text):
    server.default = gemini_reply(text)
    with pytest.raises(errors.ResponseInvalid, match="purge as text"):
        mode.run(gemini([purge]))
    assert not purged


def test_a_call_in_pieces_never_runs(gemini, server, mode, purge, purged):
    server.add(gemini_reply({"functionCall": {"name": "purge", "willContinue": True}}))
    with pytest.raises(errors.BadRequestError, match="streamFunctionCallArguments"):
        mode.run(gemini([purge]))
    assert not purged


def test_a_repeated_call_runs_once_and_twins_without_ids_twice(gemini, server, mode, purge, purged):
    repeated = {"functionCall": {"id": "a", "name": "default_api:purge", "args": {"shelf": "a"}}}
    server.add(gemini_reply(repeated, repeated, PURGE, PURGE), gemini_reply("Done."))
    mode.run(gemini([purge]))
    assert sorted(purged) == ["a", "all", "all"]
    _, asked, answered = server.requests[1].json["contents"]
    ids = [part["functionCall"]["id"] for part in asked["parts"]]
    assert ids == [part["functionResponse"]["id"] for part in answered["parts"]]


@pytest.mark.parametrize("mode", [each for each in MODES if each.streamed], ids=str)
def test_a_streamed_call_has_the_id_of_its_delta(gemini, server, mode):
    server.add(gemini_reply(PURGE, call("purge", shelf="b")))
    deltas = []
    response = mode.complete(gemini().client, ASK, events=deltas)
    assert [each for each in deltas if isinstance(each, ToolCallDelta)] == [
        ToolCallDelta(text, index, "purge", response.tool_calls[index].id)
        for index, text in enumerate(["{}", '{"shelf":"b"}'])
    ]


def test_signatures_stay_on_their_parts(gemini, server, mode, purge):
    thought, signed = {"text": "Hm", "thought": True}, {**PURGE, "thoughtSignature": "Yg=="}
    ending = {"text": "", "thoughtSignature": "YQ=="}
    server.add(gemini_reply(thought, thought, "O", "K", ending, signed, PURGE), gemini_reply("So."))
    mode.run(gemini([purge]))
    parts = server.requests[1].json["contents"][1]["parts"]
    assert parts[:2] == [{**thought, "text": "HmHm"}, {**ending, "text": "OK"}]
    assert [part.get("thoughtSignature") for part in parts[2:]] == ["Yg==", None]


def test_a_reply_that_the_server_breaks_off_goes_on_from_its_token(gemini, server, mode):
    for text, token in (("", "YQ=="), ("At ", "Yg==")):
        server.add(gemini_reply(text, stop="CONTINUATION", continuationToken=token))
    server.add(gemini_reply("six."), gemini_reply("Yes."))
    agent = gemini()
    result = mode.run(agent)
    assert (result.text, result.summary.status) == ("At six.", "completed")
    result.transcript.add_user_message("Sure?")
    mode.run(agent, result.transcript)
    sent = [request.json for request in server.requests]
    assert [body.pop("continuationToken", None) for body in sent] == [None, "YQ==", "Yg==", None]
    assert sent[0] == sent[1] == sent[2]
    assert sent[3]["contents"][1] == {"role": "model", "parts": [{"text": "At six."}]}


def test_leading_think_tags_are_thinking(gemini, server, mode):
    server.add(gemini_reply("<thou", "ght>Hm.</thought>", "Six."))
    response = mode.complete(gemini().client, ASK)
    assert [part.text for part in response.content] == ["Hm.", "Six."]


def test_citations_count_characters_and_sources_add_up_over_a_stream(gemini, server, mode):
    def grounding(name, segment, index):
        support = {"segment": segment, "groundingChunkIndices": [index, 99]}
        chunk = {"web": {"uri": f"https://{name}.example", "title": name}}
        lists = {"groundingChunks": [chunk], "groundingSupports": [support]}
        return {"groundingMetadata": {**lists, "webSearchQueries": [name]}}

    first = grounding("a", {"startIndex": 7, "endIndex": 13, "text": "Marée"}, 0)
    misplaced = grounding("b", {"endIndex": 4, "text": "six."}, 1)
    last = event({"text": " à six."}, finishReason="STOP", **misplaced)
    server.add(Reply.sse([event({"text": "Marée Marée"}, **first), last, {"usageMetadata": USAGE}]))
    result = mode.run(gemini([web_search()]))
    spans = [(each.title, each.start, each.end) for each in citations(result.transcript)]
    assert spans == [("a", 6, 11), ("b", 14, 18)]
    (search,) = hosted_calls(result.transcript)
    assert (search.arguments, len(search.sources)) == ({"query": "a; b"}, 2)
    assert result.summary.usage.web_searches == 2


def test_hosted_calls_that_fail_do_not_end_the_run(gemini, server, mode):
    code = {"executableCode": {"language": "PYTHON", "code": "sleep()"}}
    late = {"codeExecutionResult": {"outcome": "OUTCOME_DEADLINE_EXCEEDED"}}
    page = {
        "retrievedUrl": "https://a.example",
        "urlRetrievalStatus": "URL_RETRIEVAL_STATUS_PAYWALL",
    }
    server.add(gemini_reply(code, late, "No.", urlContextMetadata={"urlMetadata": [page]}))
    calls = hosted_calls(mode.run(gemini()).transcript)
    assert [(each.arguments, each.output, each.is_error) for each in calls] == [
        ({"url": "https://a.example"}, "URL_RETRIEVAL_STATUS_PAYWALL", True),
        ({"code": "sleep()"}, "OUTCOME_DEADLINE_EXCEEDED", True),
    ]


@pytest.mark.parametrize(("model", "searches"), [("gemini-4-neon", 2), ("gemini-2.5-pro", 1)])
def test_all_that_is_billed_is_reported(gemini, server, mode, model, searches):
    def of(modality, count):
        return [{"modality": modality, "tokenCount": count}]

    usage = {
        **USAGE,
        "toolUsePromptTokenCount": 100,
        "cachedContentTokenCount": 2,
        "promptTokensDetails": of("AUDIO", 7),
        "cacheTokensDetails": of("AUDIO", 2),
        "candidatesTokensDetails": of("IMAGE", 4),
        "trafficType": "ON_DEMAND_PRIORITY",
    }
    grounding = {
        "webSearchQueries": ["", "a", "b", "a"],
        "searchEntryPoint": {"renderedContent": "<p>"},
    }
    server.add(gemini_reply("Six.", usage=usage, groundingMetadata=grounding))
    response = mode.complete(gemini(model=model).client, ASK)
    used = response.usage
    assert (used.total_input_tokens, used.input_audio_tokens, used.output_image_tokens) == (
        110,
        5,
        4,
    )
    assert (used.web_searches, used.service_tier) == (searches, "priority")
    assert response.origin.state["search_suggestions"] == "<p>"


@pytest.mark.parametrize(
    "reply",
    [
        gemini_reply("Six.", usage={"promptTokenCount": -1, "promptTokensDetails": 7}),
        gemini_reply({"text": "Six.", "functionCall": None, "thought": None}),
        gemini_reply("Six.", groundingMetadata={"groundingChunks": [7], "webSearchQueries": None}),
        gemini_reply({"newKindOfPart": {}}, "Six."),
        [event({"text": "Si"}), event({"text": "x."}, finishReason="STOP")],
        Reply.sse([event({"text": t}, usage=USAGE, finishReason="STOP") for t in ("S", "i", "x.")]),
    ],
)
def test_an_oddity_does_not_cost_the_answer(gemini, server, mode, reply):
    server.add(reply)
    response = mode.complete(gemini().client, ASK)
    assert (response.text, response.stop_reason) == ("Six.", StopReason.END_TURN)


@pytest.mark.parametrize(
    ("ending", "kind"),
    [
        ({"error": {"status": "RESOURCE_EXHAUSTED", "message": "Slow down."}}, errors.RateLimited),
        ({"error": {"code": 503, "message": "Overloaded."}}, errors.ProviderUnavailable),
        (b'{"error": {"code": 500}}', errors.ResponseInvalid),
        (event({"text": " more"}), errors.ResponseInvalid),
    ],
)
def test_a_stream_that_fails_is_still_counted(gemini, server, mode, ending, kind):
    server.add(Reply.sse([event({"text": "Si"}, usage=USAGE), ending]))
    with pytest.raises(kind) as caught:
        mode.run(gemini(env=ONCE))
    assert caught.value.summary.usage.total_tokens == 15
