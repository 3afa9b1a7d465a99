import subprocess
import sys

import pytest

from agentloop import Agent, Compaction, Deny, Fallback, Transcript, hookimpl, tool
from agentloop.errors import ConfigurationError, ContextLengthExceeded, ProviderUnavailable
from agentloop.provider import ToolSchema
from agentloop.testing import MODES, FakeClient, call
from agentloop.tools import best_matches


@tool(defer=True)
def get_weather(city: str) -> str:
    """Tell the forecast."""
    return "rain"


@tool(defer=True)
def cancel_order(order_id: str) -> str:
    """Stop an order before it ships."""
    return "cancelled"


def clock() -> str:
    return "noon"


TOOLS = [get_weather, cancel_order, clock]


def search(query):
    return call("search_tools", query=query)


def shown(client):
    return [[each.name for each in request.tools] for request in client.requests]


def results(transcript):
    return [result for message in transcript.messages for result in message.tool_results]


@pytest.mark.parametrize("mode", MODES)
def test_a_tool_is_sent_once_it_is_found_and_behind_those_found_before(mode):
    client = FakeClient(
        search("cancelling orders"), search("forecasts"), call("get_weather", city="Oslo"), "Wet."
    )
    result = mode.run(Agent(TOOLS, client=client), "Go.")
    always = ["clock", "search_tools"]
    both = [*always, "cancel_order", "get_weather"]
    assert shown(client) == [always, [*always, "cancel_order"], both, both]
    assert results(result.transcript)[-1].content == "rain"


def test_a_tool_does_not_run_before_the_model_has_seen_it():
    client = FakeClient([search("weather"), call("get_weather", city="Oslo")], "Oh.")
    refused = results(Agent(TOOLS, client=client).run_result("Go.").transcript)[1]
    assert refused.is_error
    assert "search_tools" in refused.content
    assert "cancel_order" not in refused.content


def test_what_was_found_survives_saving_and_compaction_but_not_a_fork_before_it():
    first = FakeClient(search("weather"), "Found. " * 900)
    saved = Agent(TOOLS, client=first).run_result("Go.").transcript.model_dump_json()
    transcript = Transcript.model_validate_json(saved)
    transcript.add_user_message("And Oslo?")
    later = FakeClient(ContextLengthExceeded("Long."), call("get_weather", city="Oslo"), "Wet.")
    Agent(TOOLS, client=later, hooks=[Compaction()]).converse(transcript)
    assert not any(message.found_tools for message in later.requests[-1].messages)
    assert results(transcript)[-1].content == "rain"
    forked = FakeClient("No.")
    Agent(TOOLS, client=forked).converse(transcript.fork(transcript.messages[0].id))
    assert shown(forked) == [["clock", "search_tools"]]


def test_each_client_behind_a_wrapper_gets_only_what_was_found():
    first, second = FakeClient(ProviderUnavailable("Down.")), FakeClient("Hello.")
    Agent(TOOLS, client=Fallback(first, second)).run("Go.")
    assert shown(first) == shown(second) == [["clock", "search_tools"]]


class Hide:
    @hookimpl
    def prepare_request(self, request):
        tools = tuple(each for each in request.tools if each.name != "cancel_order")
        return request.model_copy(update={"tools": tools})


@pytest.mark.parametrize("by_hook", [False, True])
def test_a_tool_that_is_off_or_hidden_is_not_found_named_or_run(by_hook):
    cancel = cancel_order if by_hook else tool(cancel_order, enabled=lambda deps: False)
    client = FakeClient(search("stop order"), call("cancel_order", order_id="7"), "No.")
    agent = Agent([get_weather, cancel], client=client, hooks=[Hide()] if by_hook else [])
    searched, called = results(agent.run_result("Go.").transcript)
    assert searched.content.startswith("No tool matches.")
    assert called.is_error
    assert shown(client) == [["search_tools"]] * 3


def test_there_is_no_search_while_every_deferred_tool_is_off():
    client = FakeClient("Hello.")
    Agent([clock, tool(cancel_order, enabled=lambda deps: False)], client=client).run("Go.")
    assert shown(client) == [["clock"]]


def test_guards_judge_the_search_and_the_found_tool():
    class Guard:
        @hookimpl
        def before_tool(self, call):
            return Deny("No.") if call.tool_name == "cancel_order" else None

        @hookimpl
        def after_tool(self, result):
            if "get_weather" in result.found_tools:
                return Deny("No.")
            return result.model_copy(update={"content": "[gone]"})

    client = FakeClient(
        [search("weather"), search("order")], call("cancel_order", order_id="7"), "No."
    )
    result = Agent(TOOLS, client=client, hooks=[Guard()]).run_result("Go.")
    assert shown(client)[-1] == ["clock", "search_tools", "cancel_order"]
    assert "denied" in results(result.transcript)[-1].content


def test_a_tool_of_the_same_name_as_the_search_is_refused():
    with pytest.raises(ConfigurationError, match="Two tools are named search_tools"):
        Agent([get_weather, tool(clock, name="search_tools")], client=FakeClient())


CATALOGUE = [
    ToolSchema(name="listPullRequests", description="On GitHub.", parameters={}),
    ToolSchema(name="t1", description="查询城市的天气", parameters={}),
    ToolSchema(name="t2", description="Prévisions météo", parameters={}),
    ToolSchema(name="t3", parameters={"properties": {"unit": {"enum": ["kelvin", 3]}}}),
    ToolSchema(name="_", parameters={"properties": {"description": True, "enum": {}}}),
]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("pull request", ("listPullRequests",)),
        ("github", ("listPullRequests",)),
        ("北京天气", ("t1",)),
        ("meteo", ("t2",)),
        ("Kelvin", ("t3",)),
        ("_", ("_",)),
        ('" OR * NEAR(name: \0 \ud800', ()),
        ("", ()),
        pytest.param(" ".join(f"w{n}" for n in range(50_000)), (), id="long"),
    ],
)
def test_any_query_is_taken_as_words(query, found):
    assert best_matches(query, CATALOGUE) == found


def test_the_ranking_is_loaded_by_the_first_search():
    program = (
        "import sys; from agentloop import Agent, tool; from agentloop.testing import FakeClient\n"
        "Agent([tool(lambda: 1, name='one', defer=True)], client=FakeClient('Hi.')).run('Hi.')\n"
        "assert not {'sqlite3', 'jsonschema'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_an_agent_with_deferred_tools_can_be_replaced():
    rare = tool(lambda: "found", name="rare", description="Seldom needed.", defer=True)
    client = FakeClient("Done.")
    Agent([rare], client=client).replace(system="Be brief.").run("Go.")
    assert [each.name for each in client.requests[0].tools] == ["search_tools"]
