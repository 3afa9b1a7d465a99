"""What is sent for each option, on both of OpenAI's APIs."""

import pytest
from agentloop_openai import compatible, openai
from agentloop_openai.testing import chat_reply, responses_reply
from pydantic import BaseModel, Field
from scenes import add

from agentloop import Settings, ToolError, Transcript, tool
from agentloop.errors import ConfigurationError, OptionIgnored
from agentloop.provider import HostedTool, ModelOptions
from agentloop.testing import call
from agentloop.transcript import DocumentPart, ImagePart, Message, ToolCallPart, ToolResultPart

REPLIES = {"responses": responses_reply, "completions": chat_reply}
both_apis = pytest.mark.parametrize("api", REPLIES)

IMAGE = ImagePart.from_bytes(b"png", "image/png")
PDF = DocumentPart.from_bytes(b"pdf", "application/pdf", "plan.pdf")


class City(BaseModel):
    name: str


class Trip(BaseModel):
    days: int = 1


class Route(BaseModel):
    name: str = Field(json_schema_extra={"pattern": "^(?!x)"})


@pytest.fixture
def sent(agent, server):
    """The body of an agent's first request."""

    def run(api, *arguments, start="Hello", text="Here.", output_type=None, **keywords):
        server.add(REPLIES[api](text))
        agent(api, *arguments, **keywords).run_result(start, output_type=output_type)
        return server.requests[-1].json

    return run


def test_responses_is_the_default_and_stores_nothing(sent, server):
    assert sent("responses", system="Be brief.", env={"OPENAI_PROJECT_ID": "proj_1"}) == {
        "model": "scripted",
        "store": False,
        "max_output_tokens": 16000,
        "include": ["reasoning.encrypted_content"],
        "input": [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}],
    }
    assert server.requests[0].headers["openai-project"] == "proj_1"
    client = openai(Settings({"OPENAI_API_KEY": "key"}))
    assert client.endpoint.url == "https://api.openai.com/v1/responses"


def test_chat_sends_only_what_is_set(sent):
    assert sent("completions") == {
        "model": "scripted",
        "max_completion_tokens": 16000,
        "messages": [{"role": "user", "content": "Hello"}],
    }


@pytest.mark.parametrize(
    ("typed", "used"),
    [
        ("http://localhost:11434", "http://localhost:11434/v1/chat/completions"),
        ("http://localhost:11434/v1/", "http://localhost:11434/v1/chat/completions"),
        ("https://a.example", "https://a.example/chat/completions"),
        ("https://a.example/v1/responses?v=1", "https://a.example/v1/chat/completions?v=1"),
        ("https://a.example/chat/completions", "https://a.example/chat/completions"),
    ],
)
def test_a_base_url_is_taken_as_people_type_it(typed, used):
    assert compatible(Settings({"COMPATIBLE_BASE_URL": typed}, model="m")).endpoint.url == used


@both_apis
@pytest.mark.parametrize(
    ("model", "options", "left_out"),
    [
        ("gpt-6.2-sol", {"temperature": 0}, "temperature"),
        ("gpt-6.2-sol", {"reasoning_effort": "none"}, "reasoning_effort"),
        ("gpt-4.1", {"reasoning_effort": "low"}, "reasoning_effort"),
        ("gpt-6.2-sol", {"reasoning_effort": "minimal"}, "reasoning_effort"),
        ("gpt-6.3-astra", {"reasoning_effort": "none"}, "reasoning_effort"),
        ("gpt-6.1-sol", {"reasoning_effort": "none"}, "reasoning_effort"),
        ("gpt-5.4", {"cache": False}, "cache"),
    ],
)
def test_tuning_that_the_model_refuses_is_left_out_with_a_warning(
    sent, api, model, options, left_out
):
    with pytest.warns(OptionIgnored, match=left_out) as warned:
        body = sent(api, model=model, model_options=ModelOptions(**options))
    assert len(warned) == 1
    assert body == sent(api, model=model)


@both_apis
def test_a_model_that_is_told_not_to_reason_takes_a_temperature(sent, api):
    options = ModelOptions(temperature=0, reasoning_effort="none")
    assert sent(api, model="gpt-6-luna", model_options=options)["temperature"] == 0


