"""Usage and citations, which both APIs report alike under different names."""

from collections.abc import Iterable
from contextlib import suppress

from agentloop.provider import Usage
from agentloop.transcript import Citation
from agentloop.wire import Json

_CACHE_WRITES = ("cache_write_tokens", "created_cache_tokens", "cache_creation_input_tokens")


def read_usage(reply: Json, inputs: str, outputs: str) -> Usage | None:
    """Read the counts named `inputs` and `outputs`, with their details. Odd ones count as none."""
    if not (usage := _object(reply.get("usage"))):
        return None
    given, made = _object(usage.get(f"{inputs}_details")), _object(usage.get(f"{outputs}_details"))
    read, written = (
        count(usage, inputs, "input_tokens") or 0,
        count(usage, outputs, "output_tokens") or 0,
    )
    reasoning = count(made, "reasoning_tokens")
    # Gemini bills its thinking as output, but counts it only in the total.
    hidden = (count(usage, "total_tokens") or 0) - read - written
    hits = count(
        {**usage, **given}, "cached_tokens", "num_cached_tokens", "prompt_cache_hit_tokens"
    )
    if hits and hits > read:  # some gateways count as Anthropic does
        read, hidden = read + hits, hidden - hits
    if hidden > 0 and read:
        written, reasoning = written + hidden, reasoning or hidden
    stored = count({**usage, **given}, *_CACHE_WRITES)
    tier = reply.get("service_tier")
    return Usage(
        input_tokens=read,
        output_tokens=written,
        cache_read_tokens=hits,
        # OpenRouter counts the tokens that Gemini stores and then reads as both.
        cache_write_tokens=stored and min(stored, read - (hits or 0)),
        reasoning_tokens=reasoning,
        input_includes_cached=True,
        input_audio_tokens=count(given, "audio_tokens") or None,
        output_audio_tokens=count(made, "audio_tokens") or None,
        service_tier=tier if isinstance(tier, str) else None,
    )


def count(counts: Json, *names: str) -> int | None:
    """The first of these counts that is a number, even as text. A negative one is zero."""
    for name in names:
        if counts.get(name) is not None:
            with suppress(TypeError, ValueError, OverflowError):
                return max(int(counts[name]), 0)
    return None


def _object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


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
