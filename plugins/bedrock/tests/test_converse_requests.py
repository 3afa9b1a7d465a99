"""What each family is sent. The fixture checks every request against the service model."""

import json

import pytest
from agentloop_bedrock.testing import converse_reply
from converse_rules import check_request
from pydantic import BaseModel

from agentloop import Transcript, tool
from agentloop.errors import ConfigurationError, OptionIgnored
from agentloop.testing import call
from agentloop.transcript import AudioPart, DocumentPart, ImagePart, ThinkingPart, VideoPart

CLAUDE, OLD_CLAUDE = "us.anthropic.claude-opus-5-6", "us.anthropic.claude-sonnet-4-5-20250929-v1:0"
NOVA, LLAMA = "us.amazon.nova-pro-v1:0", "us.meta.llama4-maverick-17b-instruct-v1:0"
QWEN, MISTRAL = "qwen.qwen3-32b-v1:0", "us.mistral.pixtral-large-2502-v1:0"
FAMILIES = [CLAUDE, OLD_CLAUDE, NOVA, LLAMA, QWEN, MISTRAL, "writer.palmyra-x5-v1:0"]
PNG = ImagePart.from_bytes(b"\x89PNG picture", "image/png")
PDF = DocumentPart.from_bytes(b"%PDF paper", "application/pdf", "r\u00e9sum\u00e9_v1.2  .pdf")
CSV = DocumentPart.from_bytes(b"a,b", "text/csv")
POINT = {"cachePoint": {"type": "default"}}


def look_up(item: str = "") -> object:
    """Find something."""
    return {"files": [PNG, PDF, PDF], "": " "}[item]


class Place(BaseModel):
    city: str
    note: str = ""


@pytest.fixture(autouse=True)
def answers(server):
    server.default = converse_reply('{"city": "Oslo"}')


def test_a_plain_prompt_sends_nothing_that_is_unset(on_bedrock, server):
    on_bedrock(system=" ").run("Hello")
    assert server.requests[0].json == {
        "inferenceConfig": {"maxTokens": 16_000},
        "messages": [{"role": "user", "content": [{"text": "Hello"}]}],
    }


@pytest.mark.parametrize("model", FAMILIES)
def test_files_and_failures_of_tools_reach_every_family(on_bedrock, server, mode, model):
    calls = call("look_up", item="files"), call("look_up"), call("look_up", item="unknown")
    server.add(converse_reply(*calls))
    mode.run(on_bedrock([look_up], model), [PDF])
    sent = server.requests[1].body.decode()
    assert (sent.count(PNG.data), sent.count(PDF.data)) == (1, 3)
    assert '"status":"error"' in sent or "The tool failed." in sent
    assert all(f'"resume v1 2 pdf{end}"' in sent for end in ("", " (2)", " (3)"))


@pytest.mark.parametrize("model", FAMILIES)
@pytest.mark.parametrize("reply", ["", ThinkingPart(text="Hm.")], ids=["empty", "thought"])
def test_a_prompt_after_results_and_an_empty_reply_is_taken(on_bedrock, server, model, reply):
    server.add(converse_reply(call("look_up")), converse_reply(reply))
    agent = on_bedrock([look_up], model)
    transcript = agent.run_result("Hello").transcript
    transcript.add_user_message(["And this?", CSV])
    agent.converse(transcript)
    assert {"text": "And this?"} in check_request(server.requests[-1])[-1][1]


@pytest.mark.parametrize("model", [CLAUDE, LLAMA])
@pytest.mark.parametrize("tools", [[], [look_up]], ids=["withdrawn", "forbidden"])
def test_a_history_of_calls_goes_on_where_none_may_be_made(on_bedrock, server, model, tools):
    server.add(converse_reply(call("look_up", item="files")))
    transcript = on_bedrock([look_up], model).run_result("Hello").transcript
    transcript.add_user_message("Sum up.")
    on_bedrock(tools, model, tool_choice="none").converse(transcript)
    sent = server.requests[-1]
    assert PNG.data.encode() in sent.body
    if tools and model == CLAUDE:
        assert sent.json["additionalModelRequestFields"] == {"tool_choice": {"type": "none"}}
    else:
        assert "toolConfig" not in sent.json
        assert b"[Used look_up" in sent.body


