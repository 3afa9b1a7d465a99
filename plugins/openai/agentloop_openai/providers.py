"""The factories behind the providers `openai` and `compatible`."""

from dataclasses import replace

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.wire import WireClient
from agentloop.wire.truncation import is_self_hosted
from agentloop_openai.chat import ChatCodec
from agentloop_openai.client import MaxTokensFallback
from agentloop_openai.endpoints import CHAT_PATH, RESPONSES_PATH, find_endpoint
from agentloop_openai.models import model_named
from agentloop_openai.quirks import OPENAI, quirks_at
from agentloop_openai.responses import HOSTED_TOOLS, ResponsesCodec

DEFAULT_MODEL = "gpt-6.2-sol"
DEFAULT_URL = "https://api.openai.com/v1"

_PATHS = {"responses": RESPONSES_PATH, "completions": CHAT_PATH}
_ACCOUNT_HEADERS = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}
_FEATURES = ("streaming", "reasoning", "images", "PDFs", "typed output", "SDK client")


@provider(
    "OpenAI, also on Azure",
    key="OPENAI_API_KEY",
    required=("OPENAI_API_KEY",),
    optional=(
        "OPENAI_MODEL",
        "OPENAI_BASE_URL",
        "OPENAI_API",
        *_ACCOUNT_HEADERS,
        "OPENAI_PROMPT_CHECK",
    ),
    features=(*_FEATURES, "caching", *sorted(HOSTED_TOOLS)),
)
def openai(settings: Settings) -> WireClient:
    """Responses or Chat Completions, with a key or through an SDK client."""
    path = _PATHS[settings.choice("OPENAI_API", _PATHS, "responses")]
    endpoint, transport = find_endpoint(settings, "openai", path, default_url=DEFAULT_URL)
    model = settings.model or settings.require("OPENAI_MODEL", DEFAULT_MODEL)
    if transport is None:  # an SDK client has an account of its own
        account = {h: settings.env[v] for v, h in _ACCOUNT_HEADERS.items() if v in settings.env}
        endpoint = replace(endpoint, headers={**endpoint.headers, **account})
    quirks = OPENAI._replace(may_cut_prompt=_checks_prompt(settings, "OPENAI", endpoint.url, model))
    if path == CHAT_PATH:
        return MaxTokensFallback(ChatCodec(model, quirks), endpoint, settings, transport)
    endpoint = replace(endpoint, hosted_tools=frozenset(HOSTED_TOOLS))
    return MaxTokensFallback(ResponsesCodec(model, quirks), endpoint, settings, transport)


@provider(
    "Any server that speaks Chat Completions",
    key="COMPATIBLE_API_KEY",
    required=("COMPATIBLE_BASE_URL", "COMPATIBLE_MODEL"),
    optional=("COMPATIBLE_API_KEY", "COMPATIBLE_PROMPT_CHECK"),
    features=_FEATURES,
)
def compatible(settings: Settings) -> WireClient:
    """Another server, with or without a key."""
    endpoint, transport = find_endpoint(settings, "compatible")
    model = settings.model or settings.require("COMPATIBLE_MODEL")
    checks = _checks_prompt(settings, "COMPATIBLE", endpoint.url, model)
    quirks = quirks_at(endpoint.url)._replace(may_cut_prompt=checks)
    return MaxTokensFallback(ChatCodec(model, quirks), endpoint, settings, transport)


def _checks_prompt(settings: Settings, prefix: str, url: str, model: str) -> bool | None:
    """Hosted services refuse a long prompt, also behind a local gateway, and never cut it."""
    choice = settings.choice(f"{prefix}_PROMPT_CHECK", ("auto", "on", "off"), "auto")
    if choice != "auto":
        return choice == "on"
    hosted = model_named(model).is_hosted or "Azure" in type(settings.http_client).__name__
    return True if is_self_hosted(url) and not hosted else None