def test_an_effort_asks_for_a_summary_of_the_reasoning(sent):
    options = ModelOptions(reasoning_effort="low")
    body = sent("responses", model="gpt-6.2-sol", model_options=options)
    assert body["reasoning"] == {"effort": "low", "summary": "auto"}


@both_apis
def test_a_tool_is_strict_only_if_asked_and_possible(sent, api):
    @tool(strict=True)
    def tight(a: int): ...

    @tool(strict=True)
    def loose(a: dict[str, int]): ...

    offered = [each.get("function", each) for each in sent(api, [add, tight, loose])["tools"]]
    off = False if api == "responses" else None
    assert [each.get("strict") for each in offered] == [off, True, off]
    assert offered[1]["parameters"]["additionalProperties"] is False
    assert offered[2]["parameters"]["properties"]["a"]["additionalProperties"] == {
        "type": "integer"
    }


@both_apis
@pytest.mark.parametrize(("output_type", "strict"), [(City, True), (Trip, True), (Route, False)])
def test_a_typed_result_uses_the_schema_mode(sent, api, output_type, strict):
    body = sent(api, [add], text='{"name": "Oslo"}', output_type=output_type)
    form = body["text"]["format"] if api == "responses" else body["response_format"]["json_schema"]
    assert form["strict"] is strict
    assert form["schema"]["properties"].keys() == output_type.model_fields.keys()
    assert len(body.get("input") or body["messages"]) == 1, "The schema needs no system prompt."


@both_apis
def test_the_system_prompt_leads_the_history_and_is_cached_by_itself(sent, api):
    always = ModelOptions(cache=True)
    bodies = [
        sent(api, model="gpt-6.2-sol", system=system, start=start, model_options=always)
        for system, start in [("Be brief.", "One"), ("Be brief.", "Two"), ("Be long.", "One")]
    ]
    (part,) = (bodies[0].get("input") or bodies[0]["messages"])[0]["content"]
    assert (part["text"], part["prompt_cache_breakpoint"]) == ("Be brief.", {"mode": "explicit"})
    first, second, other = (body["prompt_cache_key"] for body in bodies)
    assert first == second != other
    assert not bodies[0].keys() & {"instructions", "prompt_cache_options"}


@both_apis
def test_a_lone_prompt_writes_only_a_system_prompt_that_is_used_again(agent, server, api):
    server.default = (responses_reply if api == "responses" else chat_reply)("Hello.")
    chat = agent(api, model="gpt-6.2-sol", system="Be brief.")
    chat.run("One")
    transcript = chat.run_result("Two").transcript
    transcript.add_user_message("More")
    chat.converse(transcript)
    requests = server.requests
    assert [b"prompt_cache_breakpoint" in each.body for each in requests] == [False, True, True]
    assert ["prompt_cache_options" in each.json for each in requests] == [True, True, False]


@both_apis
@pytest.mark.parametrize("cache", [None, True, False])
@pytest.mark.parametrize("system", [None, ""])
def test_without_a_system_prompt_the_user_speaks_first(sent, api, cache, system):
    body = sent(api, model="gpt-6.2-sol", system=system, model_options=ModelOptions(cache=cache))
    assert [each["role"] for each in body.get("input") or body["messages"]] == ["user"]


@both_apis
def test_the_cache_can_be_turned_off(sent, server, api):
    options = ModelOptions(cache=False)
    body = sent(api, model="gpt-6.2-sol", system="Be brief.", model_options=options)
    assert body["prompt_cache_options"] == {"mode": "explicit"}
    assert server.requests[0].body.count(b"prompt_cache") == 1


def test_chat_offers_tools_only_as_the_model_takes_them(sent, agent):
    assert sent("completions", [add], model="gpt-6-luna")["reasoning_effort"] == "none"
    with pytest.raises(ConfigurationError, match="OPENAI_API=responses"):
        agent("completions", [add], model="gpt-6.2-sol")


