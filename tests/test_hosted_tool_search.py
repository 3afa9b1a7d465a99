"""Deferred tools on the APIs that search them, and a request's start under every other feature."""

import json
from contextlib import ExitStack
from itertools import pairwise

import pytest
from agentloop_anthropic.testing import messages_error, messages_reply
from agentloop_openai.testing import chat_reply, error_reply, responses_reply
from scenes import add, results

from agentloop import Agent, Allow, Compaction, Transcript, hookimpl, tool
from agentloop.testing import Recorder, Replay, call
from agentloop.transcript import TextPart


@tool(defer=True, enabled=lambda deps: deps != "guest")
def get_weather(city: str) -> str:
    """Tell the forecast."""
    return "rain"


@tool(defer=True)
def cancel_order(order_id: str) -> str:
    """Stop an order."""
    return "cancelled"


class Claude:
    model, history, reply = "anthropic:claude-sonnet-5-6", "messages", staticmethod(messages_reply)
    search_type, call = "tool_search_tool_bm25_20251119", staticmethod(call)
    refusal = staticmethod(messages_error("invalid_request_error", "defer_loading: No.", 400))

    @staticmethod
    def search(name):
        found = [{"type": "tool_reference", "tool_name": name}]
        result = {"type": "tool_search_tool_search_result", "tool_references": found}
        use = {"id": "srv1", "name": "tool_search_tool_bm25", "input": {"query": name}}
        return [
            {"type": "server_tool_use", **use},
            {"type": "tool_search_tool_result", "tool_use_id": "srv1", "content": result},
        ]


class Gpt:
    model, history, reply = "openai:gpt-6.2-sol", "input", staticmethod(responses_reply)
    search_type = "tool_search"
    refusal = staticmethod(error_reply(400, "Tool 'tool_search' is not supported."))

    @staticmethod
    def search(name):
        found = [{"type": "function", "name": name, "parameters": {}, "defer_loading": True}]
        both = {"call_id": None, "execution": "server", "status": "completed"}
        return [
            {"type": "tool_search_call", "id": "ts1", "arguments": {"paths": [name]}, **both},
            {"type": "tool_search_output", "id": "tso1", "tools": found, **both},
        ]

    @staticmethod
    def call(name, **arguments):
        names = {"name": name, "namespace": name, "call_id": call(name).id}
        return {"type": "function_call", "arguments": json.dumps(arguments), **names}


class Chat:
    model, history, reply = "compatible:any", "messages", staticmethod(chat_reply)


both_apis = pytest.mark.parametrize("api", [Claude, Gpt])


@pytest.fixture
def agent(server):
    def make(api, tools=(add, get_weather, cancel_order), **arguments):
        prefix = api.model.partition(":")[0].upper()
        env = {f"{prefix}_API_KEY": "key", f"{prefix}_BASE_URL": server.url}
        env["OPENAI_API"] = "responses"
        return opened.enter_context(Agent.from_env(env, tools, model=api.model, **arguments))

    with ExitStack() as opened:
        yield make


def declared(request):
    """For each tool, whether it is deferred."""
    tools = [each.get("function", each) for each in request.json["tools"]]
    return {
        each["type"] if "search" in each.get("type", "") else each["name"]: "defer_loading" in each
        for each in tools
    }


def after_a_search(server, agent, api):
    weather = api.call("get_weather", city="Oslo")
    server.add(api.reply(*api.search("get_weather"), weather), api.reply("Wet. " * 400))
    saved = agent(api).run_result("Go.").transcript.model_dump_json()
    transcript = Transcript.model_validate_json(saved)
    transcript.add_user_message("Again.")
    return transcript


def assert_no_trace_of_the_search(request, api):
    history = json.dumps(request.json[api.history])
    assert "tool_reference" not in history
    assert '"tool_search' not in history
    assert "namespace" not in history


@both_apis
def test_a_tool_runs_in_the_reply_that_found_it_and_the_tools_stay_the_same(
    server, agent, api, mode
):
    calls = api.call("get_weather", city="Oslo"), api.call("cancel_order", order_id="7")
    server.add(api.reply(*api.search("get_weather"), *calls), api.reply("Wet."))
    found, unfound = results(mode.run(agent(api)).transcript)
    assert (found.content, unfound.is_error) == ("rain", True)
    first, second = server.requests
    expected = {"add": False, "get_weather": True, "cancel_order": True, api.search_type: False}
    assert declared(first) == expected
    assert first.json["tools"] == second.json["tools"]
    assert json.dumps(api.search("get_weather"))[1:-1] in json.dumps(second.json[api.history])


@pytest.mark.parametrize(("first", "then"), [(Claude, Gpt), (Gpt, Claude), (Claude, Chat)])
def test_another_provider_gets_a_found_tool_in_full(server, agent, first, then):
    transcript = after_a_search(server, agent, first)
    server.add(then.reply(call("get_weather", city="Rome")), then.reply("Wet."))
    agent(then).converse(transcript)
    assert declared(server.requests[-1])["get_weather"] is False
    assert declared(server.requests[-1]).get("cancel_order", True)
    assert_no_trace_of_the_search(server.requests[-1], then)
    assert results(transcript)[-1].content == "rain"


