import pytest
from agentloop_openai.testing import USAGE, chat_reply, error_reply
from scenes import add

from agentloop import Agent, errors
from agentloop.provider import HostedTool, ModelOptions
from agentloop.testing import Reply, call
from agentloop.transcript import Citation, HostedToolPart, Source

CLAUDE = "anthropic/claude-sonnet-5.6"


@pytest.fixture
def run(mode, server):
    def run(tools=(), model=CLAUDE, system=None, **options):
        env = {"OPENROUTER_BASE_URL": server.url, "OPENROUTER_API_KEY": "key"}
        env |= {"OPENROUTER_MODEL": model, "LLM_RETRY_WAIT_SECONDS": "0.001"}
        options = ModelOptions(**options)
        with Agent.from_env(env, tools, system=system, model_options=options) as agent:
            return mode.run(agent)

    return run


def test_streamed_reasoning_details_go_back_whole_and_in_order(run, server):
    text = {"type": "reasoning.text", "index": 0, "format": "anthropic-claude-v1"}
    sealed = [{"type": "reasoning.encrypted", "index": 0, "data": data} for data in "xy"]
    pieces = [{**text, "text": "A ", "signature": ""}, {**text, "text": "sum."}]
    pieces += [{**text, "signature": "s1"}, {**text, "text": "More.", "signature": "s2"}, *sealed]
    function = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    deltas = [{"reasoning_details": [piece]} for piece in pieces]
    deltas.append({"tool_calls": [{"index": 0, "id": "c1", "function": function}]})
    events = [{"choices": [{"delta": delta}]} for delta in deltas]
    server.add(Reply.sse([b": OPENROUTER PROCESSING\n\n", *events, "[DONE]"]), chat_reply("3"))
    assert run([add]).transcript.messages[1].content[0].text == "A sum.More."
    assert server.requests[1].json["messages"][1]["reasoning_details"] == [
        {**text, "text": "A sum.", "signature": "s1"},
        {**text, "text": "More.", "signature": "s2"},
        *sealed,
    ]


def test_the_cache_marker_moves_to_the_end_of_a_claude_conversation(run, server):
    server.add(chat_reply(call("add", a=1, b=2)), chat_reply("3"))
    run([add], system="Be brief.")
    marked = [
        ["cache_control" in str(m) for m in each.json["messages"]] for each in server.requests
    ]
    assert marked == [[True, True], [True, False, False, True]]


@pytest.mark.parametrize(
    ("model", "tools", "cache", "marked"),
    [
        (CLAUDE, [], None, False),
        (CLAUDE, [add], False, False),
        ("google/gemini", [add], None, False),
        ("google/gemini", [], True, True),
    ],
)
def test_markers_are_sent_only_where_they_pay_or_are_asked_for(
    run, server, model, tools, cache, marked
):
    server.add(chat_reply("Here."))
    run(tools, model, cache=cache)
    assert (b"cache_control" in server.requests[0].body) == marked


def test_routing_options_join_the_demand_for_hosts_that_obey(run, server):
    server.add(chat_reply("Here."))
    run(stop_sequences=["END"], reasoning_effort="low", extra_body={"provider": {"sort": "price"}})
    body = server.requests[0].json
    assert body["provider"] == {"require_parameters": True, "sort": "price"}
    assert (body["reasoning"], "reasoning_effort" in body) == ({"effort": "low"}, False)


def test_hosted_tools_are_translated_and_their_sources_kept(run, server):
    page = {"url": "https://example.com/", "title": "Tides"}
    cited = {"url_citation": {**page, "content": "At 6.", "start_index": 0, "end_index": 0}}
    usage = {**USAGE, "server_tool_use": {"web_search_requests": 1}}
    server.add(chat_reply("At six.", annotations=[cited], usage=usage))
    blocked = {"blocked_domains": ["a.example"]}
    search = HostedTool(kind="web_search", options={**blocked, "location": {"city": "Oslo"}})
    result = run([search, HostedTool(kind="web_fetch", options=blocked)])
    place = {"type": "approximate", "city": "Oslo"}
    assert server.requests[0].json["tools"] == [
        {
            "type": "openrouter:web_search",
            "parameters": {"excluded_domains": ["a.example"], "user_location": place},
        },
        {"type": "openrouter:web_fetch", "parameters": blocked},
    ]
    searched, text = result.transcript.messages[1].content
    assert searched == HostedToolPart(kind="web_search", sources=(Source(**page),))
    assert text.citations == (Citation(**page, quote="At 6."),)


def test_an_unknown_hosted_option_is_refused(run):
    with pytest.raises(errors.ConfigurationError, match="location"):
        run([HostedTool(kind="web_fetch", options={"location": {}})])


def test_an_error_gives_the_upstream_words_and_obeys_advice_not_to_retry(run, server):
    metadata = {"provider_name": "Acme", "raw": "Retired."}
    server.add(error_reply(200, code=503, metadata=metadata, availability={"retryable": False}))
    with pytest.raises(errors.ProviderUnavailable, match="Acme: Retired"):
        run()
    assert len(server.requests) == 1


def marked(request):
    return [n for n, each in enumerate(request.json["messages"]) if "cache_control" in str(each)]


def test_a_wide_turn_also_marks_the_end_of_the_request_before_it(run, server):
    wide = chat_reply(*(call("add", a=n, b=1) for n in range(12)))
    server.add(wide, chat_reply(call("add", a=1, b=2)), chat_reply("3"))
    run([add], system="Be brief.")
    assert list(map(marked, server.requests)) == [[0, 1], [0, 1, 14], [0, 16]]


def test_a_system_prompt_is_marked_once_it_is_used_again(server):
    server.default = chat_reply("Here.")
    env = {"OPENROUTER_BASE_URL": server.url, "OPENROUTER_API_KEY": "key"}
    with Agent.from_env(env, model="openrouter", system="Be brief.") as agent:
        agent.run("One")
        agent.run("Two")
    assert list(map(marked, server.requests)) == [[], [0]]


@pytest.mark.parametrize("model", ["~anthropic/claude-sonnet-latest", "openai/gpt-6.2-sol"])
def test_a_model_that_always_reasons_is_not_told_to_stop(run, server, model):
    server.add(chat_reply("Here."))
    with pytest.warns(errors.OptionIgnored):
        run(model=model, reasoning_effort="none")
    assert "reasoning" not in server.requests[0].json


def test_a_limit_is_learned_from_the_upstream_words(run, server):
    metadata = {"raw": '{"message": "Range of max_tokens should be [1, 8192]"}'}
    server.add(error_reply(400, "Provider returned error", metadata=metadata), chat_reply("Here."))
    run()
    assert server.requests[1].json["max_tokens"] == 8192
