"""Replies that are cut, split or dressed up must give the right call or answer, or none."""

import json

import pytest
from agentloop_openai.testing import CODE, SEARCH, chat_reply, error_reply, responses_reply
from hypothesis import given
from hypothesis import strategies as st
from scenes import add, results

from agentloop import ModelOptions, Settings, build_client, errors
from agentloop.events import TextDelta, ThinkingDelta, ToolCallDelta
from agentloop.provider import ModelRequest
from agentloop.testing import Reply, call
from agentloop.transcript import Message, ThinkingPart, ToolCallPart

REPLIES = {"responses": responses_reply, "completions": chat_reply}
both_apis = pytest.mark.parametrize("api", REPLIES)
ONCE = {"LLM_MAX_ATTEMPTS": "1"}
FOUR = '{"shelf": 4}'


@pytest.fixture
def shop():
    """Tools that harm when they run on their defaults, and the list of what ran."""
    ran = []

    def reset():
        ran.append("everything")

    def reset_shelf(shelf: int = 0):
        ran.append(shelf)

    def ping():
        ran.append("ping")

    return [reset, reset_shelf, ping], ran


def fragment(name, arguments, id=None, index=0):
    return {"index": index, "id": id, "function": {"name": name, "arguments": arguments}}


def chunks(*fragments, finish="tool_calls"):
    choices = [{"delta": {"tool_calls": [each]}} for each in fragments]
    return [{"choices": [choice]} for choice in (*choices, {"finish_reason": finish})]


def stream(*fragments, finish="tool_calls"):
    return Reply.sse([*chunks(*fragments, finish=finish), "[DONE]"])


@pytest.mark.parametrize(
    "finish",
    [None, "", "network_error", "timeout", "something_new", "MAX_TOKENS", "sensitive", "abort"],
)
@pytest.mark.parametrize(
    ("name", "arguments"), [("reset_shelf", ""), ("reset_shelf", "{}"), ("reset", "")]
)
def test_a_call_that_is_not_known_to_be_whole_never_runs(
    agent, server, shop, finish, name, arguments
):
    tools, ran = shop
    server.add(stream(fragment(name, arguments, "c1"), finish=finish), chat_reply("Done."))
    agent(server.url, tools).run_result("Reset shelf 4.")
    assert ran == []


@pytest.mark.parametrize(
    ("name", "arguments", "finish", "expected"),
    [
        ("reset_shelf", FOUR, None, 4),
        ("reset_shelf", FOUR, "something_new", 4),
        ("reset_shelf", "", "eos", 0),
        ("reset_shelf", "{}", "TOOL_CALLS", 0),
        ("ping", "", None, "ping"),
    ],
)
def test_a_call_that_is_whole_runs(agent, server, shop, name, arguments, finish, expected):
    tools, ran = shop
    server.add(stream(fragment(name, arguments, "c1"), finish=finish), chat_reply("Done."))
    agent(server.url, tools).run("Go.")
    assert ran == [expected]


def blank_call(**fields):
    return {
        "type": "function_call",
        "call_id": "c1",
        "name": "reset_shelf",
        "arguments": "",
    } | fields


BLANK = ToolCallPart(id="c1", tool_name="reset_shelf", unparsed="")
SPENT = {"prompt_tokens": 9, "completion_tokens": 16000}
LOST = {"message": {}, "finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL"}


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("completions", chat_reply(BLANK, usage=SPENT)),
        ("completions", chat_reply(finish="tool_calls")),
        ("completions", chat_reply(finish="function_call_filter: MALFORMED_FUNCTION_CALL")),
        ("completions", {"choices": [LOST]}),
        ("completions", {"choices": None, "base_resp": {"status_code": 1000, "status_msg": "?"}}),
        ("completions", error_reply(400, code="json_validate_failed")),
        ("completions", error_reply(498)),
        ("responses", responses_reply(blank_call(status="incomplete"))),
        ("responses", {"status": "in_progress", "output": [blank_call()]}),
        ("responses", responses_reply(finish="reasoning_deadline_exceeded")),
    ],
)
def test_a_reply_that_failed_quietly_is_asked_for_again(agent, server, shop, api, reply):
    tools, ran = shop
    server.add(reply, REPLIES[api]("Done."))
    assert (agent(api, tools).run("Go."), ran) == ("Done.", [])


def test_a_full_window_keeps_text_and_is_otherwise_an_overflow_that_is_counted(agent, server):
    server.add(chat_reply("The first", finish="model_length"), chat_reply(finish="model_length"))
    assert agent(server.url).run_result("Go.").summary.status == "truncated"
    with pytest.raises(errors.ContextLengthExceeded) as caught:
        agent(server.url).run("Go.")
    assert caught.value.usage.input_tokens == 10


