"""What a server refuses once is not sent again, by any run of the client."""

import json
from contextlib import nullcontext

import pytest
from agentloop_openai.testing import CODE, chat_reply, error_reply, responses_reply
from pydantic import BaseModel
from scenes import add

from agentloop import ModelOptions, Transcript, errors, tool
from agentloop.testing import call
from agentloop.transcript import DocumentPart, ImagePart, ThinkingPart

REPLIES = {"responses": responses_reply, "completions": chat_reply}
ONCE = {"LLM_MAX_ATTEMPTS": "1"}


def refusing(server, at_fault, refusal, answer):
    """Has the server refuse requests that are `at_fault`. Returns the list of those."""
    refused = []

    def respond(request):
        if at_fault(request.json):
            refused.append(request.json)
            return refusal(request)
        return answer(request)

    server.default = respond
    return refused


def holding(text):
    return lambda body: text in json.dumps(body)


@pytest.mark.parametrize(
    ("status", "words", "limit"),
    [
        (400, "Range of max_tokens should be [1, 8192]", 8192),
        (400, "`max_tokens` must be less than or equal to `8192`", 8192),
        (400, "max_tokens is too large: 16000. This model supports at most 4096.", 4096),
        (400, "`max_tokens` is not valid: expected a value <= 8000, but got 16000", 8000),
        (400, "max_tokens: 16000 > 8192, which is the maximum allowed for this model", 8192),
        (422, "Invalid max_tokens.", None),
        (400, "`inputs` tokens + `max_new_tokens` must be <= 8193. Given: 12 and 16000", None),
        (413, "Request too large for model m on tokens per minute (TPM): Limit 8000,", None),
    ],
)
def test_a_limit_that_is_too_large_is_lowered_once(mode, agent, server, status, words, limit):
    too_large = lambda body: body.get("max_tokens", 0) > 8192  # noqa: E731
    refusing(server, too_large, error_reply(status, words), chat_reply("Here."))
    subject = agent(server.url, env=ONCE)
    assert [mode.run(subject).text for _ in range(2)] == ["Here."] * 2
    assert [each.json.get("max_tokens") for each in server.requests] == [16000, limit, limit]


def test_a_smaller_limit_still_holds_after_a_larger_one_was_left_out(agent, server):
    server.add(error_reply(400, "Invalid max_tokens."), chat_reply("Here."), chat_reply("Here."))
    first = agent(server.url)
    first.run("Hello")
    type(first)(client=first.client, max_tokens=50).run("Hello")
    assert server.requests[-1].json["max_tokens"] == 50


@pytest.mark.parametrize("words", ["max_tokens must be at least 16.", "Something else."])
def test_a_refusal_that_teaches_nothing_stands(agent, server, words):
    server.default = error_reply(400, words)
    with pytest.raises(errors.BadRequestError):
        agent(server.url, [add], max_tokens=5).run("Hello")
    assert len(server.requests) == 1


def test_the_limit_goes_under_the_name_that_the_server_knows(agent, server):
    words = "Unsupported parameter: 'max_tokens'. Use 'max_completion_tokens' instead."
    refusing(server, holding('"max_tokens"'), error_reply(400, words), chat_reply("Here."))
    agent(server.url).run("Hello")
    assert server.requests[-1].json["max_completion_tokens"] == 16000
    words = "Unrecognized request argument supplied: max_completion_tokens"
    refusing(server, holding("max_completion"), error_reply(400, words), chat_reply("Here."))
    agent("completions").run("Hello")
    assert server.requests[-1].json["max_tokens"] == 16000


def test_a_server_that_wants_a_stream_gets_one_and_keeps_the_limit(agent, server):
    refusal = error_reply(400, "Requests with max_tokens > 4096 must have stream=true")
    refusing(server, lambda body: not body.get("stream"), refusal, chat_reply("Here."))
    assert agent(server.url).run("Hello") == "Here."
    assert server.requests[-1].json["max_tokens"] == 16000


def test_an_allowance_that_the_credit_does_not_cover_is_lowered_for_that_call(agent, server):
    short = error_reply(402, "You requested up to 16000 tokens, but can only afford 900.")
    server.add(short, chat_reply("Here."), short, short)
    subject = agent(server.url)
    subject.run("Hello")
    with pytest.raises(errors.InsufficientCredits):
        subject.run("Hello")
    assert [each.json["max_tokens"] for each in server.requests] == [16000, 900] * 2


LOW = {"reasoning_effort": "low"}


