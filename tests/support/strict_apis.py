"""Servers that play each API, and refuse what the real one is documented to refuse."""

import base64
import json
import re
import zlib
from contextlib import suppress
from itertools import count
from typing import NamedTuple

import converse_rules
import vendor_rules
from agentloop_anthropic.testing import hosted_blocks
from agentloop_bedrock import testing as converse
from agentloop_gemini.testing import gemini_error, gemini_reply
from vendor_rules import require

from agentloop import Agent, HostedTool, Settings, Transcript, build_client
from agentloop.errors import LoopBudgetExceeded
from agentloop.testing import Reply, ScriptedServer
from agentloop.transcript import DocumentPart, ImagePart

MEDIA = {
    "image": ImagePart.from_bytes(b"\x89PNG picture", "image/png"),
    "document": DocumentPart.from_bytes(b"%PDF paper", "application/pdf", "paper.pdf"),
}
NUMBERS = count(100_000)


def mark(kind):
    """Text that occurs once, so that a request can be searched for it."""
    return f"{kind}-{next(NUMBERS)}"


def look_up(gives: str) -> object:
    """Find something."""
    return [mark("kept"), MEDIA[gives]] if gives in MEDIA else gives and mark("kept")


def spare() -> None:
    """Do nothing."""


class Turn(NamedTuple):
    """What a model does. `calls` are ids, names and what `look_up` is to give."""

    thinks: bool = True
    says: bool = True
    search: str | None = None  # "whole", or "open" if the result is left for the next reply
    calls: tuple = ()


def require_legal(call_id, name, longest, seen):
    require(re.fullmatch(rf"[\w-]{{1,{longest}}}", call_id, re.ASCII), f"illegal id {call_id!r}")
    require(re.fullmatch(r"[\w-]{1,64}", name, re.ASCII), f"illegal name {name!r}")
    require(call_id not in seen, "ids must be unique")
    seen.add(call_id)


class Api:
    """Checks each request, and answers with `turn`. `dropped` counts thinking that it set aside."""

    def __init__(self):
        self.turn, self.dropped = Turn(), 0

    def __call__(self, request):
        try:
            vendor_rules.check_media(request.json, claude="claude" in request.json["model"])
            state = self.check(request.json, request.headers)
        except ValueError as broken:
            return Reply({"error": {"type": "invalid_request_error", "message": str(broken)}}, 400)
        return {"model": request.json["model"], **self.answer(request.json, state)}


class Messages(Api):
    def check(self, body, headers):
        ids, calls, searches, before = set(), [], set(), []
        for message in body["messages"]:
            kinds = [block["type"] for block in message["content"]]
            require(kinds and kinds[-1] != "thinking", "a message is empty or ends in thinking")
            results = [b["tool_use_id"] for b in message["content"] if b["type"] == "tool_result"]
            require(sorted(results) == sorted(calls), "each call needs its result at once")
            require(set(kinds[: len(results)]) <= {"tool_result"}, "results come first")
            if message["role"] == "user":
                require(not searches or len(results) == len(kinds), "a search has no result")
            else:
                require(not {"image", "document"} & set(kinds), "media from the assistant")
            calls, owed = [], set(searches)
            for block in message["content"]:
                self.check_block(block, body, headers, before)
                before.append(block)
                if block["type"] == "tool_use":
                    require_legal(block["id"], block["name"], 64, ids)
                    calls.append(block["id"])
                elif block["type"] == "server_tool_use":
                    searches.add(block["id"])
                elif block["type"] == "web_search_tool_result":
                    require(block["tool_use_id"] in searches, "a result has no search")
                    searches.remove(block["tool_use_id"])
            require(message["role"] == "user" or not owed & searches, "a search has no result")
        require(not calls, "a call has no result")
        require(message["role"] == "user" or searches, "this model takes no prefill")
        require(not searches or "web_search" in str(body["tools"]), "the search tool is gone")
        return searches, before

    def check_block(self, block, body, headers, before):
        require(block["type"] != "text" or block["text"].strip(), "text is blank")
        if block["type"] == "thinking":
            model, _, prefix = block["signature"].partition(" ")
            require(model == body["model"], "the signature is not this model's")
            if prefix != self.prefix(body, before):
                behaviour = body["thinking"]["block_binding"]["prefix_mismatch_behavior"]
                enabled = "thinking-binding-controls" in headers.get("anthropic-beta", "")
                require(enabled and behaviour == "drop_block", "bound to a different conversation")
                self.dropped += 1

    def prefix(self, body, blocks):
        system = [block["text"] for block in body.get("system", ())]
        return str(zlib.crc32(json.dumps([system, body["tools"], blocks], sort_keys=True).encode()))

    def answer(self, body, state):
        (owed, before), turn = state, self.turn

        def search(call_id):
            found = [{"type": "web_search_result", "url": f"https://{mark('kept')}.example"}]
            return hosted_blocks("web_search", {"query": "tides"}, found, call_id)

        blocks = [search(call_id)[1] for call_id in owed]
        if turn.thinks:
            signature = f"{body['model']} {self.prefix(body, before + blocks)}"
            blocks.append({"type": "thinking", "thinking": mark("thought"), "signature": signature})
        blocks += [{"type": "text", "text": mark("kept")}] * turn.says
        blocks += search(mark("srv"))[: {None: 0, "open": 1, "whole": 2}[turn.search]]
        for call_id, name, gives in turn.calls:
            call_id = mark("toolu") if not re.fullmatch(r"\w{1,64}", call_id, re.A) else call_id
            call = {"id": call_id, "name": name, "input": {"gives": gives}}
            blocks.append({"type": "tool_use", **call})
        stop = "tool_use" if turn.calls else "pause_turn" if turn.search == "open" else "end_turn"
        return {"content": blocks, "stop_reason": stop}


