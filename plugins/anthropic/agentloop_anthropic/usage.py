"""Reads what a reply used. A count that makes no sense is left out, and never costs the reply."""

import math
from typing import Any

from agentloop.provider import Usage
from agentloop.wire import Json

# The top-level counts leave out the iterations of these types.
_BILLED_APART = ("compaction", "advisor_message")


def read_usage(usage: Any) -> Usage:
    """The `usage` of a reply."""
    usage = _object(usage)
    iterations = usage.get("iterations")
    listed = map(_object, iterations) if isinstance(iterations, list) else ()
    entries = [usage, *(entry for entry in listed if entry.get("type") in _BILLED_APART)]

    def total(*path: str) -> int | None:
        counts = [count for entry in entries if (count := _count(entry, *path)) is not None]
        return sum(counts) if counts else None

    region = _word(usage.get("inference_geo"))
    return Usage(
        input_tokens=total("input_tokens") or 0,
        output_tokens=total("output_tokens") or 0,
        cache_read_tokens=total("cache_read_input_tokens"),
        cache_write_tokens=total("cache_creation_input_tokens"),
        cache_write_1h_tokens=total("cache_creation", "ephemeral_1h_input_tokens") or None,
        reasoning_tokens=total("output_tokens_details", "thinking_tokens"),
        web_searches=total("server_tool_use", "web_search_requests") or None,
        service_tier=_word(usage.get("service_tier")),
        speed=_word(usage.get("speed")),
        region=None if region == "not_available" else region,
    )


def _count(value: Any, *path: str) -> int | None:
    for name in path:
        value = _object(value).get(name)
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if 0 <= number < math.inf else None


def _object(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def _word(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None
