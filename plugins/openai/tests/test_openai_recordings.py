"""Recorded traffic, compared with what the official SDK reads from the same bytes."""

import json
import re
from typing import NamedTuple

import pytest
from openai import omit
from openai._models import construct_type
from openai.lib.streaming.chat import ChatCompletionStreamState
from openai.lib.streaming.responses import ResponseStreamState
from openai.types.chat import ChatCompletionChunk
from openai.types.responses import ResponseStreamEvent

from agentloop import Settings, Transcript, build_client, errors
from agentloop.provider import ModelRequest
from agentloop.testing import Reply
from agentloop.transcript import Message

FOLDERS = {
    "openai_responses": "openai",
    "compat_responses": "openai",
    "openai_chat": "openai",
    "compat_chat": "compatible",
    "openrouter": "openrouter",
    "local_servers": None,
}
# By a piece of the file's name. Any other failure is a BadRequestError.
FAILURES = {
    "name_suggestion": errors.ModelNotFound,
    "groq_tool_regular_error": errors.ModelNotFound,
    "tool_use_failed": errors.ResponseInvalid,
    "openrouter_errors_raised": errors.RateLimited,
    "context_overflow": errors.ContextLengthExceeded,
    "loading_503": errors.ProviderUnavailable,
    "bad_json": errors.ProviderUnavailable,
}
STRAIGHT_QUOTES = str.maketrans("\u2018\u2019\u201c\u201d", "''\"\"")
HOSTED = {"web_search_call": "web_search", "code_interpreter_call": "code_execution"}
STOPS = {
    "stop": "end_turn",
    "completed": "end_turn",
    "complete": "end_turn",
    "length": "max_tokens",
}


class Exchange(NamedTuple):
    name: str
    request: dict
    status: int
    body: dict | str
    env: dict

    @property
    def events(self):
        lines = re.findall(r"^data: ?(\{.*)$", self.body.replace("\r", ""), re.MULTILINE)
        return [json.loads(line) for line in lines]

    @property
    def is_chat(self):
        return self.env["OPENAI_API"] == "completions"

    @property
    def failed(self):
        in_stream = isinstance(self.body, str) and any(e.get("error") for e in self.events)
        return self.status != 200 or in_stream or "silent" in self.name


def exchanges(recordings, folder):
    if FOLDERS[folder]:
        for path in sorted((recordings / folder).glob("*.json")):
            saved = json.loads(path.read_bytes())
            api = "responses" if "responses" in folder else "completions"
            env = {"LLM_PROVIDER": FOLDERS[folder], "OPENAI_API": api}
            yield Exchange(path.stem, saved["request"], saved["status"], saved["body"], env)
        return
    for path in sorted((recordings / folder).glob("*/[cr]*.http")):
        head, body = re.split(r"\r?\n\r?\n", path.read_bytes().decode(), maxsplit=1)
        # Ollama's cut reply was to the long prompt that llama-server refused.
        asked = path.parents[1] / "llama-server/chat_context_overflow.request.json"
        asked = asked if "silent" in path.name else path.with_suffix(".request.json")
        request = json.loads(asked.read_bytes()).get("body") if asked.exists() else None
        chat = path.name.startswith("chat")
        env = {"LLM_PROVIDER": "compatible" if chat else "openai"}
        env["OPENAI_API"] = "completions" if chat else "responses"
        yield Exchange(
            f"{path.parent.name}/{path.stem}",
            request if isinstance(request, dict) else {},
            int(head.split()[1]),
            body if "event-stream" in head else json.loads(body),
            env,
        )


def ask(server, exchange, history=None):
    """Play the recorded reply to a request with the recorded prompt and limit."""
    env = {**exchange.env, "LLM_MAX_ATTEMPTS": "1"}
    for name in ("OPENAI", "COMPATIBLE", "OPENROUTER"):
        env |= {f"{name}_BASE_URL": server.url, f"{name}_API_KEY": "key", f"{name}_MODEL": "m"}
    sent, body = exchange.request, exchange.body
    messages = sent.get("messages") or sent.get("input") or ()
    said = [message.get("content") for message in messages if isinstance(message, dict)]
    prompt = Message.from_prompt(["Hello", *(text for text in said if isinstance(text, str))])
    limit = sent.get("max_output_tokens") or sent.get("max_tokens")
    server.add(
        Reply.sse([body.encode()]) if isinstance(body, str) else Reply(body, exchange.status)
    )
    with build_client(Settings.from_env(env)) as client:
        if "loading" in exchange.name:  # the retry layer would wait for the model
            client = client.clients[0]
        request = ModelRequest(messages=history or (prompt,), max_tokens=limit)
        with client.stream(request) as stream:
            deltas = list(stream)
    return stream.result, deltas


