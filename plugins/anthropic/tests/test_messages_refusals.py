"""Nothing that we chose keeps failing: each refusal is understood, and remembered."""

import asyncio
import json
from datetime import UTC, datetime, timedelta
from threading import Barrier

import pytest
from agentloop_anthropic.failures import classify
from agentloop_anthropic.testing import CITED, CODE, SEARCH, messages_error, messages_reply
from pydantic import BaseModel
from scenes import add

from agentloop import Compaction, HostedTool, errors, tool
from agentloop.provider import ModelRequest, ToolSchema
from agentloop.transcript import Message, ThinkingPart, ToolCallPart

SANDBOX = HostedTool(kind="code_execution")
EXTRA = "Extra inputs are not permitted"


class Tide(BaseModel):
    hour: int


def refusing(rule, words, status=400, kind="invalid_request_error"):
    refusal, answer = messages_error(kind, words, status), messages_reply('{"hour": 6}')
    return lambda got: refusal(got) if rule(got.json) else answer(got)


def holding(text):
    return lambda body: text in json.dumps(body)


@pytest.mark.parametrize(
    ("words", "limit"),
    [
        ("max_tokens: 16000 > 8192, which is the maximum for claude-3-5-haiku-20241022", 8192),
        ("Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("invalid params, model does not support max tokens > 10,240 (2013)", 10_240),
        ("The maximum tokens you requested exceeds the model limit of 4096.", 4096),
        ("max_tokens is too large", 4096),
        ("input length and `max_tokens` exceed context limit: 90 + 16000 > 8192", 4096),
        ("maximum context length is 8192 tokens and your request has 5000 input tokens", 2048),
        ("max_tokens=16000 cannot be greater than max_model_len=max_total_tokens=4096", 2048),
    ],
)
def test_an_allowance_that_is_refused_is_lowered_once(server, claude, words, limit):
    server.default = refusing(lambda body: body["max_tokens"] > limit, words)
    agent = claude(model="other")
    agent.run("One"), agent.run("Two")
    assert [got.json["max_tokens"] for got in server.requests] == [16000, limit, limit]


def test_a_full_window_does_not_lower_the_allowance(server, claude):
    words = "input length and `max_tokens` exceed context limit: 195000 + 16000 > 200000"
    server.default = refusing(holding("Long"), words)
    agent = claude()
    with pytest.raises(errors.ContextLengthExceeded):
        agent.run("Long")
    agent.run("Short")
    assert [got.json["max_tokens"] for got in server.requests] == [16000, 16000]


@pytest.mark.parametrize(
    ("rule", "words", "kept"),
    [
        (holding("block_binding"), "invalid beta flag", "adaptive"),
        (holding("block_binding"), f"thinking.adaptive.block_binding: {EXTRA}", "adaptive"),
        (holding("adaptive"), "adaptive thinking is not supported on this model", "strict"),
        (lambda body: "cache_control" in body, f"cache_control: {EXTRA}", "cache_control"),
        (holding("cache_control"), "your request did not allow prompt caching", "strict"),
        (holding('"strict"'), f"tools.0.custom.strict: {EXTRA}", "json_schema"),
        (holding('"strict"'), "The compiled grammar is too large.", "json_schema"),
        (holding("json_schema"), f"output_config.format: {EXTRA}", "strict"),
        (holding("json_schema"), "Schema is too complex for compilation.", "hour"),
    ],
)
def test_a_feature_that_is_refused_is_given_up_alone(server, claude, mode, rule, words, kept):
    server.default = refusing(rule, words)
    agent = claude([tool(add, strict=True)])
    assert mode.run(agent, output_type=Tide).output.hour == 6
    refusals = len(server.requests) - 1
    mode.run(agent, output_type=Tide)
    assert len(server.requests) == refusals + 2
    assert holding(kept)(server.requests[-1].json)
    assert holding("hour")(server.requests[-1].json)


def test_runs_that_meet_one_refusal_together_learn_it_once(server, claude):
    together = Barrier(3)

    def rule(body):
        return "cache_control" in body and together.wait(10) >= 0

    async def three(agent):
        await asyncio.gather(*(agent.arun("Go") for _ in range(3)))

    server.default = refusing(rule, f"cache_control: {EXTRA}")
    asyncio.run(three(claude([add])))
    assert [holding("cache_control")(got.json) for got in server.requests] == [True] * 6


@pytest.mark.parametrize(
    ("model", "options", "field", "words"),
    [
        ("claude-next", {"reasoning_effort": "max"}, "effort", f"output_config.effort: {EXTRA}"),
        ("alias", {"temperature": 0.5}, "temperature", "`temperature` is deprecated here."),
    ],
)
def test_tuning_that_is_refused_is_left_out(server, claude, model, options, field, words):
    server.default = refusing(holding(field), words)
    with pytest.warns(errors.OptionIgnored, match=field):
        claude(model=model, **options).run("Go")
    assert len(server.requests) == 2


def test_a_schema_is_fitted_and_then_made_plainer(server, claude):
    labels = {"type": "object", "patternProperties": {"^x": {}}}
    schema = {"properties": {"filter[id]": labels}, "anyOf": [{"required": ["filter[id]"]}]}
    words = "tools.0.custom.input_schema: JSON schema is invalid."
    server.default = refusing(holding('"patternProperties":'), words)
    tools = [ToolSchema(name="find", parameters=schema)]
    claude().client.complete(ModelRequest(messages=[Message.from_prompt("Go")], tools=tools))
    first, _ = (got.json["tools"][0]["input_schema"] for got in server.requests)
    assert (list(first["properties"]), "anyOf" in first) == (["filter_id"], False)


def test_any_other_refusal_is_raised_at_once(server, claude):
    server.default = refusing(bool, "metadata.user_id: too long")
    with pytest.raises(errors.BadRequestError):
        claude([add]).run("Go")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    "words",
    [
        "messages.1.content.0: Invalid `signature` in `thinking` block",
        "messages.1.content.0: The block is bound to a different conversation.",
        "messages.1.content.1: Invalid `encrypted_content` in `search_result` block",
        "messages.1.content.3: Could not find search result for citation index.",
        f"messages.1.content.3.text.novel: {EXTRA}",
    ],
)
def test_a_turn_that_is_refused_is_rebuilt_in_that_conversation_only(server, claude, words):
    def after(thought):
        server.add(messages_reply(ThinkingPart(text=thought), *SEARCH, CITED))
        transcript = agent.run_result("Go").transcript
        transcript.add_user_message("Sure?")
        agent.converse(transcript)
        return json.dumps(server.requests[-1].json["messages"])

    server.default = refusing(holding("Stale"), words)
    agent = claude([HostedTool(kind="web_search")])
    rebuilt = after("Stale")
    assert ("At six." in rebuilt, "signature" in rebuilt) == (True, False)
    assert "signature" in after("Fresh")