class OpenAIStyle(Api):
    """These take back any call id that they issued, as the servers that copy them do."""

    def __init__(self):
        super().__init__()
        self.issued = set()

    def check_call(self, call_id, function, longest, seen):
        own = call_id in self.issued
        require_legal(
            call_id.encode().hex() if own else call_id,
            function["name"],
            999 if own else longest,
            seen,
        )
        require(isinstance(json.loads(function["arguments"]), dict), "arguments are no object")

    def calls(self):
        self.issued.update(call_id for call_id, _, _ in self.turn.calls if call_id)
        return [
            (call_id, {"name": name, "arguments": json.dumps({"gives": gives})})
            for call_id, name, gives in self.turn.calls
        ]


class Responses(OpenAIStyle):
    def check(self, body, headers):
        ids, waiting, items = set(), set(), body["input"]
        for item, following in zip(items, [*items[1:], {}], strict=True):
            kind = item.get("type", "message")
            if kind == "reasoning":
                require(item["encrypted_content"] == body["model"], "foreign reasoning")
                require(following.get("id"), "reasoning without the item that followed it")
            elif kind == "function_call":
                self.check_call(item["call_id"], item, 64, ids)
                waiting.add(item["call_id"])
            elif kind == "function_call_output":
                require(item["call_id"] in waiting, "an output has no call")
                waiting.remove(item["call_id"])
            elif kind == "message":
                require(item["role"] == "assistant" or not waiting, "a call has no output")
                prefix = "output_" if item["role"] == "assistant" else "input_"
                parts = [] if isinstance(item["content"], str) else item["content"]
                require(all(part["type"].startswith(prefix) for part in parts), "unknown part")
            else:
                require(kind == "web_search_call", f"unknown item {kind}")
        require(not waiting, "a call has no output")

    def answer(self, body, state):
        turn, items = self.turn, []
        if turn.thinks:
            summary = [{"type": "summary_text", "text": mark("thought")}]
            items.append(
                {"type": "reasoning", "summary": summary, "encrypted_content": body["model"]}
            )
        if turn.search:
            found = [{"type": "url", "url": f"https://{mark('kept')}.example"}]
            action = {"type": "search", "query": "tides", "sources": found}
            items.append({"type": "web_search_call", "status": "completed", "action": action})
        if turn.says:
            content = [{"type": "output_text", "text": mark("kept"), "annotations": []}]
            items.append({"type": "message", "role": "assistant", "content": content})
        items += [{"type": "function_call", "call_id": i, **call} for i, call in self.calls()]
        return {"status": "completed", "output": [{"id": mark("item"), **item} for item in items]}