@pytest.mark.parametrize(
    ("api", "options", "fault", "words", "warns"),
    [
        ("completions", LOW, '"low"', '"m" does not support thinking', True),
        ("responses", LOW, '"low"', "Unsupported value: 'low' is not supported.", True),
        ("responses", LOW, '"summary"', "Verify to generate reasoning summaries.", False),
        ("completions", LOW, '"low"', "Function tools with reasoning_effort are refused", True),
        (
            "completions",
            {"parallel_tool_calls": True},
            "parallel",
            "Unknown parallel_tool_calls",
            True,
        ),
        ("responses", {}, "include", "Encrypted content is not supported with this model.", False),
        ("responses", {}, "cache_key", "Unknown parameter: 'prompt_cache_key'.", False),
        (
            "responses",
            {},
            "breakpoint",
            "Unknown parameter: 'input[0].content[0].prompt_cache_breakpoint'",
            False,
        ),
        ("completions", {}, '"system"', "System role not supported", False),
    ],
)
def test_an_option_that_is_refused_is_left_out(agent, server, api, options, fault, words, warns):
    refused = refusing(server, holding(fault), error_reply(400, words), REPLIES[api]("Here."))
    options = ModelOptions(**options)
    subject = agent(api, [add], model="gpt-5.6", system="Be brief.", model_options=options)
    with pytest.warns(errors.OptionIgnored) if warns else nullcontext():
        assert [subject.run("Hello") for _ in range(2)] == ["Here."] * 2
    assert (len(refused), b"Be brief." in server.requests[-1].body) == (1, True)


def test_a_deployment_whose_name_hides_its_model_learns_about_temperature(agent, server):
    refusal = error_reply(400, "Only the default is supported.", param="temperature", code="x")
    refusing(server, holding("temperature"), refusal, chat_reply("Here."))
    with pytest.warns(errors.OptionIgnored, match="temperature"):
        agent("completions", model_options=ModelOptions(temperature=0)).run("Hello")


def test_a_server_without_stream_options_still_streams(mode, agent, server):
    refusal = error_reply(422, "stream_options: Extra inputs are not permitted")
    refusing(server, holding("stream_options"), refusal, chat_reply("Here."))
    assert mode.run(agent(server.url)).text == "Here."


def look(gives: str):
    return {"image": ImagePart.from_bytes(b"png", "image/png"), "nothing": ""}[gives]


def turns(body):
    return [message for message in body["messages"] if message["role"] == "assistant"]


def user_follows_tool(body):
    return "tool user" in " ".join(message["role"] for message in body["messages"])


@pytest.mark.parametrize(
    ("at_fault", "status", "words"),
    [
        (holding('"reasoning"'), 400, "'messages.1' : property 'reasoning' is unsupported"),
        (
            lambda body: any("reasoning_content" not in turn for turn in turns(body)),
            400,
            "thinking is enabled but reasoning_content is missing in assistant tool call message",
        ),
        (
            lambda body: any("content" not in turn for turn in turns(body)),
            422,
            "messages[1]: missing field `content`",
        ),
        (holding('"content": ""'), 400, "tool message content must not be empty"),
        (user_follows_tool, 400, "Unexpected role 'user' after role 'tool'"),
        (user_follows_tool, 500, "Jinja Exception: Conversation roles must alternate"),
    ],
)
def test_history_takes_the_form_that_a_strict_server_demands(
    agent, server, at_fault, status, words
):
    calls = call("look", gives="image"), call("look", gives="nothing")
    server.add(chat_reply(ThinkingPart(text="Hm."), *calls))
    refused = refusing(server, at_fault, error_reply(status, words), chat_reply("Seen."))
    subject = agent(server.url, [look], env=ONCE)
    transcript = subject.run_result("Look.").transcript
    transcript.add_user_message("Again.")
    subject.converse(transcript)
    assert (len(refused), b"image_url" in server.requests[-1].body) == (1, True)


def test_another_models_call_ids_take_the_form_that_is_demanded(agent, server):
    server.add(
        chat_reply(call("add", a=1, b=2).model_copy(update={"id": "call_1"})), chat_reply("3")
    )
    transcript = agent("completions", [add]).run_result("Add.").transcript
    transcript.add_user_message("Again.")
    refusal = error_reply(400, "Tool call id was call_1 but must have a length of 9.")
    refusing(server, holding("call_1"), refusal, chat_reply("3"))
    assert agent(server.url, [add]).run_result(transcript).text == "3"


def test_a_gateway_to_gemini_learns_how_it_takes_a_pdf(agent, server):
    refusal = error_reply(400, "Invalid content part type: file")
    refusing(server, holding("file_data"), refusal, chat_reply("Read."))
    assert agent(server.url).run([DocumentPart.from_bytes(b"%PDF", "application/pdf")]) == "Read."


