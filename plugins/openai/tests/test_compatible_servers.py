"""What particular servers demand, refuse or keep quiet about."""

from contextlib import nullcontext
from dataclasses import replace

import pytest
from agentloop_openai.testing import chat_reply, error_reply, responses_reply
from scenes import add

from agentloop import Transcript, errors, hookimpl
from agentloop.provider import ModelOptions
from agentloop.testing import Reply, call
from agentloop.transcript import DocumentPart, ImagePart, Message, ToolCallPart, ToolResultPart

DEEPSEEK = "https://api.deepseek.com"
GEMINI = "https://generativelanguage.googleapis.com/v1beta/openai"
MISTRAL = "https://api.mistral.ai/v1"
PDF = DocumentPart.from_bytes(b"pdf", "application/pdf")


def foreign_round(*media):
    transcript = Transcript()
    transcript.add_user_message("Add.")
    asked = ToolCallPart(id="toolu_01abc", tool_name="add")
    transcript.apply(Message(role="assistant", content=(asked,)))
    transcript.apply(ToolResultPart(call_id=asked.id, tool_name="add", content="3", media=media))
    return transcript


def test_deepseek_gets_blank_reasoning_with_another_models_calls(agent, server):
    server.add(chat_reply("3"))
    agent(DEEPSEEK).converse(foreign_round())
    assert server.requests[0].json["messages"][1]["reasoning_content"] == ""


def test_gemini_gets_a_signature_with_every_call(mode, agent, server):
    signed = {"google": {"thought_signature": "sealed"}}
    function = {"name": "add", "arguments": '{"a": 1, "b": 2}'}
    server.add(chat_reply({"id": "", "function": function, "extra_content": signed}))
    server.add(chat_reply("3"))
    mode.run(agent(GEMINI, [add]), foreign_round())
    foreign, own = [m["tool_calls"][0] for m in server.requests[1].json["messages"][1::2]]
    assert foreign["extra_content"]["google"]["thought_signature"].startswith("skip_")
    assert own["extra_content"] == signed


def test_mistral_gets_short_ids_and_no_user_message_after_a_result(mode, agent, server):
    server.default = chat_reply("3")
    interrupted = foreign_round()
    interrupted.add_user_message("Well?")
    for transcript in (foreign_round(ImagePart(url="https://example.com/a.png"), PDF), interrupted):
        mode.run(agent(MISTRAL, model="mistral-large-latest"), transcript)
        body = server.requests[-1].json
        roles = [message["role"] for message in body["messages"]]
        assert roles == ["user", "assistant", "tool", "assistant", "user"]
        assert len(body["messages"][2]["tool_call_id"]) == 9
        assert "stream_options" not in body
    files = server.requests[0].json["messages"][-1]["content"]
    assert files[-1] == {"type": "document_url", "document_url": PDF.as_url()}


def test_a_server_without_documents_is_sent_none(agent, server):
    with pytest.raises(errors.ConfigurationError, match="no documents"):
        agent(DEEPSEEK).run([PDF])
    assert not server.requests


def test_ollama_is_offered_no_tools_when_it_may_call_none(agent, server):
    server.add(chat_reply("3"))
    options = ModelOptions(tool_choice="none")
    agent("http://localhost:11434", [add], model_options=options).run("Add.")
    assert not server.requests[0].json.keys() & {"tools", "tool_choice"}


@pytest.mark.parametrize(
    ("url", "tools", "grammar"),
    [("http://gpu:8080", [], True), ("http://gpu:8080", [add], False), (DEEPSEEK, [], False)],
)
def test_the_schema_is_in_the_prompt_and_no_grammar_shuts_out_tools(
    agent, server, url, tools, grammar
):
    server.add(chat_reply('{"value": 3}'))
    assert agent(url, tools).run_result("Add.", output_type=int).output == 3
    body = server.requests[0].json
    assert '"value"' in body["messages"][0]["content"]
    assert ("response_format" in body) == grammar


@pytest.mark.parametrize(
    "words",
    [
        "This model's maximum context length is 65536 tokens. However, you requested 90000.",
        "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
        "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576).",
        "Please reduce the length of the messages or completion.",
        "Your request exceeded model token limit: 262144 (requested: 300000)",
        "This model's maximum prompt length is 131072 but the request contains 150000 tokens.",
        "prompt too long; exceeded max context length by 70 tokens",
        "The number of tokens to keep from the initial prompt is greater than the context length",
        "prompt token count of 140000 exceeds the limit of 128000",
        "invalid params, context window exceeds limit",
        "Range of input length should be [1, 30720]",
        "The input (9000 tokens) is longer than the model's context length (8192 tokens).",
        "Input is too long for requested model.",
        "Input tokens exceed the configured limit of 272000 tokens.",
        "Prompt exceeds max length",
    ],
)
def test_an_overflow_without_a_code_is_known_by_its_words(agent, server, words):
    server.default = Reply([{"error": {"code": 400, "message": words}}], 400)
    with pytest.raises(errors.ContextLengthExceeded):
        agent(server.url).run("Hello")