def sdk_completion(exchange):
    if isinstance(exchange.body, dict):
        return exchange.body
    state, usage, listed = ChatCompletionStreamState(), None, []
    for event in exchange.events:
        usage = event.get("usage") or event.get("x_groq", {}).get("usage") or usage
        for choice in event["choices"]:
            # The SDK takes none of the lists that other vendors have added.
            delta = choice["delta"]
            listed += delta.pop("reasoning_details", ())
            delta.pop("annotations", None)
            if isinstance(delta.get("content"), list):
                listed += [text for part in delta.pop("content") for text in part["thinking"]]
        state.handle_chunk(construct_type(type_=ChatCompletionChunk, value=event))
    whole = state.current_completion_snapshot.model_dump(exclude_none=True, warnings=False)
    whole["choices"][0]["message"]["reasoning_details"] = listed
    return whole | {"usage": usage}


def sdk_response(exchange):
    if isinstance(exchange.body, dict):
        return exchange.body
    if "llama-server" in exchange.name:  # the SDK needs the output_index that it leaves out
        return exchange.events[-1]["response"]
    state = ResponseStreamState(input_tools=omit, text_format=omit)
    for event in exchange.events:
        handled = state.handle_event(construct_type(type_=ResponseStreamEvent, value=event))
    return handled[-1].response.model_dump(exclude_none=True, warnings=False)


def texts(parts):
    return "".join(part.get("text") or part.get("summary") or "" for part in parts)


def expected_of_chat(exchange):
    whole = sdk_completion(exchange)
    choice, usage = whole["choices"][0], whole["usage"] or {}
    message = choice["message"]
    text = message.get("content") or ""
    thought = message.get("reasoning") or message.get("reasoning_content")
    if isinstance(text, list):
        thought, text = texts(text[0]["thinking"]), texts(text)
    if text.startswith("<think>"):  # the SDK leaves these in the text
        thought, _, text = map(str.lstrip, text.removeprefix("<think>").partition("</think>"))
    cached = (usage.get("prompt_tokens_details") or usage).get("cached_tokens")
    return {
        "whole": whole,
        "text": text,
        "thought": thought or texts(message.get("reasoning_details") or ()),
        "calls": [{"call_id": c["id"], **c["function"]} for c in message.get("tool_calls") or ()],
        "finish": choice.get("finish_reason"),
        "tokens": (usage.get("prompt_tokens", 0), usage.get("total_tokens", 0)),
        "cached": usage.get("num_cached_tokens", cached),
    }


def expected_of_responses(exchange):
    whole = sdk_response(exchange)
    items, usage = whole["output"], whole["usage"]
    reasoning = [item for item in items if item["type"] == "reasoning"]
    return {
        "whole": whole,
        "text": "".join(texts(item["content"]) for item in items if item["type"] == "message"),
        "thought": "".join(texts(item.get("content") or item["summary"]) for item in reasoning),
        "calls": [item for item in items if item["type"] == "function_call"],
        "finish": "length" if "truncated" in exchange.name else whole["status"],
        "tokens": (usage["input_tokens"], usage["total_tokens"]),
        "cached": usage["input_tokens_details"]["cached_tokens"],
    }


def check_hosted(response, exchange, whole):
    if exchange.is_chat:
        chunks = [exchange.body] if isinstance(exchange.body, dict) else exchange.events
        said = [c.get("message") or c["delta"] for chunk in chunks for c in chunk["choices"]]
        counts = (whole["usage"] or {}).get("server_tool_use_details") or {}
        kinds = ["web_search"] * counts.get("web_search_requests", 0)
    else:
        items = whole["output"]
        said = [part for item in items if item["type"] == "message" for part in item["content"]]
        kinds = [HOSTED[item["type"]] for item in items if item["type"] in HOSTED]
    notes = [note for each in said for note in each.get("annotations") or ()]
    urls = [n.get("url_citation", n)["url"] for n in notes if n["type"] == "url_citation"]
    cited = [each.url for p in response.content if p.type == "text" for each in p.citations]
    assert [url for url in cited if url] == urls
    assert [part.kind for part in response.content if part.type == "hosted_tool"] == kinds


