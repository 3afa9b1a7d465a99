"""The factory behind the provider `anthropic`."""

from typing import Any

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.errors import ConfigurationError
from agentloop.wire import Endpoint, WireClient
from agentloop.wire.http.sdk import SdkTransport, is_sdk_client
from agentloop_anthropic.hosted import KINDS
from agentloop_anthropic.messages import MessagesCodec

DEFAULT_MODEL = "claude-sonnet-5-6"
API_VERSION = "2026-10-21"
PATH = "/v1/messages"
KEY = "ANTHROPIC_API_KEY"

# The SDK's class for each cloud, and the hosted tools that are to be had there.
_CLOUDS = {
    "AnthropicBedrock": frozenset[str](),
    "AnthropicBedrockMantle": frozenset[str](),
    "AnthropicFoundry": KINDS,
    "AnthropicVertex": frozenset({"web_search"}),
}


@provider(
    "Anthropic's Claude, also on Bedrock, Vertex and Foundry",
    key=KEY,
    required=(KEY,),
    optional=("ANTHROPIC_MODEL", "ANTHROPIC_BASE_URL"),
    features=(
        "streaming",
        "reasoning",
        "caching",
        "images",
        "PDFs",
        "typed output",
        "SDK client",
        *sorted(KINDS),
    ),
)
def anthropic(settings: Settings) -> WireClient:
    """The Messages API, with a key or through the SDK client in `settings.http_client`."""
    model = settings.model or settings.require("ANTHROPIC_MODEL", DEFAULT_MODEL)
    if is_sdk_client(settings.http_client):
        return _through_sdk(settings.http_client, model, settings)
    base, mark, query = settings.url("ANTHROPIC_BASE_URL", "https://api.anthropic.com").partition(
        "?"
    )
    url = f"{base.removesuffix(PATH).removesuffix('/v1')}{PATH}{mark}{query}"
    headers = {"authorization": settings.secret(KEY).bearer(), "anthropic-version": API_VERSION}
    return WireClient(
        MessagesCodec(model), Endpoint("anthropic", url, headers, KEY, KINDS), settings
    )


def _through_sdk(client: Any, model: str, settings: Settings) -> WireClient:
    lineage = [kind.__name__ for kind in type(client).__mro__]
    classes = [name.removeprefix("Async") for name in lineage]
    cloud = next((name for name in classes if name in _CLOUDS), None)
    if not (cloud or "Anthropic" in classes):
        raise ConfigurationError(
            f"The provider anthropic cannot send through a {lineage[0]}: "
            "pass a client of the anthropic package, or choose another provider."
        )
    if cloud == "AnthropicBedrock":
        # Bedrock frames its streams in binary. The SDK makes them ordinary ones for a middleware.
        client = client.with_middleware(_forward if cloud in lineage else _forward_async)
    transport = SdkTransport(client, PATH)
    endpoint = Endpoint(
        "anthropic",
        transport.url,
        hosted_tools=_CLOUDS[cloud] if cloud else KINDS,
        request_id_headers=("request-id", "x-request-id", "x-amzn-requestid"),
    )
    headers = {name.lower(): v for name, v in client.default_headers.items() if isinstance(v, str)}
    codec = MessagesCodec(model, cloud=bool(cloud), betas=headers.get("anthropic-beta", ""))
    return WireClient(codec, endpoint, settings, transport)


def _forward(request: Any, call_next: Any) -> Any:
    return call_next(request)


async def _forward_async(request: Any, call_next: Any) -> Any:
    return await call_next(request)
