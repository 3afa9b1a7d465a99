"""Usage and citations, which both APIs report alike under different names."""

from collections.abc import Iterable

from agentloop.provider import Usage
from agentloop.transcript import Citation
from agentloop.wire import Json


def read_usage(usage: Json, inputs: str, outputs: str) -> Usage:
    """Read the counts named `inputs` and `outputs`, with their details."""
    read, written = usage.get(inputs) or 0, usage.get(outputs) or 0
    cache = usage.get(f"{inputs}_details") or {}
    reasoning = (usage.get(f"{outputs}_details") or {}).get("reasoning_tokens")
    # Gemini bills its thinking as output, but counts it only in the total.
    if (hidden := (usage.get("total_tokens") or 0) - read - written) > 0 and read:
        written, reasoning = written + hidden, reasoning or hidden
    hits = cache.get("cached_tokens", usage.get("num_cached_tokens", usage.get("cached_tokens")))
    stored = cache.get("cache_write_tokens", cache.get("created_cache_tokens"))
    return Usage(
        input_tokens=read,
        output_tokens=written,
        cache_read_tokens=hits,
        # OpenRouter counts the tokens that Gemini stores and then reads as both.
        cache_write_tokens=stored and max(min(stored, read - (hits or 0)), 0),
        reasoning_tokens=reasoning,
        input_includes_cached=True,
    )


def read_citations(annotations: Iterable[Json] | None) -> tuple[Citation, ...]:
    """The pages and files that a text cites."""
    citations = []
    for annotation in annotations or ():
        cited = annotation.get("url_citation") or annotation
        url, title = cited.get("url"), cited.get("title") or cited.get("filename")
        if url or title:
            end = cited.get("end_index") or None  # OpenRouter gives 0 to 0 for no span
            start = cited.get("start_index") if end else None
            quote = cited.get("content")
            citations.append(Citation(url=url, title=title, quote=quote, start=start, end=end))
    return tuple(citations)
