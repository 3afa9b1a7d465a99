"""Odd replies and streams, and how each turn goes back to the server."""

import pytest
from agentloop_openai.testing import CODE, SEARCH, chat_reply, error_reply, responses_reply
from pydantic import BaseModel
from scenes import add, results

from agentloop import Transcript, errors
from agentloop.events import DeltasDiscarded
from agentloop.testing import Reply, call
from agentloop.transcript import (
    Citation,
    HostedToolPart,
    Message,
    Source,
    ThinkingPart,
    ToolCallPart,
    ToolResultPart,
)

REPLIES = {"responses": responses_reply, "completions": chat_reply}
both_apis = pytest.mark.parametrize("api", REPLIES)

ADD = ToolCallPart(id="c1", tool_name="add", arguments={"a": 1, "b": 2})
THOUGHT = ThinkingPart(text="A sum.")
ONE, TWO = '{"a": 1, "b": 2}', '{"a": 3, "b": 4}'


def history(server):
    body = server.requests[-1].json
    return body.get("input") or body["messages"]


def stream(*deltas, ending=("[DONE]",)):
    return Reply.sse([*({"choices": [{"delta": delta}]} for delta in deltas), *ending])


def fragment(arguments, name=None, **fields):
    return {"tool_calls": [{**fields, "function": {"name": name, "arguments": arguments}}]}


@pytest.mark.parametrize(
    "deltas",
    [
        [fragment(ONE, "add", id="a1", index=0), fragment(TWO, "add", id="b2", index=0)],
        [fragment(ONE, "add", id="a1"), fragment(TWO, "add", id="b2")],
        [fragment(ONE, "add", id=""), fragment(TWO, "add", id="")],
        [fragment(ONE, "add", id="a1", index=0), fragment(TWO, "add", id="a1", index=1)],
        [fragment({"a": 1, "b": 2}, "add", index=0), fragment({"a": 3, "b": 4}, "add", index=1)],
        [
            fragment(ONE[:5], "add", id="a1", index=0),
            fragment(TWO[:5], "add", id="b2", index=1),
            fragment(ONE[5:], index=0),
            fragment(TWO[5:], "add", id="b2", index=1),
        ],
        [
            fragment("", "add", id="a1", index=0),
            fragment("", "add", id="b2", index=0),
            fragment(ONE, id="a1", index=0),
            fragment(TWO, id="b2", index=0),
        ],
    ],
    ids=["one index", "no index", "no id", "one id", "objects", "interleaved", "by id"],
)
def test_two_streamed_calls_stay_two(mode, agent, server, deltas):
    server.add(stream(*deltas), chat_reply("Done."))
    transcript = mode.run(agent(server.url, [add])).transcript
    assert [result.content for result in results(transcript)] == ["3", "7"]


def test_an_end_marker_alone_ends_a_stream_but_a_close_does_not(mode, agent, server):
    texts = {"content": "He"}, {"content": "re."}
    server.add(stream(*texts, ending=()), Reply.sse(["[DONE]"]), stream(*texts))
    result = mode.run(agent(server.url))
    assert (result.text, len(server.requests)) == ("Here.", 3)


def test_half_a_call_is_discarded_when_its_stream_drops(mode, agent, server):
    half = stream({"content": "Adding."}, fragment(ONE[:5], "add", id="a1", index=0), ending=())
    server.add(half, chat_reply(ADD), chat_reply("Done."))
    result = mode.run(agent(server.url, [add]), events=(events := []))
    assert [each.content for each in results(result.transcript)] == ["3"]
    assert (DeltasDiscarded() in events) == mode.streamed


@pytest.mark.parametrize("finishes", [("tool_calls", "length"), ("length", "stop")])
def test_a_length_stop_in_any_chunk_keeps_the_call_from_running(mode, agent, server, finishes):
    ending = [{"choices": [{"finish_reason": finish}]} for finish in finishes]
    server.add(stream(fragment("", "add", id="a1", index=0), ending=ending), chat_reply("Done."))
    assert not results(mode.run(agent(server.url, [add])).transcript)


QUOTA = {"code": "insufficient_quota", "message": "Spent."}


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("responses", Reply.sse([{"type": "error", **QUOTA}])),
        ("responses", Reply.sse([{"type": "response.failed", "response": {"error": QUOTA}}])),
        ("responses", Reply({"status": "failed", "error": QUOTA, "output": []})),
        ("completions", Reply({"choices": [{"message": {"content": "He"}, "error": QUOTA}]})),
        ("completions", Reply.sse([{"choices": [], "x_groq": {"error": QUOTA}}])),
        ("completions", Reply.sse([{"choices": [{"finish_reason": "stop"}]}, {"error": QUOTA}])),
    ],
)
def test_an_error_inside_a_200_is_classified(mode, agent, server, api, reply):
    server.add(reply)
    with pytest.raises(errors.InsufficientCredits, match="Spent") as caught:
        mode.run(agent(api))
    assert caught.value.request_sent


def test_encrypted_reasoning_goes_back_with_the_item_after_it(mode, agent, server):
    server.add(responses_reply(THOUGHT, ADD, THOUGHT), responses_reply("3"))
    mode.run(agent("responses", [add]))
    _, reasoning, asked, answered = history(server)
    assert (reasoning["encrypted_content"], asked["id"]) == ("sealed", "fc_1")
    assert answered == {"type": "function_call_output", "call_id": "c1", "output": "3"}


def test_reasoning_that_only_the_server_could_look_up_is_left_out(mode, agent, server):
    stored = {"type": "reasoning", "id": "rs_0", "summary": []}
    server.add(responses_reply(stored, ADD), responses_reply("3"))
    mode.run(agent("responses", [add]))
    assert [item.get("type") for item in history(server)[1:2]] == ["function_call"]
    assert "id" not in history(server)[1]


