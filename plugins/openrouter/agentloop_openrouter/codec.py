"""What OpenRouter adds to Chat Completions: cost, cache markers, hosted tools and error details."""

from typing import Any

from agentloop_openai import ChatCodec, Quirks
from agentloop_openai.codec import approximate, hosted_options
from agentloop_openai.failures import error_detail
from agentloop_openai.usage import count

from agentloop.errors import BadRequestError, ProviderError
from agentloop.provider import HostedTool, ModelRequest, Usage
from agentloop.transcript import HostedToolPart, Message, Part, Source
from agentloop.wire import Decoded, Items, Json, error_message
from agentloop.wire.media import COMMON_IMAGES, MediaRules
from agentloop.wire.schemas import SchemaRules, StrictRules

HOSTED_TOOLS = {
    "web_search": ("allowed_domains", "blocked_domains", "max_uses", "location"),
    "web_fetch": ("allowed_domains", "blocked_domains", "max_uses", "max_content_tokens"),
}
"""Each kind, with its options."""

# A request may reach any vendor, so it is strict only by rules that all of them share.
_QUIRKS = Quirks(
    strict=StrictRules(), output="grammar", documents="file_or_url", media=MediaRules(COMMON_IMAGES)
)
_CLAUDE_QUIRKS = _QUIRKS._replace(
    media=MediaRules(
        COMMON_IMAGES, max_files=100, many_images=(20, 2000), max_request_bytes=20_000_000
    ),
    schemas=SchemaRules(property_names=r"[A-Za-z0-9_.-]{1,64}"),
)
_MAX_HOSTED_CALLS = 1000
# A marker finds an earlier cache entry only this many blocks back, and Bedrock counts every call
# and result as one.
_BLOCKS_LOOKED_BACK = 20
_CACHE_SECONDS = 300


class _Marked(Message):
    """The message that ended the previous request, and is to have a cache marker again."""


class OpenRouterCodec(ChatCodec):
    """Chat Completions, for one model or alias on OpenRouter."""

    def __init__(self, model: str) -> None:
        self._is_claude = "anthropic/" in model
        super().__init__(model, _CLAUDE_QUIRKS if self._is_claude else _QUIRKS)

    def adapt(self, request: ModelRequest) -> ModelRequest:
        """After a wide turn, single out the message at which the last cache entry ends."""
        request = super().adapt(request)
        if not self._caches(request):
            return request
        messages = request.messages
        turn = next((n for n in reversed(range(len(messages))) if messages[n].role != "user"), 0)
        if turn == 0 or sum(map(_blocks, messages[turn:])) < _BLOCKS_LOOKED_BACK:
            return request
        marked = _Marked.model_construct(**dict(messages[turn - 1]))
        changed = (*messages[: turn - 1], marked, *messages[turn:])
        return request.model_copy(update={"messages": changed})

    def encode_settings(self, request: ModelRequest, stream: bool) -> Json:
        """The fields that are set."""
        fields = super().encode_settings(request, stream)
        if effort := fields.pop("reasoning_effort", None):
            fields["reasoning"] = {"effort": effort}
        if "stop" in fields or fields.get("tool_choice") in ("none", "required"):
            # Otherwise the request may go to a host that passes over them.
            fields["provider"] = {"require_parameters": True}
        return fields

    def encode_tools(self, request: ModelRequest) -> Items:
        """Local tools, then hosted ones."""
        return [*super().encode_tools(request), *map(_hosted, request.hosted_tools)]

    def encode_preamble(self, request: ModelRequest) -> Items:
        """The system message, marked once it is likely to be used again."""
        items = super().encode_preamble(request)
        by_default = self._is_claude and request.cache is None
        reused = by_default and self.system_prompts.is_repeated(request, _CACHE_SECONDS)
        return _with_marker(items) if reused or self._caches(request) else items

    def encode_message(self, message: Message) -> Items:
        """The items for a message, with a marker if `adapt` singled it out."""
        items = super().encode_message(message)
        return _with_marker(items) if isinstance(message, _Marked) else items

    def mark_last(self, items: Items, request: ModelRequest) -> Items:
        """Mark the last part."""
        return _with_marker(items) if self._caches(request) else items

    def _caches(self, request: ModelRequest) -> bool:
        """By default, where a Claude conversation is likely to go on."""
        goes_on = bool(request.tools) or len(request.messages) > 1
        return self._is_claude and goes_on if request.cache is None else request.cache

    def cache_settings(self, request: ModelRequest) -> Json:
        """None: markers are all that a request can choose, and OpenRouter routes by the prompt."""
        return {}

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Add the hosted calls that the usage counts."""
        decoded = super().decode(reply, request)
        hosted = _hosted_calls(reply.get("usage") or {}, decoded, request)
        return decoded._replace(content=[*hosted, *decoded.content])

    def usage(self, reply: Any) -> Usage | None:
        """Add the cost and the searches."""
        if (tokens := super().usage(reply)) is None:
            return None
        usage = reply["usage"]
        if (cost := usage.get("cost")) is not None and usage.get("is_byok"):
            # With the user's own key, `cost` is OpenRouter's fee and the vendor bills the rest.
            cost += (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
        searches = count(_hosted_counts(usage), "web_search_requests")
        return Usage(**{**vars(tokens), "cost_usd": cost, "web_searches": searches})

    def error(self, body: Any, status: int | None = None) -> ProviderError:
        """Classify by the metadata too, which holds the upstream host's own words."""
        detail = error_detail(body)
        metadata, message = detail.get("metadata") or {}, error_message(body)
        if metadata.get("raw"):
            message = f"{message} ({metadata.get('provider_name', 'upstream')}: {metadata['raw']})"
        if "reasons" in metadata:  # moderation's 403, which is no fault of the key
            return BadRequestError(message)
        kind = metadata.get("error_type") or detail.get("type")
        error = super().error(
            {"code": detail.get("code"), "type": kind, "message": message}, status
        )
        if isinstance(advice := (detail.get("availability") or {}).get("retryable"), bool):
            error.retryable = advice
        return error


