"""vLLM, on your own server or on Modal, as agentloop providers."""

from agentloop_openai import ChatCodec, MaxTokensFallback, Quirks, find_endpoint
from agentloop_openai.endpoints import CHAT_PATH, api_url

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.errors import ConfigurationError
from agentloop.wire import Endpoint, WireClient
from agentloop.wire.schemas import StrictRules

__all__ = ["modal", "vllm"]

COLD_START_SECONDS = 900.0

_QUIRKS = Quirks(strict=StrictRules(), output="grammar", documents=None)
_FEATURES = ("streaming", "reasoning", "images", "typed output")
_PROXY_HEADERS = {"MODAL_PROXY_TOKEN_ID": "modal-key", "MODAL_PROXY_TOKEN_SECRET": "modal-secret"}


@provider(
    "A vLLM server",
    key="VLLM_API_KEY",
    required=("VLLM_BASE_URL", "VLLM_MODEL"),
    optional=("VLLM_API_KEY",),
    features=(*_FEATURES, "SDK client"),
)
def vllm(settings: Settings) -> WireClient:
    """A server with or without a key."""
    endpoint, transport = find_endpoint(settings, "vllm", versioned=True)
    codec = ChatCodec(settings.model or settings.require("VLLM_MODEL"), _QUIRKS)
    return MaxTokensFallback(codec, endpoint, settings, transport)


@provider(
    "A vLLM server on Modal",
    key="MODAL_PROXY_TOKEN_SECRET",
    required=("MODAL_ENDPOINT_URL", "MODAL_ENDPOINT_MODEL"),
    optional=(*_PROXY_HEADERS, "MODAL_API_KEY"),
    features=(*_FEATURES, "cold starts"),
)
def modal(settings: Settings) -> WireClient:
    """A deployment behind Modal's proxy tokens, vLLM's own key, both or neither."""
    url = api_url(settings.url("MODAL_ENDPOINT_URL"), CHAT_PATH, versioned=True)
    headers, keys = _proxy_headers(settings), " and ".join(_PROXY_HEADERS)
    if "MODAL_API_KEY" in settings.env:
        keys = f"MODAL_API_KEY, {keys}" if headers else "MODAL_API_KEY"
        headers["authorization"] = settings.secret("MODAL_API_KEY").bearer()
    endpoint = Endpoint(
        "modal", url, headers, keys, cold_start_seconds=COLD_START_SECONDS, own_hosts=()
    )
    codec = ChatCodec(settings.model or settings.require("MODAL_ENDPOINT_MODEL"), _QUIRKS)
    return MaxTokensFallback(codec, endpoint, settings)


def _proxy_headers(settings: Settings) -> dict[str, str]:
    if not any(variable in settings.env for variable in _PROXY_HEADERS):
        return {}
    for variable in _PROXY_HEADERS:
        if settings.secret(variable).startswith(("ak-", "as-")):
            raise ConfigurationError(
                f"{variable} holds a token of your Modal account. Create a proxy auth token, "
                "whose id starts with wk- and whose secret starts with ws-."
            )
    return {header: settings.secret(variable) for variable, header in _PROXY_HEADERS.items()}