def test_a_tool_that_is_sent_in_full_runs_though_no_search_found_it(server, agent):
    cancel = call("cancel_order", order_id="7")
    server.add(Claude.reply(*Claude.search("get_weather"), cancel), Claude.reply("I cannot."))
    transcript = agent(Claude).run_result("Go.").transcript
    transcript.add_user_message("Again.")
    server.add(Gpt.reply(call("cancel_order", order_id="7")), Gpt.reply("Done."))
    agent(Gpt).converse(transcript)
    assert declared(server.requests[2])["cancel_order"] is False
    assert [each.is_error for each in results(transcript)] == [True, False]


@both_apis
def test_our_search_is_not_named_or_run_where_the_provider_searches(server, agent, api, mode):
    calls = api.call("get_weather", city="Oslo"), call("search_tools", query="weather")
    server.add(api.reply(*calls), api.reply("I cannot."))
    unfound, searched = results(mode.run(agent(api)).transcript)
    assert unfound.content.endswith("The tools are: add. A tool search can find more.")
    assert searched.is_error


def test_a_replay_refuses_the_search_that_was_not_offered(server, agent, tmp_path):
    server.add(Claude.reply(call("search_tools", query="weather")), Claude.reply("I cannot."))
    live, path = agent(Claude), tmp_path / "calls.json"
    with Recorder(live.client, path) as recorder:
        live.replace(client=recorder).run("Go.")
    assert results(live.replace(client=Replay(path)).run_result("Go.").transcript)[0].is_error


@both_apis
def test_a_compaction_that_drops_the_search_has_the_tool_sent_in_full(server, agent, api):
    transcript = after_a_search(server, agent, api)
    server.add(api.reply("Still wet."))
    agent(api, hooks=[Compaction(300)]).converse(transcript)
    assert declared(server.requests[-1])["get_weather"] is False
    assert_no_trace_of_the_search(server.requests[-1], api)


@both_apis
def test_history_refers_to_no_tool_that_has_been_switched_off(server, agent, api):
    transcript = after_a_search(server, agent, api)
    server.add(api.reply(api.call("get_weather", city="Rome")), api.reply("I cannot."))
    agent(api, deps="guest").converse(transcript)
    assert "get_weather" not in declared(server.requests[-1])
    assert_no_trace_of_the_search(server.requests[-1], api)
    assert results(transcript)[-1].is_error


@both_apis
def test_our_search_stands_in_where_the_providers_is_refused(server, agent, api):
    transcript = after_a_search(server, agent, api)
    server.add(api.refusal, api.reply(call("search_tools", query="order")), api.reply("Found."))
    agent(api).converse(transcript)
    names = ["add", "search_tools", "get_weather", "cancel_order"]
    assert list(declared(server.requests[-1]).items()) == [(name, False) for name in names]
    assert_no_trace_of_the_search(server.requests[-1], api)


def test_claude_may_finish_a_search_in_its_next_reply(server, agent):
    use, result = Claude.search("get_weather")
    server.add(messages_reply(call("add", a=1, b=2), use))
    server.add(messages_reply(result, call("get_weather", city="Oslo")), messages_reply("Wet."))
    assert results(agent(Claude).run_result("Go.").transcript)[-1].content == "rain"
    assert use in server.requests[1].json["messages"][1]["content"]
    assert server.requests[0].json["tools"] == server.requests[2].json["tools"]


class Guards:
    @hookimpl
    def before_prompt(self, message):
        return message.model_copy(update={"content": (TextPart(text=message.text.upper()),)})

    @hookimpl
    def after_response(self, response):
        if response.text:
            content = (TextPart(text="[gone]"), *response.tool_calls)
            return response.model_copy(update={"content": content})

    @hookimpl
    def before_tool(self, call):
        return Allow(arguments={"a": 5, "b": 5}) if call.tool_name == "add" else None

    @hookimpl
    def after_tool(self, result):
        return result.model_copy(update={"content": f"<{result.content}>"})


def unmarked(value):
    if isinstance(value, dict):
        return {name: unmarked(each) for name, each in value.items() if name != "cache_control"}
    return [*map(unmarked, value)] if isinstance(value, list) else value


@pytest.mark.parametrize("api", [Claude, Gpt, Chat])
def test_each_request_extends_the_last_under_steering_guards_and_new_servers(server, agent, api):
    def steer() -> None:
        stream.send("Hurry.")

    transcript = Transcript()
    for turn in range(3):
        if turn == 1 and api is not Chat:
            server.add(api.reply(*api.search("get_weather"), api.call("get_weather", city="Oslo")))
        server.add(api.reply("Well.", call("add", a=1, b=2), call("steer")), api.reply("Done."))
        transcript = Transcript.model_validate_json(transcript.model_dump_json())
        transcript.add_user_message("Go on.")
        on_new_server = agent(api, [add, steer, get_weather], system="Be brief.", hooks=[Guards()])
        with on_new_server.stream(transcript) as stream:
            list(stream)
    assert not server.replies
    assert server.requests[-1].body.count(b"HURRY.") == 3
    for earlier, later in pairwise(unmarked(request.json) for request in server.requests):
        history = earlier.pop(api.history)
        assert later[api.history][: len(history)] == history
        assert earlier == {name: later[name] for name in later if name != api.history}