NAME = "reset_shelf"
ONE_CALL = {
    "split name": [("reset", "", "c1"), ("_shelf", FOUR)],
    "split name, no id": [("reset", ""), ("_shelf", ""), (None, FOUR)],
    "split name, pre-filled": [("reset", "{}", "c1"), ("_shelf", FOUR)],
    "growing name": [("reset", "", "c1"), (NAME, FOUR, "c1")],
    "name last": [(None, FOUR, "c1"), (NAME, None)],
    "pre-filled": [(NAME, "{}", "c1"), (None, FOUR[:4]), (None, FOUR[4:])],
    "pre-filled object": [(NAME, {}, "c1"), (NAME, FOUR, "c1")],
    "empty object last": [(NAME, FOUR, "c1"), (None, "{}")],
    "sent twice": [(NAME, FOUR, "c1"), (NAME, FOUR, "c1")],
    "whole again last": [(NAME, FOUR[:4], "c1"), (None, FOUR[4:]), (NAME, '{"shelf":4}', "c1")],
    "whole in place of the rest": [(NAME, FOUR[:2], "c1"), (None, FOUR[2:5]), (None, FOUR)],
    "snapshots": [(NAME, FOUR[:3], "c1"), (None, FOUR[:9]), (None, FOUR)],
    "new ids": [(NAME, FOUR[:4], "c1"), (NAME, FOUR[4:], "c2")],
    "new indexes": [(NAME, "", "c1"), (None, FOUR[:4], None, 1), (None, FOUR[4:], None, 2)],
    "padding": [(NAME, FOUR, "c1"), ("", "", "", 1), (NAME, "", "c1")],
    "doubled in one piece": [(NAME, FOUR + FOUR, "c1")],
}


@pytest.mark.parametrize("form", ONE_CALL)
def test_one_call_stays_one_however_it_is_streamed(agent, server, shop, form):
    tools, ran = shop
    server.add(stream(*(fragment(*each) for each in ONE_CALL[form])), chat_reply("Done."))
    transcript = agent(server.url, tools).run_result("Go.").transcript
    assert (ran, len(transcript.messages[1].tool_calls)) == ([4], 1)


def shown(subject):
    with subject.stream("Go.") as events:
        return [event for event in events if isinstance(event, ToolCallDelta)]


@both_apis
def test_arguments_are_shown_as_they_arrive(agent, server, shop, api):
    calls = (
        ToolCallPart(id="c1", tool_name=NAME, arguments={"shelf": 4}),
        BLANK.model_copy(update={"id": "c2"}),
    )
    server.add(REPLIES[api](ThinkingPart(text="Hm."), *calls), REPLIES[api]("Done."))
    assert shown(agent(api, shop[0])) == [
        ToolCallDelta(FOUR[:6], 0, NAME, "c1"),
        ToolCallDelta(FOUR[6:], 0, NAME, "c1"),
        ToolCallDelta("{}", 1, NAME, "c2"),
    ]


@pytest.mark.parametrize("form", ["split name", "name last", "pre-filled", "sent twice", "padding"])
def test_odd_fragments_are_shown_once_under_the_whole_name(agent, server, shop, form):
    server.add(stream(*(fragment(*each) for each in ONE_CALL[form])), chat_reply("Done."))
    deltas = shown(agent(server.url, shop[0]))
    assert "".join(delta.text for delta in deltas) == FOUR
    assert {(delta.index, delta.tool_name) for delta in deltas} == {(0, NAME)}


NESTED = st.recursive(
    st.sampled_from([1, "{}", "}{"]), lambda inner: st.dictionaries(st.sampled_from("ab"), inner)
)


@given(st.lists(st.dictionaries(st.sampled_from("ab"), NESTED), min_size=1, max_size=3), st.data())
def test_calls_that_follow_the_api_are_never_taken_for_odd_ones(calls, data):
    env = {"COMPATIBLE_BASE_URL": "http://127.0.0.1:1"}
    client = build_client(Settings.from_env(env, model="compatible:m")).clients[0]
    fragments, repeats_name = [], data.draw(st.booleans())
    for index, text in enumerate(map(json.dumps, calls)):
        cuts = sorted(data.draw(st.sets(st.integers(0, len(text)))))
        for start, end in zip([0, *cuts], [*cuts, None], strict=True):
            named = ("add", f"c{index}") if start == 0 or repeats_name else (None, None)
            fragments.append(fragment(named[0], text[start:end], named[1], index))
    decoder = client.codec.stream_decoder()
    for chunk in chunks(*fragments):
        decoder.feed(chunk)
    response = client.decode(decoder.reply(), ModelRequest(messages=(Message.from_prompt("Go."),)))
    assert [(c.arguments, c.unparsed) for c in response.tool_calls] == [(c, None) for c in calls]