class Chat(OpenAIStyle):
    def check(self, body, headers):
        ids, waiting = set(), set()
        for message in body["messages"]:
            content = message.get("content")
            kinds = {part["type"] for part in content} if isinstance(content, list) else set()
            if message["role"] == "tool":
                require(message["tool_call_id"] in waiting, "a result has no call")
                require(content is not None and kinds <= {"text"}, "a result holds only text")
                waiting.remove(message["tool_call_id"])
                continue
            require(not waiting, "each call needs its result at once")
            require(content or message.get("tool_calls"), "a message is empty")
            require(kinds <= {"text", "image_url", "file"}, "unknown part")
            reasoning = message.get("reasoning_content") or message.get("reasoning")
            require(not reasoning or reasoning.endswith(body["model"]), "foreign reasoning")
            for call in message.get("tool_calls", ()):
                self.check_call(call["id"], call["function"], 40, ids)
                waiting.add(call["id"])
        require(not waiting, "a call has no result")

    def answer(self, body, state):
        calls = [{"id": i, "type": "function", "function": call} for i, call in self.calls()]
        message = {"content": mark("kept") if self.turn.says else None, "tool_calls": calls}
        if self.turn.thinks:
            message["reasoning_content"] = f"{mark('thought')} {body['model']}"
        return {"choices": [{"message": {"role": "assistant", **message}, "finish_reason": "stop"}]}


class TextOnly(Chat):
    def check(self, body, headers):
        require(
            not list(vendor_rules.files_in(body)), "unknown variant `image_url`, expected `text`"
        )
        return super().check(body, headers)


class OpenRouter(Chat):
    def check(self, body, headers):
        details = [d for message in body["messages"] for d in message.get("reasoning_details", ())]
        require(all(each["signature"] == body["model"] for each in details), "foreign reasoning")
        return super().check(body, headers)

    def answer(self, body, state):
        reply = super().answer(body, state)
        message = reply["choices"][0]["message"]
        if text := message.pop("reasoning_content", None):
            detail = {"type": "reasoning.text", "text": text, "signature": body["model"]}
            message["reasoning_details"] = [detail]
        searches = {"web_search_requests": int(bool(self.turn.search))}
        return {**reply, "usage": {"server_tool_use_details": searches}}


class Gemini(Api):
    FILES = ("image/png", "image/jpeg", "application/pdf", "audio/wav")

    def __call__(self, request):
        model = re.search(r"models/(.*):", request.path)[1]
        try:
            self.check(request.json, model)
        except ValueError as broken:
            return gemini_error(400, str(broken))
        return self.answer(request.json, model)(request)

    def check(self, body, model):
        waiting, role, is_old = [], "model", "2.5" in model
        for turn in body["contents"]:
            parts = turn["parts"]
            require(parts and {"text": ""} not in parts, "a turn or a text is empty")
            calls = [part for part in parts if "functionCall" in part]
            results = [part["functionResponse"] for part in parts if "functionResponse" in part]
            require(
                [(r["id"], r["name"]) for r in results] == waiting, "each call needs its result"
            )
            require(len(results) in (0, len(parts)), "results must be alone in their turn")
            require(not calls or role == "user", "a call must follow a user's turn")
            require(is_old or not calls or "thoughtSignature" in calls[0], "a call is not signed")
            inside = [part for result in results for part in result.get("parts", ())]
            require(not (is_old and inside), "this model takes no files in a result")
            for part in (*parts, *inside):
                self.check_part(part, model)
            waiting = [(c["functionCall"]["id"], c["functionCall"]["name"]) for c in calls]
            role = turn["role"]
        require(role == "user", "the last turn must be the user's")

    def check_part(self, part, model):
        if signature := part.get("thoughtSignature"):
            signers = model.encode(), b"skip_thought_signature_validator"
            require(base64.b64decode(signature) in signers, "a signature is corrupted")
        if call := part.get("functionCall"):
            require(re.fullmatch(r"[A-Za-z_][\w.:-]{0,127}", call["name"], re.A), "illegal name")
        if file := part.get("inlineData"):
            require(file["mimeType"] in self.FILES, f"Unsupported MIME type: {file['mimeType']}")
            base64.b64decode(file["data"], validate=True)
        if file := part.get("fileData"):
            require(file["fileUri"].startswith("http") and file["mimeType"], "Invalid file URI")

    def answer(self, body, model):
        turn, metadata = self.turn, {}
        parts = [{"text": mark("thought"), "thought": True}] * turn.thinks
        parts += [{"text": mark("kept")}] * turn.says
        calls = [
            {"functionCall": {"id": call_id, "name": name, "args": {"gives": gives}}}
            for call_id, name, gives in turn.calls
        ]
        for part in calls[:1] or parts[-1:]:
            part["thoughtSignature"] = base64.b64encode(model.encode()).decode()
        if turn.search and turn.says:
            chunks = [{"web": {"uri": f"https://{mark('found')}.example"}}]
            metadata["groundingMetadata"] = {"webSearchQueries": ["a"], "groundingChunks": chunks}
        return gemini_reply(*parts, *calls, **metadata)