def with_result(**fields):
    transcript = Transcript()
    transcript.add_user_message("Draw.")
    transcript.apply(Message(role="assistant", content=(ToolCallPart(id="c1", tool_name="draw"),)))
    transcript.apply(ToolResultPart(call_id="c1", tool_name="draw", **fields))
    return transcript


def test_responses_takes_media_in_prompts_and_results(sent):
    parts = [
        {"type": "input_text", "text": "See."},
        {"type": "input_image", "image_url": "data:image/png;base64,cG5n", "detail": "auto"},
        {"type": "input_file", "filename": "plan.pdf", "file_data": PDF.as_url()},
        {"type": "input_file", "file_url": "https://example.com/a.pdf"},
    ]
    media = (IMAGE, PDF, DocumentPart(url="https://example.com/a.pdf"))
    assert sent("responses", start=["See.", *media])["input"][0]["content"] == parts
    history = sent("responses", start=with_result(content="See.", media=media))["input"]
    assert history[-1] == {"type": "function_call_output", "call_id": "c1", "output": parts}


def test_chat_sends_a_results_media_in_a_user_message_after_it(sent):
    start = with_result(content="See.", media=(IMAGE, PDF))
    *_, result, files = sent("completions", start=start)["messages"]
    assert (result["role"], result["content"][:4], files["role"]) == ("tool", "See.", "user")
    assert "c1" in files["content"][0]["text"]
    assert files["content"][1:] == [
        {"type": "image_url", "image_url": {"url": IMAGE.as_url()}},
        {"type": "file", "file": {"filename": "plan.pdf", "file_data": PDF.as_url()}},
    ]


def test_chat_refuses_a_document_by_url_before_sending(agent, server):
    with pytest.raises(ConfigurationError, match="cannot fetch it by its URL"):
        agent("completions").run([DocumentPart(url="https://example.com/a.pdf")])
    assert not server.requests


@both_apis
def test_the_model_is_told_that_a_call_failed(agent, server, api):
    def find():
        raise ToolError("Aisle 7")

    server.add(REPLIES[api](call("find")), REPLIES[api]("Sorry."))
    agent(api, [find]).run("Hello")
    assert b"Error: Aisle 7" in server.requests[1].body


def search(**options):
    return HostedTool(kind="web_search", options=options)


def test_hosted_tools_are_translated(sent):
    hosted = search(allowed_domains=["example.com"], max_uses=2, location={"country": "NO"})
    body = sent("responses", [hosted])
    assert body["tools"] == [
        {
            "type": "web_search",
            "filters": {"allowed_domains": ["example.com"]},
            "user_location": {"type": "approximate", "country": "NO"},
        }
    ]
    assert (body["max_tool_calls"], body["include"][0]) == (2, "web_search_call.action.sources")
    body = sent("responses", [HostedTool(kind="code_execution")])
    assert body["tools"] == [{"type": "code_interpreter", "container": {"type": "auto"}}]
    assert "code_interpreter_call.outputs" in body["include"]


@pytest.mark.parametrize(
    ("api", "tools", "options", "cause"),
    [
        ("responses", [search(blocked_domains=["a.example"])], {}, "blocked_domains"),
        ("responses", [search(location={"street": "High"})], {}, "street"),
        ("responses", [search(max_uses=1), HostedTool(kind="code_execution")], {}, "max_uses"),
        ("responses", [HostedTool(kind="code_execution", options={"gpu": 1})], {}, "gpu"),
        ("responses", [HostedTool(kind="web_fetch")], {}, "web_fetch"),
        ("responses", [], {"stop_sequences": ["END"]}, "OPENAI_API=completions"),
        ("responses", [], {"tool_choice": "required"}, "at least one tool"),
        ("completions", [search()], {}, "web_search"),
        ("completions", [], {"stop_sequences": list("abcde")}, "at most 4"),
        ("http://localhost:11434", [add], {"tool_choice": "required"}, "cannot force"),
    ],
)
def test_what_cannot_be_honoured_is_refused_when_the_agent_is_made(
    agent, api, tools, options, cause
):
    with pytest.raises(ConfigurationError, match=cause):
        agent(api, tools, model_options=ModelOptions(**options))