def check_reply(server, exchange):
    if exchange.failed:
        with pytest.raises(errors.ProviderError) as caught:
            ask(server, exchange)
        kinds = [kind for piece, kind in FAILURES.items() if piece in exchange.name]
        assert [caught.type] == (kinds or [errors.BadRequestError])
        return
    response, deltas = ask(server, exchange)
    expected = (expected_of_chat if exchange.is_chat else expected_of_responses)(exchange)
    thought = "".join(part.text for part in response.content if part.type == "thinking")
    assert (response.text, thought) == (expected["text"], expected["thought"])
    for kind, whole in (("TextDelta", response.text), ("ThinkingDelta", thought)):
        assert "".join(d.text for d in deltas if type(d).__name__ == kind) == whole
    for index, call in enumerate(response.tool_calls):
        shown = "".join(d.text for d in deltas if getattr(d, "index", None) == index)
        assert shown == call.unparsed or json.loads(shown) == call.arguments
    for call, recorded in zip(response.tool_calls, expected["calls"], strict=True):
        assert call.id == recorded["call_id"] or (call.id and not recorded["call_id"])
        assert call.tool_name == recorded["name"]
        if "truncated" not in exchange.name:
            assert call.arguments == json.loads(recorded.get("arguments") or "{}")
    stop = STOPS.get(expected["finish"], "unknown")
    assert response.stop_reason == (
        "tool_use" if expected["calls"] and stop != "max_tokens" else stop
    )
    check_hosted(response, exchange, expected["whole"])
    usage = response.usage
    assert (usage.input_tokens, usage.total_tokens) == expected["tokens"]
    assert usage.cache_read_tokens == expected["cached"]
    if exchange.env["LLM_PROVIDER"] == "openrouter":
        billed = expected["whole"]["usage"]
        vendors = billed["cost_details"]["upstream_inference_cost"] if billed.get("is_byok") else 0
        assert usage.cost_usd == (billed["cost"] + vendors if "cost" in billed else None)


# The SDK warns of recorded values that its own types lack.
@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("folder", FOLDERS)
def test_every_recorded_reply_is_read_as_the_sdk_reads_it(recordings, server, folder):
    recorded = list(exchanges(recordings, folder))
    assert recorded
    for exchange in recorded:
        try:
            check_reply(server, exchange)
        except Exception as error:
            error.add_note(exchange.name)
            raise


def flattened(items):
    """Assistant items, with calls apart, and with equal things written in one way."""
    for item in items:
        item = {name: value for name, value in item.items() if value not in (None, "", [])}
        if item.get("role", "assistant") != "assistant" or "output" in item:
            continue
        calls = [{**call["function"], "call_id": call["id"]} for call in item.pop("tool_calls", ())]
        for each in (item, *calls):
            if "arguments" in each:
                each["arguments"] = json.loads(each["arguments"])
            if isinstance(each.get("content"), list):
                each["content"] = texts(each["content"])
            if "content" in each:  # the recorder straightened the quotes of some requests
                each["content"] = each["content"].translate(STRAIGHT_QUOTES)
            each.get("action", {}).pop("sources", None)
            each.pop("prefix", None)
            if each != {"role": "assistant"}:
                yield each


# These follow-ups were edited, or minted another id, or have reasoning rewritten as text.
REWRITTEN = ("modified_history", "without_id", "tool_use_failed")


@pytest.mark.parametrize("folder", [name for name, provider in FOLDERS.items() if provider])
def test_our_replay_holds_all_that_the_recorded_follow_up_does(recordings, server, folder):
    by_name = {exchange.name: exchange for exchange in exchanges(recordings, folder)}
    compared = 0
    for name, first in by_name.items():
        stem, _, number = name.rpartition("_")
        second = by_name.get(f"{stem}_{int(number) + 1}")
        field = "messages" if first.is_chat else "input"
        if not second or first.failed or any(piece in name for piece in REWRITTEN):
            continue
        earlier = len(list(flattened(first.request[field])))
        theirs = list(flattened(second.request[field]))[earlier:]
        if not theirs:
            continue  # a new conversation
        transcript = Transcript()
        transcript.add_user_message("Hello")
        transcript.apply(ask(server, first)[0].to_message())
        transcript.add_user_message("Go on.")
        saved = Transcript.model_validate_json(transcript.model_dump_json())
        ask(server, first, tuple(saved.messages))
        ours = list(flattened(server.requests[-1].json[field]))
        assert 0 < len(ours) <= len(theirs), name
        for mine, recorded in zip(ours, theirs, strict=False):
            assert {key: mine.get(key) for key in recorded} == recorded, name
        compared += 1
    assert compared
