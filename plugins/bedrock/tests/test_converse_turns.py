"""Odd replies, refusals that teach, and prices."""

import pytest
from agentloop_bedrock.testing import USAGE, converse_reply, event_stream, hosted_blocks
from pydantic import BaseModel

from agentloop import HostedTool, errors
from agentloop.testing import Reply, call
from agentloop.transcript import Citation, DocumentPart, ImagePart, ThinkingPart

CLAUDE, NOVA = "global.anthropic.claude-sonnet-5-6", "us.amazon.nova-2-lite-v1:0"
LLAMA = "us.meta.llama4-maverick-17b-instruct-v1:0"
ARN = "arn:aws:bedrock:us-west-2:123456789012:application-inference-profile/a1b2c3d4e5f6"
START = {"toolUse": {"toolUseId": "t1", "name": "purge"}}
OPENED = {"contentBlockStart": {"contentBlockIndex": 0, "start": START}}
CLOSED = {"contentBlockStop": {"contentBlockIndex": 0}}


class Empty(BaseModel):
    note: str = ""


@pytest.fixture
def purged():
    return []


@pytest.fixture
def purge(purged):
    def purge(shelf: str = "all") -> object:
        """Empty a shelf."""
        purged.append(shelf)
        return ImagePart.from_bytes(b"\x89PNG picture", "image/png") if shelf == "art" else "Done."

    return purge


def fragment(text):
    return {"contentBlockDelta": {"contentBlockIndex": 0, "delta": {"toolUse": {"input": text}}}}


def stopped(reason):
    return {"messageStop": {"stopReason": reason}}, {"metadata": {"usage": USAGE}}


@pytest.mark.parametrize(
    ("events", "shelves"),
    [
        ([OPENED, fragment(""), CLOSED, *stopped("tool_use")], ["all"]),
        ([OPENED, fragment("{}"), fragment('{"shelf": "a"}'), CLOSED, *stopped("tool_use")], ["a"]),
        ([OPENED, fragment('{"shelf"'), OPENED, fragment(':"a"}'), *stopped("end_turn")], ["a"]),
        ([OPENED, *stopped("tool_use")], []),
        ([OPENED, CLOSED, *stopped("network_error")], []),
        ([OPENED, CLOSED, *stopped("max_tokens")], []),
        ([OPENED, CLOSED, *stopped("malformed_tool_use")], []),
        ([OPENED, fragment('{"shelf": "a'), CLOSED, *stopped("tool_use")], []),
        ([OPENED, CLOSED, {"modelStreamErrorException": {"message": "Lost."}}], []),
        ([OPENED, CLOSED], []),
        ([OPENED, CLOSED, stopped("tool_use")[0]], []),
    ],
)
def test_a_call_runs_only_if_it_is_whole(on_bedrock, server, purge, purged, events, shelves):
    server.add(event_stream(*events), converse_reply("Fine."))
    assert (on_bedrock([purge]).run("Go."), purged) == ("Fine.", shelves)


def test_a_frame_with_a_wrong_checksum_is_retried(on_bedrock, server, mode):
    damaged = event_stream(*stopped("end_turn"))
    damaged = damaged.in_pieces([piece.replace(b"end", b"END") for piece in damaged.pieces()])
    server.add(damaged, converse_reply("Fine."))
    assert mode.run(on_bedrock()).summary.provider_retries == 1


def test_a_guardrail_ends_the_run_with_its_message(on_bedrock, server, mode, purge, purged):
    server.add(converse_reply("Not allowed.", call("purge"), finish="guardrail_intervened"))
    result = mode.run(on_bedrock([purge]))
    assert (result.text, result.summary.status, purged) == ("Not allowed.", "refused", [])


def test_a_call_written_as_text_is_no_answer(on_bedrock, server, purge, purged):
    text = '{"type": "function", "name": "purge", "parameters": {}}'
    server.add(converse_reply(text), converse_reply("Fine."))
    assert (on_bedrock([purge], LLAMA).run("Go."), purged) == ("Fine.", [])


def test_a_turn_with_blank_text_and_an_illegal_id_can_be_sent_back(on_bedrock, server, mode, purge):
    odd = call("purge").model_copy(update={"id": "call 1|" + "x" * 70})
    server.add(
        converse_reply("\n\n", odd), converse_reply("\n", call("purge")), converse_reply("Hi")
    )
    assert mode.run(on_bedrock([purge])).text == "Hi"


def test_novas_tools_and_citations_are_read_and_replayed(on_bedrock, server, mode):
    code = hosted_blocks(
        "nova_code_interpreter",
        {"snippet": "1/0"},
        {"json": {"stdOut": "", "stdErr": "No.", "exitCode": 1}},
    )
    cited = {
        "citationsContent": {"citations": [{"location": {"web": {"url": "https://a.example"}}}]}
    }
    server.add(converse_reply(*code, "At six.", cited), converse_reply("Yes."))
    agent = on_bedrock([HostedTool(kind="code_execution")], NOVA)
    transcript = mode.run(agent).transcript
    ran, text = transcript.messages[-1].content
    assert (ran.arguments, ran.output, ran.is_error) == ({"code": "1/0"}, "No.", True)
    assert text.citations == (Citation(url="https://a.example"),)
    transcript.add_user_message("Sure?")
    mode.run(agent, transcript)
    assert server.requests[1].json["messages"][1]["content"] == [*code, {"text": "At six."}]


