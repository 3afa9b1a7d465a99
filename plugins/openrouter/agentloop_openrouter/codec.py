"""What OpenRouter adds to Chat Completions: cost, cache markers, hosted tools and error details."""

from typing import Any

from agentloop_openai import ChatCodec, Quirks
from agentloop_openai.codec import approximate, hosted_options
from agentloop_openai.failures import error_detail

from agentloop.errors import BadRequestError, ProviderError
from agentloop.provider import HostedTool, ModelRequest, Usage
from agentloop.transcript import HostedToolPart, Part, Source
from agentloop.wire import Decoded, Items, Json, error_message
from agentloop.wire.schemas import StrictRules

HOSTED_TOOLS = {
    "web_search": ("allowed_domains", "blocked_domains", "max_uses", "location"),
    "web_fetch": ("allowed_domains", "blocked_domains", "max_uses", "max_content_tokens"),
}
"""Each kind, with its options."""

# A request may reach any vendor, so it is strict only by rules that all of them share.
_QUIRKS = Quirks(strict=StrictRules(), output="grammar", documents="file_or_url")
_MAX_HOSTED_CALLS = 1000


class OpenRouterCodec(ChatCodec):
    """Chat Completions, for one model or alias on OpenRouter."""

    def __init__(self, model: str) -> None:
        super().__init__(model, _QUIRKS)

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
        """The system message, marked so that other conversations can share its cache."""
        return self.mark_last(super().encode_preamble(request), request)

    def mark_last(self, items: Items, request: ModelRequest) -> Items:
        """Mark the last part, by default where a Claude conversation is likely to go on."""
        goes_on = bool(request.tools) or len(request.messages) > 1
        wanted = "anthropic/" in self.model and goes_on if request.cache is None else request.cache
        if not (wanted and items and (content := items[-1].get("content"))):
            return items
        parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
        marked = [*parts[:-1], {**parts[-1], "cache_control": {"type": "ephemeral"}}]
        return [*items[:-1], {**items[-1], "content": marked}]

    def without_cache(self) -> None:
        """No markers are sent, which is all that a request can do."""

    def decode(self, reply: Json, request: ModelRequest) -> Decoded:
        """Add the cost, and the hosted calls that the usage counts."""
        decoded, usage = super().decode(reply, request), reply.get("usage") or {}
        if (cost := usage.get("cost")) is not None and usage.get("is_byok"):
            # With the user's own key, `cost` is OpenRouter's fee and the vendor bills the rest.
            cost += (usage.get("cost_details") or {}).get("upstream_inference_cost") or 0
        return decoded._replace(
            content=[*_hosted_calls(usage, decoded, request), *decoded.content],
            usage=Usage(**{**vars(decoded.usage), "cost_usd": cost}),
        )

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
    counts = usage.get("server_tool_use_details") or usage.get("server_tool_use") or {}
    searches = counts.get("web_search_requests") or 0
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