def test_a_loading_llama_server_is_waited_for(agent, server):
    server.add(*[error_reply(503, "Loading model", type="unavailable_error", code=503)] * 5)
    server.add(chat_reply("Here."))
    assert agent(server.url).run("Hello") == "Here."


def test_gemini_gets_a_pdf_as_an_image_url(agent, server):
    server.add(chat_reply("Read."))
    agent(GEMINI).run(["Read.", PDF])
    part = server.requests[0].json["messages"][0]["content"][1]
    assert part == {"type": "image_url", "image_url": {"url": PDF.as_url()}}


@pytest.mark.parametrize("url", [DEEPSEEK, "http://localhost:11434"])
def test_a_tools_document_becomes_a_note_where_none_is_taken(agent, server, url):
    server.add(chat_reply("3"))
    agent(url).converse(foreign_round(PDF))
    assert "is not shown" in server.requests[0].json["messages"][-1]["content"]


def counted(tokens, *pieces, fingerprint=None):
    reply = chat_reply(*pieces, usage={"prompt_tokens": tokens, "completion_tokens": 5})
    mark = b'{"system_fingerprint": "%b", "model"' % (fingerprint or "").encode()

    def answer(request):
        whole = reply(request)
        if whole.chunks is None:
            return replace(whole, body={**whole.body, "system_fingerprint": fingerprint})
        return replace(whole, chunks=[each.replace(b'{"model"', mark) for each in whole.chunks])

    return answer


@pytest.mark.parametrize("prompt", ["word " * 3000, "\u6f6e\u6c50\u8868\u3002" * 3000])
def test_a_prompt_that_was_cut_silently_is_an_error(mode, agent, server, prompt):
    server.default = counted(512, "Of the rest I know nothing.")
    with pytest.raises(errors.ContextLengthExceeded, match="only 512 tokens") as caught:
        mode.run(agent(server.url), prompt)
    assert len(caught.value.transcript.messages) == len(server.requests) == 1
    assert mode.run(agent(server.url, env={"COMPATIBLE_PROMPT_CHECK": "off"}), prompt).text


@pytest.mark.parametrize(
    ("url", "model", "fingerprint", "check", "cut"),
    [
        ("https://shop.openai.azure.com/openai/v1", "prod", None, "auto", False),
        ("http://localhost:4000", "azure/gpt-5.4", None, "auto", False),
        ("https://llm.example/v1", "qwen3", "fp_ollama", "auto", True),
        ("https://llm.example/v1", "qwen3", None, "on", True),
        ("https://llm.example:8443/v1", "gpt-oss", None, "auto", True),
    ],
)
def test_a_hosted_service_is_not_suspected_of_cutting_a_prompt(
    agent, server, url, model, fingerprint, check, cut
):
    server.add(counted(512, "Here.", fingerprint=fingerprint))
    with pytest.raises(errors.ContextLengthExceeded) if cut else nullcontext():
        agent(url, model=model, env={"COMPATIBLE_PROMPT_CHECK": check}).run("word " * 3000)


def test_a_cut_prompt_is_found_on_responses_too(agent, server):
    server.add(responses_reply("Hm.", usage={"input_tokens": 512, "output_tokens": 5}))
    with pytest.raises(errors.ContextLengthExceeded):
        agent("responses").run("word " * 3000)


@pytest.mark.parametrize("prompt", ["internationalization " * 500, "-" * 30000, "a" + " " * 50000])
def test_text_that_packs_into_few_tokens_is_not_taken_for_cut(agent, server, prompt):
    server.add(counted(500, "Here.", fingerprint="fp_ollama"))
    assert agent(server.url).run(prompt) == "Here."


def test_a_prompt_that_exactly_fills_ollamas_window_was_cut(agent, server):
    server.add(*[counted(n, "Here.", fingerprint="fp_ollama") for n in (4097, 4096)])
    assert agent(server.url).run("word " * 4000) == "Here."
    with pytest.raises(errors.ContextLengthExceeded):
        agent(server.url).run("word " * 4000)


def read() -> str:
    return "word " * 700


@pytest.mark.parametrize(("tokens", "whole"), [(3750, True), (3050, False)])
def test_ollama_dropping_one_old_message_is_found(mode, agent, server, tokens, whole):
    server.add(counted(3000, call("read"), fingerprint="fp_ollama"))
    server.add(counted(tokens, "Here.", fingerprint="fp_ollama"))
    if whole:
        assert mode.run(agent(server.url, [read]), "word " * 2900).text == "Here."
    else:
        with pytest.raises(errors.ContextLengthExceeded):
            mode.run(agent(server.url, [read]), "word " * 2900)


def test_a_history_that_a_hook_shortened_is_not_taken_for_cut(agent, server):
    class Shorten:
        @hookimpl
        def prepare_request(self, request):
            if later := request.messages[1:]:
                return request.model_copy(update={"messages": (Message.from_prompt("Hi"), *later)})

    server.add(counted(3000, call("read"), fingerprint="fp_ollama"))
    server.add(counted(800, "Here.", fingerprint="fp_ollama"))
    assert agent(server.url, [read], hooks=[Shorten()]).run("word " * 2900) == "Here."