class Converse(Api):
    def __call__(self, request):
        self.model = converse_rules.model_of(request)
        try:
            for _, blocks in converse_rules.check_request(request):
                thoughts = [
                    block["reasoningContent"] for block in blocks if "reasoningContent" in block
                ]
                signers = {thought["reasoningText"]["signature"] for thought in thoughts}
                require(signers <= {self.model}, "foreign reasoning")
        except ValueError as broken:
            return Reply({"message": str(broken)}, 400)
        turn, blocks = self.turn, []
        if turn.thinks:
            thought = {"text": mark("thought"), "signature": self.model}
            blocks.append({"reasoningContent": {"reasoningText": thought}})
        if turn.search:
            found = {"text": mark("kept")}
            blocks += converse.hosted_blocks(
                "nova_grounding", {"query": "tides"}, found, mark("srv")
            )
        blocks += [{"text": mark("kept")}] * turn.says
        for call_id, name, gives in turn.calls:
            blocks.append(
                {"toolUse": {"toolUseId": call_id, "name": name, "input": {"gives": gives}}}
            )
        stop = "tool_use" if turn.calls else "end_turn"
        return converse.converse_reply(*blocks, finish=stop)(request)


TARGETS = {
    "anthropic:claude-sonnet-5-6": (Messages, {}),
    "anthropic:claude-opus-5-6": (Messages, {}),
    "openai:gpt-6.2-sol": (Responses, {}),
    "openai:gpt-5.4": (Chat, {"OPENAI_API": "completions"}),
    "openrouter:anthropic/claude-sonnet-5.6": (OpenRouter, {}),
    "compatible:local-model": (Chat, {}),
    "gemini:gemini-4-hydrogen": (Gemini, {}),
    "gemini:gemini-2.5-flash": (Gemini, {"GOOGLE_GENAI_USE_VERTEXAI": "true"}),
    "bedrock:global.anthropic.claude-sonnet-5-6": (Converse, {}),
    "bedrock:us.amazon.nova-2-lite-v1:0": (Converse, {}),
    "bedrock:us.meta.llama4-scout-17b-instruct-v1:0": (Converse, {}),
}


class Target:
    """A client, and the server that plays its API."""

    def __init__(self, name, kind, env, opened):
        self.api, prefix = kind(), name.partition(":")[0].upper()
        self.server = opened.enter_context(ScriptedServer(default=self.api))
        env = {**env, f"{prefix}_API_KEY": "fake", f"{prefix}_BASE_URL": self.server.url}
        self.client = opened.enter_context(build_client(Settings.from_env(env, model=name)))

    def take(
        self,
        saved,
        turn,
        prompt=None,
        *,
        tools=(look_up,),
        search=True,
        may_learn=False,
        **arguments,
    ):
        """Load a transcript, make one model call, run its tools, and return it saved again."""
        transcript = Transcript.model_validate_json(saved)
        last = transcript.messages[-1] if transcript.messages else None
        if prompt or not last or (last.role == "assistant" and last.stop_reason != "paused"):
            transcript.add_user_message(prompt or mark("kept"))
        searches = search and "web_search" in self.client.hosted_tools
        tools = [*tools, *[HostedTool(kind="web_search")] * searches]
        self.api.turn = turn if searches else turn._replace(search=None)
        self.server.requests.clear()
        with suppress(LoopBudgetExceeded):
            Agent(tools, client=self.client, max_iterations=1, **arguments).converse(transcript)
        *self.refused, self.sent = self.server.requests
        assert may_learn or not self.refused
        return transcript.model_dump_json()
