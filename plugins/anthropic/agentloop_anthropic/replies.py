"""Reads a whole Messages reply: its parts, and the blocks that replay it."""

from agentloop.provider import ModelRequest, StopReason, Usage
from agentloop.transcript import Citation, HostedToolPart, Part, Source, TextPart, ThinkingPart
from agentloop.wire import Decoded, Json, safe_name, tool_call
from agentloop_anthropic import hosted
from agentloop_anthropic.models import traits_of

_STOP_REASONS: dict[str | None, StopReason] = {
    "end_turn": StopReason.END_TURN,
    "tool_use": StopReason.END_TURN,  # ModelResponse makes it TOOL_USE if there is a call
    "max_tokens": StopReason.MAX_TOKENS,
    "model_context_window_exceeded": StopReason.MAX_TOKENS,
    "stop_sequence": StopReason.STOP_SEQUENCE,
    "refusal": StopReason.REFUSAL,
    "pause_turn": StopReason.PAUSED,
    "schema_enforcement_failed": StopReason.ERROR,
}
_THINKING = ("thinking", "redacted_thinking")


def decode(reply: Json, request: ModelRequest) -> Decoded:
    """Read a reply that reports no failure."""
    if not isinstance(reply["content"], list):
        raise TypeError("content is not a list")
    reader = _Reader(request)
    for block in reply["content"]:
        reader.read(block)
    reason, blocks = reply.get("stop_reason"), reader.blocks
    while blocks and blocks[-1]["type"] in _THINKING:  # the API refuses a turn that ends so
        blocks.pop()
    state = {
        "container": reply.get("container"),
        "unpaired": bool(hosted.unpaired(blocks)),
        "bound": traits_of(reply.get("model") or "").bound,
    }
    return Decoded(
        reader.parts,
        [{"role": "assistant", "content": blocks}],
        _STOP_REASONS.get(reason, StopReason.UNKNOWN),
        reason,
        _usage(reply.get("usage") or {}),
        reply.get("model"),
        {name: value for name, value in state.items() if value},
    )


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
        elif kind in _THINKING:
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


def _usage(usage: Json) -> Usage:
    return Usage(
        input_tokens=usage.get("input_tokens") or 0,
        output_tokens=usage.get("output_tokens") or 0,
        cache_read_tokens=usage.get("cache_read_input_tokens"),
        cache_write_tokens=usage.get("cache_creation_input_tokens"),
        reasoning_tokens=(usage.get("output_tokens_details") or {}).get("thinking_tokens"),
    )