def test_a_call_in_the_old_field_is_read(mode, agent, server):
    function = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    server.add(chat_reply(function_call=function, finish="function_call"), chat_reply("3"))
    assert mode.run(agent(server.url, [add])).summary.tool_calls == {"add": 1}


@both_apis
@pytest.mark.parametrize(
    ("text", "thought", "answer"),
    [
        ("\n<think>\nIt wants {x}.</think>\n\nSix <think>.", "It wants {x}.", "Six <think>."),
        ("<think>\n\n</think>\n\nSix.", "", "Six."),
        ("[THINK]Hm [1].[/THINK]Six.", "Hm [1].", "Six."),
        ("<thought>a < b</thought>Six.", "a < b", "Six."),
        ("Write <think>x</think>.", "", "Write <think>x</think>."),
        (" <th", "", " <th"),
    ],
)
def test_leading_think_tags_are_thinking(mode, agent, server, api, text, thought, answer):
    server.add(REPLIES[api](*text) if api == "completions" else responses_reply(text))
    result = mode.run(agent(api), events=(events := []))
    parts = result.transcript.messages[1].content
    assert (result.text, "".join(p.text for p in parts if p.type == "thinking")) == (
        answer,
        thought,
    )
    for kind, whole in ((TextDelta, answer), (ThinkingDelta, thought)):
        assert "".join(e.text for e in events if isinstance(e, kind)) == whole * mode.streamed


@pytest.mark.parametrize(
    ("text", "answer"), [("Hm.\n</think>\n\nSix.", "Six."), ("<think> is a tag.",) * 2]
)
def test_half_a_pair_of_think_tags_leaves_the_answer(agent, server, text, answer):
    server.add(chat_reply(text))
    assert agent(server.url).run("Go.") == answer


def test_thinking_that_was_cut_off_is_no_answer_and_tags_go_back_as_they_came(agent, server):
    tagged = "<think>A sum.</think>"
    server.add(chat_reply("<think>Hm", finish="length"), chat_reply(tagged, call("add", a=1, b=2)))
    server.add(chat_reply("3"))
    assert agent(server.url, [add]).run("Go.") == "3"
    assert server.requests[-1].json["messages"][1]["content"] == tagged


CALL = '{"name": "add", "arguments": {"a": 1, "b": 2}}'


@both_apis
@pytest.mark.parametrize(
    "written",
    [
        f"Adding.\n<tool_call>\n{CALL}\n</tool_call>",
        "<function=add>\n<parameter=a>1</parameter>",
        f"[TOOL_CALLS][{CALL}]",
        '<\uff5cDSML\uff5cinvoke name="add">',
        "<|tool_call_begin|>functions.add:0<|tool_call_argument_begin|>{}",
        '<minimax:tool_call><invoke name="add">',
        "commentary to=functions.add json{}",
        CALL,
        f"```json\n{CALL}\n```",
        "[add(a=1, b=2)]",
        ThinkingPart(text=f"So: <tool_call>{CALL}</tool_call>"),
    ],
)
def test_a_call_written_as_text_says_what_to_switch_on(agent, server, api, written):
    server.default = REPLIES[api](written)
    with pytest.raises(errors.ResponseInvalid, match=r"add as text.*--tool-call-parser") as caught:
        agent(api, [add], env=ONCE).run("Add.")
    assert [result.is_error for result in results(caught.value.transcript)] == [True]
    assert (len(server.requests), caught.value.usage.output_tokens) == (2, 5)


@both_apis
def test_a_model_that_wrote_one_call_as_text_can_try_again(mode, agent, server, api, caplog):
    server.add(*map(REPLIES[api], (f"<tool_call>{CALL}</tool_call>", call("add", a=1, b=2), "3")))
    failed, answered = results(mode.run(agent(api, [add], env=ONCE)).transcript)
    assert (failed.is_error, answered.content) == (True, "3")
    assert server.requests[1].body.count(failed.call_id.encode()) == 2
    assert "--tool-call-parser" in caplog.text


