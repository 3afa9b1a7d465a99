"""Reads what a reply used. A count that makes no sense is left out, and never costs the reply."""

from typing import Any

from agentloop.provider import Usage
from agentloop.wire import Json, count_at
from agentloop_gemini.hosted import queries_in
from agentloop_gemini.models import traits_of


def read_usage(reply: Json, model: str) -> Usage:
    """Thoughts, and what hosted tools gave the model, are reported apart from the other counts."""
    used = reply.get("usageMetadata")
    used = used if isinstance(used, dict) else {}
    thoughts = count_at(used, "thoughtsTokenCount")
    prompt = count_at(used, "promptTokenCount") or 0
    audio = _of_modality(used.get("promptTokensDetails"), "AUDIO")
    cached_audio = _of_modality(used.get("cacheTokensDetails"), "AUDIO")
    return Usage(
        input_tokens=prompt + (count_at(used, "toolUsePromptTokenCount") or 0),
        output_tokens=(count_at(used, "candidatesTokenCount") or 0) + (thoughts or 0),
        cache_read_tokens=count_at(used, "cachedContentTokenCount"),
        reasoning_tokens=thoughts,
        input_includes_cached=True,
        input_audio_tokens=max(audio - cached_audio, 0) or None,
        output_audio_tokens=_of_modality(used.get("candidatesTokensDetails"), "AUDIO") or None,
        output_image_tokens=_of_modality(used.get("candidatesTokensDetails"), "IMAGE") or None,
        web_searches=_searches(reply, model) or None,
        service_tier=_tier(used),
    )


def _searches(reply: Json, model: str) -> int:
    """Gemini 3 and later bill each query, and earlier models each reply that searched."""
    counts = [len(queries_in(candidate)) for candidate in reply.get("candidates") or ()]
    return sum(counts) if traits_of(model).version >= 3 else int(any(counts))


def _tier(used: Json) -> str | None:
    """Vertex says ON_DEMAND_FLEX where the developer API says flex."""
    tier = used.get("serviceTier") or used.get("trafficType")
    if not isinstance(tier, str) or "unspecified" in tier.lower():
        return None
    return tier.lower().removeprefix("on_demand").lstrip("_") or "standard"


def _of_modality(details: Any, modality: str) -> int:
    entries = [e for e in details if isinstance(e, dict)] if isinstance(details, list) else []
    return sum(count_at(e, "tokenCount") or 0 for e in entries if e.get("modality") == modality)