@both_apis
def test_reasoning_goes_to_no_other_model(agent, server, api):
    server.add(REPLIES[api](THOUGHT, "3"), REPLIES[api]("4"))
    transcript = agent(api).run_result("Add.").transcript
    transcript.add_user_message("Again.")
    agent(api, model="another").converse(transcript)
    kind = {"type": "message"} if api == "responses" else {}
    assert history(server)[1:-1] == [{**kind, "role": "assistant", "content": "3"}]


@pytest.mark.parametrize("name", ["reasoning", "reasoning_content"])
def test_reasoning_goes_back_under_the_servers_own_name(mode, agent, server, name):
    server.add(chat_reply(ADD, **{name: "A sum."}), chat_reply("3"))
    transcript = mode.run(agent(server.url, [add])).transcript
    assert transcript.messages[1].content[0] == THOUGHT
    assert history(server)[1].keys() == {"role", name, "tool_calls"}
    assert history(server)[1][name] == "A sum."


def test_a_long_foreign_id_is_shortened_alike_on_call_and_result(agent, server):
    transcript, foreign = Transcript(), ADD.model_copy(update={"id": "x" * 55})
    transcript.add_user_message("Add.")
    transcript.apply(Message(role="assistant", content=(foreign,)))
    transcript.apply(ToolResultPart(call_id=foreign.id, tool_name="add", content="3"))
    server.add(chat_reply("3"))
    agent("completions").converse(transcript)
    _, asked, answered = history(server)
    assert asked["tool_calls"][0]["id"] == answered["tool_call_id"]
    assert len(answered["tool_call_id"]) <= 40


@both_apis
@pytest.mark.parametrize("pieces", [(), (THOUGHT,)])
def test_an_empty_turn_completes_and_is_never_replayed(mode, agent, server, api, pieces):
    server.add(REPLIES[api](ADD), REPLIES[api](*pieces), REPLIES[api]("Yes."))
    result = mode.run(agent(api, [add]))
    assert (result.text, result.summary.status, len(server.requests)) == ("", "completed", 2)
    before = history(server)
    result.transcript.add_user_message("Well?")
    mode.run(agent(api, [add]), result.transcript)
    assert history(server) == [*before, {"role": "user", "content": "Well?"}]


@both_apis
def test_an_empty_refusal_is_counted_and_not_retried(mode, agent, server, api):
    server.add(REPLIES[api](finish="content_filter"))
    summary = mode.run(agent(api)).summary
    assert (summary.status, summary.usage.input_tokens, len(server.requests)) == ("refused", 10, 1)


CUT = ToolCallPart(id="c0", tool_name="add", unparsed='{"a": 1')


@pytest.mark.parametrize(
    ("api", "reply"),
    [
        ("responses", responses_reply(THOUGHT, finish="max_output_tokens")),
        ("responses", responses_reply(CUT, usage={"input_tokens": 10, "output_tokens": 100})),
        ("completions", chat_reply(THOUGHT, finish="length")),
        ("completions", chat_reply(CUT, finish="length")),
    ],
)
def test_a_spent_allowance_runs_nothing_and_is_doubled(mode, agent, server, api, reply):
    server.add(reply, REPLIES[api]("3"))
    transcript = mode.run(agent(api, [add], max_tokens=100)).transcript
    assert [message.text for message in transcript.messages] == ["Hello", "3"]
    assert 200 in server.requests[1].json.values()


def test_a_malformed_call_is_replayed_in_a_form_that_responses_accepts(mode, agent, server):
    odd = {"type": "function_call", "call_id": "", "name": "add<|x|>", "arguments": "{oops"}
    server.add(responses_reply(odd), responses_reply("Sorry."))
    mode.run(agent("responses", [add]))
    _, asked, answered = history(server)
    assert (asked["name"], asked["arguments"]) == ("add__x__", "{}")
    assert asked["call_id"] == answered["call_id"] != ""


def message(text, annotations=(), **fields):
    content = [{"type": "output_text", "text": text, "annotations": list(annotations)}]
    return {"type": "message", "role": "assistant", "content": content, **fields}


def test_hosted_calls_and_citations_take_the_portable_form(mode, agent, server):
    page = {"url": "https://example.com/", "title": "Tides"}
    cited = message("At six.", [{"type": "url_citation", "start_index": 0, "end_index": 6, **page}])
    opened = {**SEARCH, "status": "failed", "action": {"type": "open_page", "url": page["url"]}}
    server.add(responses_reply(SEARCH, opened, CODE, cited))
    *hosted, text = mode.run(agent("responses")).transcript.messages[1].content
    search = {"kind": "web_search", "id": "ws_1", "sources": (Source(url=page["url"]),)}
    assert hosted == [
        HostedToolPart(**search, arguments={"query": "tides"}),
        HostedToolPart(**search, arguments={"url": page["url"]}, is_error=True),
        HostedToolPart(
            kind="code_execution", id="ci_1", arguments={"code": "print(6)"}, output="6\n"
        ),
    ]
    assert text.citations == (Citation(**page, start=0, end=6),)


def test_commentary_does_not_spoil_a_typed_answer(mode, agent, server):
    class Tide(BaseModel):
        hour: int

    remark = message("I will search.", phase="commentary")
    server.add(responses_reply(remark, SEARCH, message('{"hour": 6}', phase="final_answer")))
    assert mode.run(agent("responses"), output_type=Tide).output == Tide(hour=6)


def test_a_call_that_groq_found_malformed_is_asked_for_again(agent, server):
    failed = error_reply(400, code="tool_use_failed", type="invalid_request_error")
    server.add(failed, chat_reply(call("add", a=1, b=2)), chat_reply("3"))
    assert agent(server.url, [add]).run("Add.") == "3"