def _with_marker(items: Items) -> Items:
    """The items, with a marker on the last part that holds anything."""
    place = next((n for n in reversed(range(len(items))) if items[n].get("content")), None)
    if place is None:
        return items
    content = items[place]["content"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    marked = [*parts[:-1], {**parts[-1], "cache_control": {"type": "ephemeral"}}]
    return [*items[:place], {**items[place], "content": marked}, *items[place + 1 :]]


def _blocks(message: Message) -> int:
    """A result's files follow it as blocks of their own, after a label."""
    files = [len(result.media) + 1 for result in message.tool_results if result.media]
    return len(message.content) + sum(files)


def _hosted_counts(usage: Json) -> Json:
    return usage.get("server_tool_use_details") or usage.get("server_tool_use") or {}


def _hosted(tool: HostedTool) -> Json:
    parameters = dict(hosted_options(tool, HOSTED_TOOLS[tool.kind]))
    if "location" in parameters:
        parameters["user_location"] = approximate(parameters.pop("location"))
    if tool.kind == "web_search" and "blocked_domains" in parameters:
        parameters["excluded_domains"] = parameters.pop("blocked_domains")
    declared = {"type": f"openrouter:{tool.kind}"}
    return {**declared, "parameters": parameters} if parameters else declared


def _hosted_calls(usage: Json, decoded: Decoded, request: ModelRequest) -> list[Part]:
    """OpenRouter gives only their number, so the last one is credited with all that is cited."""
    counts = _hosted_counts(usage)
    searches = count(counts, "web_search_requests") or 0
    kinds = ["web_search"] * min(searches, _MAX_HOSTED_CALLS)
    if any(tool.kind == "web_fetch" for tool in request.hosted_tools):
        others = (counts.get("tool_calls_executed") or 0) - searches
        kinds[:0] = ["web_fetch"] * min(
            counts.get("web_fetch_requests") or others, _MAX_HOSTED_CALLS
        )
    if not kinds:
        return []
    cited = [c for part in decoded.content if part.type == "text" for c in part.citations]
    sources = tuple(dict.fromkeys(Source(url=each.url, title=each.title) for each in cited))
    last = HostedToolPart(kind=kinds.pop(), sources=sources)
    return [*(HostedToolPart(kind=kind) for kind in kinds), last]
