"""Reads a whole Converse reply: its parts, its usage, and the blocks that replay it."""

import re

from pydantic_core import to_json

from agentloop.errors import ContextLengthExceeded, ResponseInvalid
from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.record import well_formed
from agentloop.transcript import Citation, HostedToolPart, ImagePart, Part, TextPart, ThinkingPart
from agentloop.wire import Decoded, Json, count_at, safe_name, text_at, tool_call, value_at
from agentloop.wire.text_calls import with_call_in_text_failed
from agentloop.wire.think_tags import with_thinking_apart
from agentloop_bedrock.blocks import turn
from agentloop_bedrock.models import HOSTED_KINDS

SERVER_TOOL = "server_tool_use"
UNFIT_FOR_REPLAY = "unfit"
"""Marks, in `Origin.state`, a turn that must be rebuilt from its parts."""

_LEGAL_ID = re.compile(r"[A-Za-z0-9_.:-]{1,64}")
_STOP_REASONS = {
    "end_turn": StopReason.END_TURN,
    "tool_use": StopReason.END_TURN,  # ModelResponse makes it TOOL_USE if there is a call
    "max_tokens": StopReason.MAX_TOKENS,
    "stop_sequence": StopReason.STOP_SEQUENCE,
    "guardrail_intervened": StopReason.REFUSAL,
    "content_filtered": StopReason.REFUSAL,
    "malformed_model_output": StopReason.ERROR,
    "malformed_tool_use": StopReason.ERROR,
    # Claude's own words, should Bedrock pass one on.
    "refusal": StopReason.REFUSAL,
    "schema_enforcement_failed": StopReason.ERROR,
    "server_timeout": StopReason.ERROR,
}
_NO_CALL_RUNS = (StopReason.MAX_TOKENS, StopReason.REFUSAL, StopReason.ERROR)
_HOSTED_ARGUMENTS = {"snippet": "code"}


def decode(reply: Json, request: ModelRequest, *, think_tags: bool) -> Decoded:
    """Read a reply. With `think_tags`, its text may open with those."""
    reason = reply["stopReason"]
    if reason == "model_context_window_exceeded":
        raise ContextLengthExceeded(f"The reply filled the model's context window ({reason}).")
    stop = _STOP_REASONS.get(reason, StopReason.UNKNOWN)
    broken_off = stop in _NO_CALL_RUNS
    if broken_off:  # there may be no message at all
        content = value_at(reply, "output", "message", "content") or []
    else:
        content = reply["output"]["message"]["content"]
        _check_calls_are_whole(content, reason, request)
    reader = _Reader()
    for block in content:
        reader.read(block)
    parts = with_thinking_apart(reader.parts, cut=broken_off) if think_tags else reader.parts
    routed_to = text_at(reply, "trace", "promptRouter", "invokedModelId")
    raw = [turn("assistant", reader.blocks)]
    state = {} if reader.is_fit_for_replay() else {UNFIT_FOR_REPLAY: True}
    decoded = Decoded(parts, raw, stop, reason, read_usage(reply), routed_to, state)
    decoded = with_call_in_text_failed(decoded, request)
    for call in decoded.content[len(parts) :]:
        if call.type == "tool_call":  # its error result needs a block to answer
            use = {"toolUseId": call.id, "name": call.tool_name, "input": {}}
            reader.blocks.append({"toolUse": use})
    return decoded


def _check_calls_are_whole(blocks: list[Json], reason: str, request: ModelRequest) -> None:
    """A call that was cut off before its first argument would run on the tool's defaults."""
    for call in (block["toolUse"] for block in blocks if "toolUse" in block):
        given = call.get("input")
        if given is None or (not given and reason not in ("tool_use", "end_turn")):
            tools = (tool for tool in request.tools if tool.name == call.get("name"))
            if any(tool.parameters.get("properties") for tool in tools):
                raise ResponseInvalid(f"The reply ended ({reason}) before a call's arguments.")