def chatted(agent, server, *replies):
    """A saved conversation of these replies, with a new prompt."""
    transcript = Transcript()
    for reply in replies:
        server.add(reply)
        transcript.add_user_message("Go on.")
        agent("responses").converse(transcript)
    transcript.add_user_message("And now?")
    return Transcript.model_validate_json(transcript.model_dump_json())


@pytest.mark.parametrize(
    "words", ["Container is expired.", "Container with id 'cntr_1' not found."]
)
@pytest.mark.parametrize("newest_lives", [True, False])
def test_an_expired_container_is_no_longer_named(mode, agent, server, words, newest_lives):
    thought, newer = ThinkingPart(text="Hm."), {**CODE, "container_id": "cntr_2", "code": "x = 7"}
    replies = responses_reply(thought, CODE, "Six."), responses_reply(newer, "Set.")
    transcript = chatted(agent, server, *replies)
    at_fault = holding("cntr_1" if newest_lives else "cntr_")
    refusing(server, at_fault, error_reply(400, words), responses_reply("Later."))
    assert mode.run(agent("responses", env=ONCE), transcript).text == "Later."
    sent = server.requests[-1].body.decode()
    assert all(text in sent for text in ("print(6)", "Six.", "x = 7", "Set."))
    assert ("cntr_2" in sent, "rs_0" in sent) == (newest_lives, False)


@pytest.mark.parametrize(
    "words",
    ["The encrypted content gAAA could not be verified.", "Item with id 'rs_0' not found."],
)
def test_reasoning_that_the_server_cannot_read_is_left_out_but_new_reasoning_is_not(
    agent, server, words
):
    transcript = chatted(agent, server, responses_reply(ThinkingPart(text="Old."), "Six."))
    answer = responses_reply(ThinkingPart(text="New."), "Seven.")
    refused = refusing(server, holding("Old."), error_reply(400, words), answer)
    subject = agent("responses", env=ONCE)
    subject.converse(transcript)
    transcript.add_user_message("More.")
    subject.converse(transcript)
    sent = server.requests[-1].body
    assert (len(refused), b"Six." in sent, b"New." in sent) == (1, True, True)


def test_fields_of_output_items_that_are_refused_as_input_are_left_out(agent, server):
    sealed = {"type": "reasoning", "encrypted_content": "x", "summary": [], "content": None}
    reply = responses_reply({**sealed, "status": "completed", "created_by": "m"}, "Six.")
    transcript = chatted(agent, server, reply)
    refusal = error_reply(400, "Unknown parameter: 'input[1].status'.")
    refusing(server, holding('"status"'), refusal, responses_reply("Later."))
    agent("responses").converse(transcript)
    assert server.requests[-1].json["input"][1].keys() == {"type", "encrypted_content", "summary"}


class Tea(BaseModel):
    grams: int = 4


@pytest.mark.parametrize("api", REPLIES)
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ('"strict": true', "Invalid schema for response_format 'Tea': too complex."),
        ("json_schema", "This response_format type is unavailable now"),
        ("json_schema", "'text.format' of type 'json_schema' is not supported with this model."),
    ],
)
def test_a_refused_schema_mode_gives_way_to_a_looser_one(agent, server, api, fault, words):
    answer = REPLIES[api]('{"grams": 5}')
    refusing(server, holding(fault), error_reply(400, words), answer)
    assert agent(api, env=ONCE).run_result("Tea.", output_type=Tea).output == Tea(grams=5)
    assert b"grams" in server.requests[-1].body


def test_only_the_tool_at_fault_loses_strict_mode(agent, server):
    tools = [tool(add, name=name, strict=True) for name in ("first", "second")]
    refusal = error_reply(400, "Invalid schema for function 'first': no.")
    refusing(server, lambda body: body["tools"][0]["strict"], refusal, responses_reply("Here."))
    agent("responses", tools).run("Hello")
    assert [each["strict"] for each in server.requests[-1].json["tools"]] == [False, True]


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "parameters is not a valid flavored json schema"),
        (500, "JSON schema conversion failed"),
    ],
)
def test_a_refused_tool_schema_is_sent_in_its_plainest_form(agent, server, status, words):
    def brew(tea: Tea) -> int:
        return tea.grams

    refusing(server, holding("$ref"), error_reply(status, words), chat_reply("Here."))
    assert agent(server.url, [brew], env=ONCE).run("Hello") == "Here."
    assert b"grams" in server.requests[-1].body
