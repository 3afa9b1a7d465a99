"""OpenRouter as an agentloop provider."""

from dataclasses import replace

from agentloop_openai import MaxTokensFallback, find_endpoint

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.wire import WireClient
from agentloop_openrouter.codec import HOSTED_TOOLS, OpenRouterCodec

__all__ = ["openrouter"]

DEFAULT_MODEL = "~anthropic/claude-sonnet-latest"
DEFAULT_URL = "https://openrouter.ai/api/v1"


@provider(
    "Many vendors' models, through OpenRouter",
    key="OPENROUTER_API_KEY",
    required=("OPENROUTER_API_KEY",),
    optional=("OPENROUTER_MODEL", "OPENROUTER_BASE_URL"),
    features=(
        "streaming",
        "reasoning",
        "caching",
        "images",
        "PDFs",
        "typed output",
        "SDK client",
        "reported cost",
        *sorted(HOSTED_TOOLS),
    ),
)
def openrouter(settings: Settings) -> WireClient:
    """OpenRouter's Chat Completions."""
    endpoint, transport = find_endpoint(settings, "openrouter", default_url=DEFAULT_URL)
    endpoint = replace(
        endpoint,
        hosted_tools=frozenset(HOSTED_TOOLS),
        reports_cost=True,
        request_id_headers=("x-generation-id", "x-request-id"),
    )
    codec = OpenRouterCodec(settings.model or settings.require("OPENROUTER_MODEL", DEFAULT_MODEL))
    return MaxTokensFallback(codec, endpoint, settings, transport)
