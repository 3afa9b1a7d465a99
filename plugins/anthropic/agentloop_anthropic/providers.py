"""The factory behind the provider `anthropic`."""

from typing import Any, NamedTuple
from urllib.parse import urlsplit

from agentloop import Settings
from agentloop.discovery import provider
from agentloop.errors import ConfigurationError
from agentloop.wire import Endpoint, WireClient
from agentloop.wire.http.sdk import SdkTransport, is_sdk_client
from agentloop.wire.media import MediaRules
from agentloop.wire.truncation import is_self_hosted
from agentloop_anthropic.blocks import CLAUDE_MEDIA
from agentloop_anthropic.hosted import KINDS
from agentloop_anthropic.messages import MessagesCodec

DEFAULT_MODEL = "claude-sonnet-5-6"
API_VERSION = "2026-10-21"
PATH = "/v1/messages"
KEY = "ANTHROPIC_API_KEY"
OWN_HOSTS = ("api.anthropic.com",)


class _Cloud(NamedTuple):
    hosted_tools: frozenset[str]
    media: MediaRules


_INLINE_MEDIA = CLAUDE_MEDIA._replace(
    image_urls=False, document_urls=False, uploads_to=None, max_image_bytes=5 * 2**20
)
_BEDROCK = _Cloud(frozenset(), _INLINE_MEDIA._replace(max_request_bytes=20_000_000))
# By the name of the SDK's class.
_CLOUDS = {
    "AnthropicBedrock": _BEDROCK,
    "AnthropicBedrockMantle": _BEDROCK,
    "AnthropicFoundry": _Cloud(KINDS, CLAUDE_MEDIA),
    "AnthropicVertex": _Cloud(
        frozenset({"web_search"}), _INLINE_MEDIA._replace(max_request_bytes=30_000_000)
    ),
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
    base = urlsplit(settings.url("ANTHROPIC_BASE_URL", "https://api.anthropic.com"))
    url = base._replace(path=base.path.removesuffix(PATH).removesuffix("/v1") + PATH).geturl()
    headers = {"authorization": settings.secret(KEY).bearer(), "anthropic-version": API_VERSION}
    endpoint = Endpoint("anthropic", url, headers, KEY, KINDS, own_hosts=OWN_HOSTS)
    return WireClient(MessagesCodec(model, self_hosted=is_self_hosted(url)), endpoint, settings)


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
        hosted_tools=_CLOUDS[cloud].hosted_tools if cloud else KINDS,
        request_id_headers=("request-id", "x-request-id", "x-amzn-requestid"),
        own_hosts=OWN_HOSTS,
    )
    headers = {name.lower(): v for name, v in client.default_headers.items() if isinstance(v, str)}
    codec = MessagesCodec(
        model,
        cloud=bool(cloud),
        betas=headers.get("anthropic-beta", ""),
        self_hosted=is_self_hosted(transport.url),
    )
    if cloud:
        codec.media = _CLOUDS[cloud].media
    if cloud == "AnthropicBedrock":
        codec.searches_tools = False
    return WireClient(codec, endpoint, settings, transport)


def _forward(request: Any, call_next: Any) -> Any:
    return call_next(request)


async def _forward_async(request: Any, call_next: Any) -> Any:
    return await call_next(request)
