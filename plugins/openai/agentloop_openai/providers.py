"""The factories behind the providers `openai` and `compatible`."""

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.wire import Endpoint, WireClient, join_url
from agentloop_openai.chat import ChatCodec, ChatQuirks

DEFAULT_MODEL = "gpt-6.2-sol"


@provider(
    "OpenAI",
    key="OPENAI_API_KEY",
    required=("OPENAI_API_KEY",),
    optional=("OPENAI_MODEL", "OPENAI_BASE_URL"),
)
def openai(settings: Settings) -> WireClient:
    """OpenAI's own API."""
    base = settings.url("OPENAI_BASE_URL", "https://api.openai.com/v1")
    headers = {"authorization": settings.secret("OPENAI_API_KEY").bearer()}
    model = settings.model or settings.require("OPENAI_MODEL", DEFAULT_MODEL)
    endpoint = Endpoint("openai", join_url(base, "/chat/completions"), headers, "OPENAI_API_KEY")
    codec = ChatCodec(model, ChatQuirks(max_tokens_field="max_completion_tokens"))
    return WireClient(codec, endpoint, settings)


@provider(
    "Any server that speaks Chat Completions",
    key="COMPATIBLE_API_KEY",
    required=("COMPATIBLE_BASE_URL", "COMPATIBLE_MODEL"),
    optional=("COMPATIBLE_API_KEY",),
)
def compatible(settings: Settings) -> WireClient:
    """Another server, with or without a key."""
    url, key = (
        join_url(settings.url("COMPATIBLE_BASE_URL"), "/chat/completions"),
        "COMPATIBLE_API_KEY",
    )
    headers = {"authorization": settings.secret(key).bearer()} if key in settings.env else {}
    codec = ChatCodec(settings.model or settings.require("COMPATIBLE_MODEL"), ChatQuirks())
    return WireClient(codec, Endpoint("compatible", url, headers, key), settings)