def cache_points(request):
    """The blocks before each cache point among the messages."""
    blocks = [block for message in request.json["messages"] for block in message["content"]]
    places = [place for place, block in enumerate(blocks) if "cachePoint" in block]
    return [[block for block in blocks[:place] if "cachePoint" not in block] for place in places]


def test_each_request_can_find_the_cache_entry_of_the_one_before(on_bedrock, server, mode):
    widths = (1, 7, 9, 10, 40, 40, 2)
    server.add(*(converse_reply("Hm.", *(call("look_up") for _ in range(n))) for n in widths))
    mode.run(on_bedrock([look_up], system="Be brief."))
    assert len(server.requests) == len(widths) + 1
    for before, after in zip(server.requests, server.requests[1:], strict=False):
        entry = cache_points(before)[-1]
        assert any(
            p[: len(entry)] == entry and len(p) < len(entry) + 20 for p in cache_points(after)
        )
        assert after.json["system"] == [{"text": "Be brief."}, POINT]


@pytest.mark.parametrize(
    ("model", "cache", "count"), [(CLAUDE, False, 0), (NOVA, None, 2), (LLAMA, None, 0)]
)
def test_cache_points_go_only_where_they_are_taken(on_bedrock, server, model, cache, count):
    on_bedrock([look_up], model, system="Be brief.", cache=cache).run("Hello")
    assert server.requests[0].body.count(b"cachePoint") == count


def test_a_lone_prompts_system_prompt_is_cached_from_its_second_use(on_bedrock, server):
    agent = on_bedrock(system="Be brief.")
    for prompt in ("One", "Two"):
        agent.run(prompt)
    assert [sent.body.count(b"cachePoint") for sent in server.requests] == [0, 1]
    assert server.requests[1].json["system"][-1] == POINT


def test_without_a_system_prompt_claudes_tools_get_the_shared_cache_point(on_bedrock, server):
    for model in (CLAUDE, NOVA):
        on_bedrock([look_up], model).run("Hello")
    assert [POINT in sent.json["toolConfig"]["tools"] for sent in server.requests] == [True, False]


def test_a_cache_point_has_its_lifetime_and_stands_before_a_text_document(on_bedrock, server):
    on_bedrock(cache=True, env={"BEDROCK_CACHE_TTL": "1h"}).run(["Read.", CSV])
    point = server.requests[0].json["messages"][0]["content"][1]
    assert point == {"cachePoint": {"type": "default", "ttl": "1h"}}


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (
            CLAUDE,
            {
                "thinking": {"type": "adaptive", "display": "summarized"},
                "output_config": {"effort": "high"},
            },
        ),
        (OLD_CLAUDE, {"thinking": {"type": "enabled", "budget_tokens": 8000}}),
        (QWEN, {"reasoning_config": "high"}),
        ("openai.gpt-oss-120b-1:0", {"reasoning_effort": "high"}),
        ("global.openai.gpt-6.2-sol", {"reasoning": {"effort": "high"}}),
        (
            "us.amazon.nova-2-lite-v1:0",
            {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "high"}},
        ),
    ],
)
def test_reasoning_is_asked_for_in_the_familys_words(on_bedrock, server, model, fields):
    on_bedrock(model=model, reasoning_effort="high").run("Hello")
    assert server.requests[0].json["additionalModelRequestFields"] == fields