class _Reader:
    """Collects parts, and blocks as the API takes them from a client."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.blocks: list[Json] = []
        self._seen: set[str] = set()
        self._waiting: dict[str, tuple[int, HostedToolPart]] = {}

    def read(self, block: Json) -> None:
        if "text" in block:
            self._text(block["text"], ())
        elif cited := block.get("citationsContent"):
            text = "".join(piece["text"] for piece in cited.get("content") or ())
            self._text(text, tuple(map(_citation, cited.get("citations") or ())))
        elif reasoning := block.get("reasoningContent"):
            self._reasoning(reasoning)
        elif "toolUse" in block:
            self._call(block["toolUse"])
        elif "toolResult" in block:
            self._hosted_result(block["toolResult"])
        elif data := block.get("image", {}).get("source", {}).get("bytes"):
            self.parts.append(ImagePart(data=data, media_type=f"image/{block['image']['format']}"))
            # Only a user's turn may hold one.
            self.blocks.append({"text": "[The generated image is not shown.]"})
        elif block.keys() - {"citationsContent", "reasoningContent", "image"}:
            self.blocks.append(block)  # of a kind that has no part, but is replayed

    def is_fit_for_replay(self) -> bool:
        """Models make up ids that Converse refuses, and a cut leaves hosted calls unanswered."""
        return not self._waiting and all(map(_LEGAL_ID.fullmatch, self._seen))

    def _text(self, text: str, citations: tuple[Citation, ...]) -> None:
        if text:
            self.parts.append(TextPart(text=text, citations=citations))
        elif citations and self.parts and (last := self.parts[-1]).type == "text":
            # Nova gives the sources of a passage in a block after it.
            self.parts[-1] = last.model_copy(update={"citations": last.citations + citations})
        if text.strip():
            self.blocks.append({"text": text})
        elif self.blocks and "text" in self.blocks[-1]:
            # A blank block is refused, but this one keeps two passages apart.
            self.blocks[-1] = {"text": self.blocks[-1]["text"] + text}

    def _reasoning(self, reasoning: Json) -> None:
        if sealed := reasoning.get("redactedContent"):
            self.parts.append(ThinkingPart(text="", redacted=True))
            self.blocks.append({"reasoningContent": {"redactedContent": sealed}})
            return
        given = reasoning.get("reasoningText") or {}
        text, signature = given.get("text") or "", given.get("signature")
        if text or signature:
            fields = {"text": text, "signature": signature} if signature else {"text": text}
            self.parts.append(ThinkingPart(text=text))
            self.blocks.append({"reasoningContent": {"reasoningText": fields}})

    def _call(self, use: Json) -> None:
        call = tool_call(use.get("toolUseId"), use.get("name"), use.get("input"), self._seen)
        fields = {"toolUseId": call.id, "name": safe_name(call.tool_name), "input": call.arguments}
        if use.get("type") != SERVER_TOOL:
            self.parts.append(call)
            self.blocks.append({"toolUse": fields})
            return
        kind = HOSTED_KINDS.get(call.tool_name, call.tool_name)
        arguments = {_HOSTED_ARGUMENTS.get(name, name): v for name, v in call.arguments.items()}
        hosted = HostedToolPart(kind=kind, id=call.id, arguments=arguments)
        self._waiting[call.id] = len(self.parts), hosted
        self.parts.append(hosted)
        self.blocks.append({"toolUse": {**fields, "type": SERVER_TOOL}})

    def _hosted_result(self, result: Json) -> None:
        if result.get("toolUseId") not in self._waiting:
            return
        place, call = self._waiting.pop(result["toolUseId"])
        pieces = result.get("content") or ()
        failed = result.get("status") == "error" or any(map(_reports_failure, pieces))
        outcome = {"output": well_formed("".join(map(_output, pieces))), "is_error": failed}
        self.parts[place] = call.model_copy(update=outcome)
        self.blocks.append({"toolResult": result})


def _output(piece: Json) -> str:
    if "json" not in piece:
        return str(piece.get("text") or "")
    value = piece["json"]
    if isinstance(value, dict) and "stdOut" in value:
        return f"{value['stdOut'] or ''}{value.get('stdErr') or ''}"
    return to_json(value).decode()


def _reports_failure(piece: Json) -> bool:
    value = piece.get("json")
    return isinstance(value, dict) and bool(value.get("isError") or value.get("exitCode"))


def _citation(citation: Json) -> Citation:
    page = (citation.get("location") or {}).get("web") or {}
    source = citation.get("source") or ""
    return Citation(
        url=page.get("url") or (source if "://" in source else None),
        title=citation.get("title"),
        quote="".join(each.get("text", "") for each in citation.get("sourceContent") or ()) or None,
    )


def read_usage(reply: Json) -> Usage:
    """What a reply used. A count that makes no sense is left out, and never costs the reply."""
    usage = reply.get("usage")
    details = value_at(usage, "cacheDetails")
    entries = details if isinstance(details, list) else ()
    hour = [count_at(each, "inputTokens") or 0 for each in entries if text_at(each, "ttl") == "1h"]
    latency = text_at(reply, "performanceConfig", "latency")
    return Usage(
        input_tokens=count_at(usage, "inputTokens") or 0,
        output_tokens=count_at(usage, "outputTokens") or 0,
        cache_read_tokens=count_at(usage, "cacheReadInputTokens"),
        cache_write_tokens=count_at(usage, "cacheWriteInputTokens"),
        cache_write_1h_tokens=sum(hour) or None,
        service_tier=text_at(reply, "serviceTier", "type"),
        speed="optimized" if latency == "optimized" else None,
    )
