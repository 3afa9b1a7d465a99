"""Reads what a reply used. A count that makes no sense is left out, and never costs the reply."""

from typing import Any

from agentloop.provider import Usage
from agentloop.wire import count_at, text_at, value_at

# The top-level counts leave out the iterations of these types.
_BILLED_APART = ("compaction", "advisor_message")


def read_usage(usage: Any) -> Usage:
    """The `usage` of a reply."""
    iterations = value_at(usage, "iterations")
    listed = iterations if isinstance(iterations, list) else ()
    entries = [usage, *(entry for entry in listed if text_at(entry, "type") in _BILLED_APART)]

    def total(*path: str) -> int | None:
        counts = [count for entry in entries if (count := count_at(entry, *path)) is not None]
        return sum(counts) if counts else None

    region = text_at(usage, "inference_geo")
    return Usage(
        input_tokens=total("input_tokens") or 0,
        output_tokens=total("output_tokens") or 0,
        cache_read_tokens=total("cache_read_input_tokens"),
        cache_write_tokens=total("cache_creation_input_tokens"),
        cache_write_1h_tokens=total("cache_creation", "ephemeral_1h_input_tokens") or None,
        reasoning_tokens=total("output_tokens_details", "thinking_tokens"),
        web_searches=total("server_tool_use", "web_search_requests") or None,
        service_tier=text_at(usage, "service_tier"),
        speed=text_at(usage, "speed"),
        region=None if region == "not_available" else region,
    )