@pytest.mark.parametrize("author", [OLD_CLAUDE, QWEN])
def test_older_claude_thinks_on_only_in_a_round_that_it_began(on_bedrock, server, recwarn, author):
    server.add(converse_reply(ThinkingPart(text="Hm."), call("look_up")))
    messages = on_bedrock([look_up], author).run_result("Hello").transcript.messages[:-1]
    agent = on_bedrock([look_up], OLD_CLAUDE, reasoning_effort="low")
    agent.converse(Transcript(messages=messages))
    assert (b"budget_tokens" in server.requests[-1].body) == (author == OLD_CLAUDE)
    assert [w.category for w in recwarn] == [OptionIgnored] * (author != OLD_CLAUDE)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (CLAUDE, {"temperature": 0.5}),
        (NOVA, {"temperature": 1.5}),
        (OLD_CLAUDE, {"temperature": 0.5, "reasoning_effort": "low"}),
        (OLD_CLAUDE, {"reasoning_effort": "low", "max_tokens": 1000}),
        (LLAMA, {"reasoning_effort": "low"}),
        (LLAMA, {"cache": True}),
    ],
)
def test_tuning_that_a_model_lacks_is_left_out_with_a_warning(on_bedrock, server, model, options):
    with pytest.warns(OptionIgnored, match=next(iter(options))):
        on_bedrock(model=model, **options).run("Hello")
    assert b"temperature" not in server.requests[0].body


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (CLAUDE, {"tool_choice": "required"}),
        (LLAMA, {"tool_choice": "required"}),
        (QWEN, {"stop_sequences": ("END",)}),
        (NOVA, {"extra_body": {"toolConfig": {"tools": []}}}),
    ],
)
def test_an_option_that_cannot_be_honoured_is_refused(on_bedrock, server, model, options):
    with pytest.raises(ConfigurationError, match=next(iter(options))):
        on_bedrock([look_up], model, **options).run("Hello")
    assert not server.requests


def test_a_guardrail_and_a_forced_call_stand_beside_the_tools(on_bedrock, server):
    guardrail = {"guardrailConfig": {"guardrailIdentifier": "abc1", "guardrailVersion": "2"}}
    on_bedrock([look_up], NOVA, tool_choice="required", extra_body=guardrail).run("Hello")
    sent = server.requests[0].json
    assert (sent["toolConfig"]["toolChoice"], len(sent["toolConfig"]["tools"])) == ({"any": {}}, 1)
    assert sent.items() >= guardrail.items()


@pytest.mark.parametrize(
    ("model", "tools", "native"),
    [(CLAUDE, [look_up], True), (QWEN, [], True), (QWEN, [look_up], False), (NOVA, [], False)],
)
def test_a_typed_answer_uses_the_schema_mode_or_the_prompt(
    on_bedrock, server, model, tools, native
):
    result = on_bedrock(tools, model).run_result("Hi", output_type=Place)
    assert result.output == Place(city="Oslo")
    sent = server.requests[0].json
    assert "city" in json.dumps(sent["outputConfig" if native else "system"])
    assert ("outputConfig" in sent) == native


@pytest.mark.parametrize(("model", "count"), [(CLAUDE, 20), (NOVA, 0)])
def test_only_as_many_tools_are_strict_as_the_model_takes(on_bedrock, server, model, count):
    on_bedrock([tool(look_up, name=f"t{n}", strict=True) for n in range(25)], model).run("Hello")
    assert server.requests[0].body.count(b'"strict"') == count


def test_video_and_audio_go_to_the_models_that_take_them(on_bedrock, server):
    video = VideoPart(url="s3://clips/a.webm")
    audio = AudioPart.from_bytes(b"RIFF\x24\0\0\0WAVEfmt ", "audio/wav")
    on_bedrock(model=NOVA).run([video])
    on_bedrock(model="mistral.voxtral-small-24b-2507").run([audio])
    assert [request.json["messages"][0]["content"] for request in server.requests] == [
        [{"video": {"format": "webm", "source": {"s3Location": {"uri": video.url}}}}],
        [{"audio": {"format": "wav", "source": {"bytes": audio.data}}}],
    ]
    for part in (video, audio, ImagePart(url="https://example.com/a.png")):
        with pytest.raises(ConfigurationError, match=part.type):
            on_bedrock().run([part])