@pytest.mark.filterwarnings("ignore::agentloop.errors.OptionIgnored")
@pytest.mark.parametrize(
    ("model", "options", "blamed", "message"),
    [
        (ARN, {}, b"16000", "The maximum tokens you requested exceeds the model limit of 4096."),
        (ARN, {}, b"16000", "Malformed input request: #/max_gen_len: too large"),
        (ARN, {"system": "Hi"}, b'"system"', "This model doesn't support system messages."),
        (
            ARN,
            {"temperature": 1},
            b"temperature",
            "This model doesn't support the temperature field",
        ),
        (CLAUDE, {}, b"cachePoint", "#/messages/0: extraneous key [cachePoint] is not permitted"),
        (CLAUDE, {"env": {"BEDROCK_CACHE_TTL": "1h"}}, b"ttl", "cache_control.ttl: Extra inputs"),
        (CLAUDE, {"reasoning_effort": "max"}, b"effort", "output_config.effort: unsupported value"),
        (CLAUDE, {}, b"outputConfig", "The compiled grammar is too large."),
        (CLAUDE, {}, b"signature", "The thinking block is bound to a different conversation."),
        (LLAMA, {}, b"reasoningContent", "This model doesn't support the reasoningContent field."),
        (
            LLAMA,
            {},
            b'"},{"toolUse"',
            "Conversation blocks and tool use blocks cannot be provided in the same turn.",
        ),
        (NOVA, {}, b'"}}}]}}', "This model doesn't support the toolResult.content.image field."),
    ],
)
def test_a_refusal_of_our_choice_is_learned_once(
    on_bedrock, server, mode, purge, model, options, blamed, message
):
    def answer(request):
        if blamed in request.body:
            refusals.append(request)
            return Reply({"message": message}, 400)
        if b"toolResult" not in request.body:
            return converse_reply(ThinkingPart(text="Hm."), "On it.", call("purge", shelf="art"))(
                request
            )
        return converse_reply("{}")(request)

    refusals, server.default = [], answer
    assert mode.run(on_bedrock([purge], model, **options), output_type=Empty).output == Empty()
    assert len(refusals) == 1


def test_the_status_of_a_refusal_is_not_taken_for_a_limit(on_bedrock, server):
    refusal = Reply({"message": "Malformed input request: #/max_gen_len: too large"}, 400)
    server.add(refusal, refusal, converse_reply("Hi"))
    on_bedrock([], ARN).run("Hello")
    limits = [sent.json["inferenceConfig"]["maxTokens"] for sent in server.requests]
    assert limits == [16_000, 4096, 2048]


def test_a_model_that_streams_no_tools_is_asked_plainly(on_bedrock, server, mode, purge):
    refusal = Reply({"message": "This model doesn't support tool use in streaming mode."}, 400)
    server.default = lambda r: refusal if r.path.endswith("-stream") else converse_reply("Hi")(r)
    mode.run(on_bedrock([purge], LLAMA), events=(events := []))
    assert [event.text for event in events if hasattr(event, "text")] == ["Hi"] * mode.streamed


def test_a_refusal_that_is_not_ours_is_raised_at_once(on_bedrock, server):
    server.default = Reply({"message": "Guardrail not found."}, 400, {"x-amzn-requestid": "r1"})
    with pytest.raises(errors.BadRequestError, match="Guardrail not found") as caught:
        on_bedrock().run("Hello")
    assert (caught.value.request_id, len(server.requests)) == ("r1", 1)


def test_a_count_that_makes_no_sense_never_costs_the_reply(on_bedrock, server, mode):
    server.add(
        converse_reply("Hi", usage={"inputTokens": -1, "outputTokens": 5, "cacheDetails": 7})
    )
    assert mode.run(on_bedrock()).summary.usage.total_tokens == 5


def test_a_reply_is_priced_by_its_model_and_all_that_it_reports(on_bedrock, server, mode):
    def cost(model, env=None, usage=None, **fields):
        written = {**USAGE, "cacheWriteInputTokens": 1000, **(usage or {})}
        server.add(converse_reply("Hi", usage=written, **fields))
        agent = on_bedrock(model=model, env=env, hooks=["prices"])
        return mode.run(agent).summary.estimated_cost_usd

    usual = cost(
        CLAUDE, performanceConfig={"latency": "optimized"}, serviceTier={"type": "default"}
    )
    assert usual == cost(ARN, {"BEDROCK_BASE_MODEL": CLAUDE}) > 0
    assert usual == cost(ARN, trace={"promptRouter": {"invokedModelId": CLAUDE}})
    assert usual < cost(CLAUDE, usage={"cacheDetails": [{"ttl": "1h", "inputTokens": 1000}]})
    assert usual < cost(CLAUDE.replace("global", "eu"))
    assert cost(ARN) is None


def test_more_documents_than_bedrock_takes_cost_one_refusal(on_bedrock, server):
    def fetch() -> DocumentPart:
        """Fetch the next report."""
        return DocumentPart.from_bytes(b"%PDF report", "application/pdf")

    def answer(request):
        if request.body.count(b'"document"') > 5:
            refused.append(server.requests.pop())
            return Reply({"message": "You can't include more than 5 documents in a request."}, 400)
        return converse_reply(call("fetch") if len(server.requests) < 10 else "Read.")(request)

    refused, server.default = [], answer
    assert (on_bedrock([fetch], max_iterations=20).run("Read them."), len(refused)) == ("Read.", 1)