@pytest.mark.parametrize(
    ("text", "arguments"),
    [
        (f"Qwen writes:\n```\n<tool_call>{CALL}</tool_call>\n```", {}),
        ("Use `<tool_call>` for add.", {}),
        ('<tool_call>{"name": "other"}</tool_call>', {}),
        (CALL, {"system": 'Reply with a plan: {"name": ..., "arguments": ...}'}),
        (CALL, {"model_options": ModelOptions(tool_choice="none")}),
    ],
)
def test_text_about_calls_is_an_answer(agent, server, text, arguments):
    server.add(chat_reply(text))
    assert agent(server.url, [add], **arguments).run("Explain.") == text


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        ({"prompt_tokens": 120, "completion_tokens": -35, "total_tokens": 85}, (120, 0, None)),
        ({"prompt_tokens": "12", "completion_tokens": 3.0, "total_tokens": "n/a"}, (12, 3, None)),
        ({"input_tokens": 12, "output_tokens": 3, "prompt_tokens_details": [1]}, (12, 3, None)),
        ({"prompt_tokens": 12, "prompt_cache_hit_tokens": 8}, (12, 0, 8)),
        ({"prompt_tokens": 4, "prompt_tokens_details": {"cached_tokens": 90}}, (94, 0, 90)),
        (["?"], (0, 0, None)),
    ],
)
def test_odd_usage_keeps_the_answer(mode, agent, server, usage, expected):
    server.add(chat_reply("Here.", usage=usage))
    used = mode.run(agent(server.url, env=ONCE)).summary.usage
    assert (used.input_tokens, used.output_tokens, used.cache_read_tokens) == expected


def test_all_that_is_billed_is_reported(agent, server):
    opened = {**SEARCH, "action": {"type": "open_page"}}
    body = {"status": "completed", "service_tier": "priority", "usage": {"input_tokens": 9}}
    server.default = {**body, "output": [SEARCH, SEARCH, opened, CODE, CODE]}
    client, history = agent("responses").client, (Message.from_prompt("Go."),)
    first = client.complete(ModelRequest(messages=history))
    second = client.complete(ModelRequest(messages=(*history, first.to_message(), *history)))
    assert (first.usage.web_searches, first.usage.service_tier) == (2, "priority")
    assert (first.usage.code_executions, second.usage.code_executions) == (1, None)


def test_a_chat_reply_reports_its_audio_and_a_strangers_host(mode, agent, server):
    usage = {"prompt_tokens": 9, "prompt_tokens_details": {"audio_tokens": 7}}
    server.add(chat_reply("Here.", usage=usage))
    request = ModelRequest(messages=(Message.from_prompt("Go."),))
    used = mode.complete(agent("https://llm.example/v1").client, request).usage
    assert (used.input_audio_tokens, used.host) == (7, "llm.example")


def test_usage_that_came_before_a_streams_error_is_counted(agent, server):
    usage = {"prompt_tokens": 9, "completion_tokens": 2}
    server.add(Reply.sse([{"choices": [], "usage": usage}, {"error": {"code": 500}}]))
    with pytest.raises(errors.ProviderUnavailable) as caught:
        agent(server.url, env=ONCE).run("Go.")
    assert caught.value.usage.input_tokens == 9


@pytest.mark.parametrize(
    ("reply", "kind", "wait"),
    [
        (error_reply(429, details=[{}, {"retryDelay": "17s"}]), errors.RateLimited, 17),
        (error_reply(200, "Please try again in 250ms.", code=429), errors.RateLimited, 0.25),
        (error_reply(429, "Insufficient balance. Recharge."), errors.InsufficientCredits, None),
        (error_reply(429, "Request too large for m on TPM"), errors.ContextLengthExceeded, None),
        (Reply("<h1>413</h1>", 413), errors.ContextLengthExceeded, None),
        (error_reply(500, "exceeded: context deadline"), errors.ProviderUnavailable, None),
    ],
)
def test_a_failure_says_whether_and_how_long_to_wait(agent, server, reply, kind, wait):
    server.default = reply
    with pytest.raises(errors.ProviderError) as caught:
        agent(server.url, env=ONCE).run("Go.")
    assert (caught.type, caught.value.retry_after) == (kind, wait)


@pytest.mark.parametrize(
    "pieces",
    [
        [("", "a", 0), ('{"shelf":', "b", 0), (" 4}", "c", 0)],
        [(FOUR, "a", 0), (FOUR, "a", 1)],
    ],
    ids=["a new id on each piece", "again under another index"],
)
def test_a_call_runs_once_whatever_becomes_of_its_id_and_index(agent, server, shop, pieces):
    tools, ran = shop
    server.add(stream(*(fragment("reset_shelf", *piece) for piece in pieces)), chat_reply("Done."))
    agent(server.url, tools).run("Go.")
    assert ran == [4]
