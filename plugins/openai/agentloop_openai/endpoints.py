"""From a provider's variables, or the user's SDK client, to where its requests go."""

from typing import Any
from urllib.parse import urlsplit

from agentloop import Settings
from agentloop.errors import ConfigurationError
from agentloop.wire import Endpoint, Transport
from agentloop.wire.http.sdk import SdkTransport, is_sdk_client

CHAT_PATH = "/chat/completions"
RESPONSES_PATH = "/responses"


def api_url(base: str, path: str, *, versioned: bool = False) -> str:
    """The URL of `path`, from a base that may be a bare address or the URL of either API.

    A bare address gets `/v1` if the server is known to be `versioned`, as self-hosted ones are.
    """
    parts = urlsplit(base)
    versioned = versioned or parts.scheme == "http" or parts.hostname == "api.openai.com"
    start = parts.path or ("/v1" if versioned else "")
    start = start.removesuffix(CHAT_PATH).removesuffix(RESPONSES_PATH)
    return parts._replace(path=f"{start}{path}").geturl()


def find_endpoint(
    settings: Settings,
    provider: str,
    path: str = CHAT_PATH,
    *,
    default_url: str | None = None,
    versioned: bool = False,
) -> tuple[Endpoint, Transport | None]:
    """The endpoint, and the transport if `http_client` is a client of the openai package.

    It reads `<PROVIDER>_BASE_URL` and `<PROVIDER>_API_KEY`. A provider with a `default_url` is a
    hosted one, and must have a key.
    """
    own_hosts = (urlsplit(default_url).netloc,) if default_url else ()
    if is_sdk_client(settings.http_client):
        transport = SdkTransport(_openai_client(settings.http_client, provider), path)
        return Endpoint(provider, transport.url, own_hosts=own_hosts), transport
    base = settings.url(f"{provider.upper()}_BASE_URL", default_url)
    key, headers = f"{provider.upper()}_API_KEY", {}
    if default_url or key in settings.env:
        headers["authorization"] = settings.secret(key).bearer()
    url = api_url(base, path, versioned=versioned)
    return Endpoint(provider, url, headers, key, own_hosts=own_hosts), None


def _openai_client(client: Any, provider: str) -> Any:
    if not any(kind.__module__.partition(".")[0] == "openai" for kind in type(client).__mro__):
        raise ConfigurationError(
            f"The provider {provider} cannot send through a {type(client).__name__}: "
            "pass a client of the openai package, or choose another provider."
        )
    return client