@pytest.mark.parametrize(
    ("refusal", "failures", "named"),
    [
        (None, 0, ["box"]),
        (messages_error("not_found_error", "Container not found.", 404), 1, ["box", None]),
        (messages_error("api_error", "Internal server error", 500), 1, ["box", "box"]),
        (messages_error("api_error", "Internal server error", 500), 2, ["box", "box", None]),
        (messages_error("overloaded_error", "Overloaded", 529), 2, ["box"] * 3),
    ],
)
def test_a_sleeping_container_is_named_until_it_is_lost(server, claude, refusal, failures, named):
    expiry = (datetime.now(UTC) - timedelta(days=3)).isoformat()
    server.add(messages_reply(*CODE, "Saved.", container={"id": "box", "expires_at": expiry}))
    server.add(*[refusal] * failures, messages_reply("Done."))
    agent = claude([SANDBOX])
    transcript = agent.run_result("Save it").transcript
    transcript.add_user_message("Read it")
    agent.converse(transcript)
    assert [got.json.get("container") for got in server.requests[1:]] == named


def failure(message="No.", kind="invalid_request_error", **more):
    return {"type": "error", "error": {"type": kind, "message": message, **more}}


@pytest.mark.parametrize("status", [400, 500, None])
@pytest.mark.parametrize(
    "words",
    [
        "Input is too long for requested model.",
        "invalid params, context window exceeds limit (2013)",
        "Your request exceeded model token limit: 8192 (requested: 9000)",
        "This model's maximum prompt length is 8192 but the request contains 9000 tokens.",
        "prompt too long; exceeded max context length by 100 tokens",
        "Range of input length should be [1, 30720]",
    ],
)
def test_an_overflow_is_known_in_each_servers_words(words, status):
    assert type(classify(failure(words, "api_error"), status)) is errors.ContextLengthExceeded


@pytest.mark.parametrize(
    ("body", "status", "kind"),
    [
        ("<html>Too large</html>", 413, errors.ContextLengthExceeded),
        (failure("prompt is too long for your plan"), 429, errors.RateLimited),
        (failure("Insufficient Balance"), 402, errors.InsufficientCredits),
        (failure(code=429), None, errors.RateLimited),
        (failure(details={"error_code": "request_body_timeout"}), 400, errors.ProviderTimeout),
        ({"message": "The model failed."}, 424, errors.ProviderUnavailable),
    ],
)
def test_a_code_or_status_outranks_a_general_type(body, status, kind):
    assert type(classify(body, status)) is kind


def test_a_reply_that_fills_the_window_is_compacted(server, claude, mode):
    def read():
        """Read a page."""
        return "word " * 2000

    calls = [messages_reply(ToolCallPart(id=f"t{n}", tool_name="read")) for n in range(3)]
    full = messages_reply("It say", finish="model_context_window_exceeded")
    server.add(*calls, full, messages_reply("Done."))
    result = mode.run(claude([read], hooks=[Compaction()]))
    assert result.text == "Done."
    assert len(server.requests[4].body) < len(server.requests[3].body)


def test_a_reply_that_fills_the_window_reports_its_usage(server, claude):
    server.add(messages_reply("It say", finish="model_context_window_exceeded"))
    with pytest.raises(errors.ContextLengthExceeded) as caught:
        claude().run("Go")
    assert caught.value.usage.output_tokens == 5
