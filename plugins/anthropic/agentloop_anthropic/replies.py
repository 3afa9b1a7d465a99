"""Reads a whole Messages reply: its parts, and the blocks that replay it."""

from agentloop.errors import ContextLengthExceeded, ResponseInvalid
from agentloop.provider import ModelRequest, StopReason
from agentloop.transcript import Citation, HostedToolPart, Part, Source, TextPart, ThinkingPart
from agentloop.wire import Decoded, Json, safe_name, tool_call
from agentloop.wire.text_calls import with_call_in_text_failed
from agentloop.wire.think_tags import with_thinking_apart
from agentloop_anthropic import hosted
from agentloop_anthropic.models import traits_of
from agentloop_anthropic.replay import THINKING
from agentloop_anthropic.usage import read_usage

_STOP_REASONS: dict[str | None, StopReason] = {
    "end_turn": StopReason.END_TURN,
    "tool_use": StopReason.END_TURN,  # ModelResponse makes it TOOL_USE if there is a call
    "max_tokens": StopReason.MAX_TOKENS,
    "stop_sequence": StopReason.STOP_SEQUENCE,
    "refusal": StopReason.REFUSAL,
    "pause_turn": StopReason.PAUSED,
    "schema_enforcement_failed": StopReason.ERROR,
    "server_timeout": StopReason.ERROR,
    # Gateways, and servers that copy the API, pass on the words of whatever is behind them.
    "stop": StopReason.END_TURN,
    "tool_calls": StopReason.END_TURN,
    "length": StopReason.MAX_TOKENS,
    "content_filter": StopReason.REFUSAL,
    "content_filtered": StopReason.REFUSAL,
    "guardrail_intervened": StopReason.REFUSAL,
    "sensitive": StopReason.REFUSAL,
    "abort": StopReason.ERROR,
    "error": StopReason.ERROR,
    "insufficient_system_resource": StopReason.ERROR,
    "malformed_model_output": StopReason.ERROR,
    "malformed_tool_use": StopReason.ERROR,
    "network_error": StopReason.ERROR,
}
_ENDS_IN_CALLS = ("tool_use", "tool_calls")
_NO_CALL_RUNS = (StopReason.MAX_TOKENS, StopReason.REFUSAL, StopReason.ERROR)


def decode(reply: Json, request: ModelRequest, *, think_tags: bool) -> Decoded:
    """Read a reply that reports no failure. With `think_tags`, its text may open with those."""
    reason = reply.get("stop_reason")
    if reason == "model_context_window_exceeded":
        raise ContextLengthExceeded(f"The reply filled the model's context window ({reason}).")
    if not isinstance(reply["content"], list):
        raise TypeError("content is not a list")
    _check_calls_are_whole(reply["content"], reason, request)
    reader = _Reader(request)
    for block in reply["content"]:
        reader.read(block)
    stop = _STOP_REASONS.get(reason, StopReason.UNKNOWN)
    parts, blocks = reader.parts, reader.blocks
    if think_tags:
        parts = with_thinking_apart(parts, cut=stop in _NO_CALL_RUNS)
    while blocks and blocks[-1]["type"] in THINKING:  # the API refuses a turn that ends so
        blocks.pop()
    state = {
        "container": reply.get("container"),
        "unpaired": bool(hosted.unpaired(blocks)),
        "bound": traits_of(reply.get("model") or "").bound,
    }
    decoded = Decoded(
        parts,
        [{"role": "assistant", "content": blocks}],
        stop,
        reason,
        read_usage(reply.get("usage")),
        reply.get("model"),
        {name: value for name, value in state.items() if value},
    )
    decoded = with_call_in_text_failed(decoded, request)
    for call in decoded.content[len(parts) :]:
        if call.type == "tool_call":  # its error result needs a block to answer
            blocks.append({"type": "tool_use", "id": call.id, "name": call.tool_name, "input": {}})
    return decoded


def _check_calls_are_whole(blocks: list[Json], reason: str | None, request: ModelRequest) -> None:
    """A call that was cut off before its first argument would run on the tool's defaults."""
    stop = _STOP_REASONS.get(reason)
    if reason in _ENDS_IN_CALLS or stop in _NO_CALL_RUNS:
        return
    for block in blocks:
        given = block.get("input")
        doubtful = given is None if stop else not given or str(given).isspace()
        if block["type"] == "tool_use" and doubtful:
            tools = (tool for tool in request.tools if tool.name == block.get("name"))
            if any(tool.parameters.get("properties") for tool in tools):
                raise ResponseInvalid(f"The reply ended ({reason}) before a call's arguments.")


class _Reader:
    """Collects parts and blocks. A block of an unknown type has no part, but is replayed."""

    def __init__(self, request: ModelRequest) -> None:
        self.parts: list[Part] = []
        self.blocks: list[Json] = []
        self._request = request
        self._seen: set[str] = set()
        self._waiting: dict[str, tuple[int, HostedToolPart]] = {}

    def read(self, block: Json) -> None:
        kind = block["type"]
        if kind == "text":
            if block["text"] == "":
                return  # the API writes empty blocks, but does not take them back
            citations = tuple(map(self._citation, block.get("citations") or ()))
            self.parts.append(TextPart(text=block["text"], citations=citations))
        elif kind in THINKING:
            text = block.get("thinking") or ""
            self.parts.append(ThinkingPart(text=text, redacted=kind != "thinking"))
        elif kind == "tool_use":
            call = tool_call(block.get("id"), block.get("name"), block.get("input"), self._seen)
            block = {**block, "id": call.id, "name": safe_name(call.tool_name)}
            block["input"] = call.arguments
            self.parts.append(call)
        elif kind == "server_tool_use":
            arguments = tool_call(block["id"], kind, block.get("input"), self._seen).arguments
            block = {**block, "input": arguments}
            self._waiting[block["id"]] = len(self.parts), (part := hosted.call_part(block))
            self.parts.append(part)
        elif hosted.is_call(block):  # of a tool that declares itself, and that the kit reads
            arguments = tool_call(block["id"], kind, block["input"], self._seen).arguments
            block = {**block, "input": arguments}
        elif block.get("tool_use_id") in self._waiting:
            place, part = self._waiting.pop(block["tool_use_id"])
            self.parts[place] = hosted.with_result(part, block)
        elif kind.endswith("_tool_result") and kind != "mcp_tool_result":
            self.parts.append(hosted.with_result(hosted.earlier_call(block, self._request), block))
        self.blocks.append(block)

    def _citation(self, citation: Json) -> Citation:
        title = citation.get("title") or citation.get("document_title")
        url = citation.get("url") or self._fetched_url(title)
        return Citation(url=url, title=title, quote=citation.get("cited_text"))

    def _fetched_url(self, title: str | None) -> str | None:
        """A fetched page is cited by title alone, which gives its URL if no other shares it."""
        earlier = [part for message in self._request.messages for part in message.content]
        pages: list[Source] = []
        for part in (*earlier, *self.parts):
            if part.type == "hosted_tool" and part.kind == "web_fetch":
                pages += part.sources
        urls = {page.url for page in pages if title and page.title == title}
        return urls.pop() if len(urls) == 1 else None
