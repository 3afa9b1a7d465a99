"""Sends through a vendor SDK's client that the user has configured, sync or async.

The SDK adds the address, credentials and signature. It does not retry, follow a redirect or read
the reply, so the codec, the error classes and the attempt log are the same as without it.
"""

import inspect
from collections.abc import Callable
from typing import Any

import httpx
from pydantic_core import from_json

from agentloop.errors import ProviderError
from agentloop.secret import chain_of, credentials_in
from agentloop.wire.http._transport import HttpRequest, Timeouts, Transport

# The SDKs share a generator. This is how their `with_streaming_response` asks for an unread body.
_UNREAD = {"X-Stainless-Raw-Response": "stream"}


def is_sdk_client(client: object) -> bool:
    """Whether `Settings.http_client` is for `SdkTransport`, and so needs no key variable."""
    return all(hasattr(client, name) for name in ("post", "base_url", "max_retries"))


class SdkTransport(Transport):
    """The transport for a `WireClient` whose `Endpoint` has this `url` and no credentials.

    Args:
        client: The SDK's client.
        path: As the SDK itself would post to it, such as "/chat/completions".
    """

    def __init__(self, client: Any, path: str) -> None:
        self._client, self._path = client, path
        self.is_async = inspect.iscoroutinefunction(client.post)
        self.url = f"{str(client.base_url).rstrip('/')}{path}"

    async def send(
        self, request: HttpRequest, timeouts: Timeouts, on_progress: Callable[[], None]
    ) -> httpx.Response:
        """Post through the SDK, and return the response behind its result or its error."""
        self.secrets = tuple(credentials_in(vars(self._client)))
        # Decoded, because the client of a cloud moves some of them into the URL.
        fields = from_json(request.body)
        options = {
            "headers": {**request.headers, **_UNREAD},
            "max_retries": 0,
            "follow_redirects": False,
            "timeout": timeouts.read,
        }
        stream = bool(fields.get("stream"))
        try:
            posted = self._client.post(
                self._path, body=fields, cast_to=object, options=options, stream=stream
            )
            response: httpx.Response = (await posted if self.is_async else posted).http_response
        except Exception as error:
            return _response_behind(error)
        return response


def _response_behind(error: Any) -> httpx.Response:
    """The response behind an error for a status. Any other error is raised."""
    if not hasattr(error, "request"):
        raise ProviderError(
            f"The SDK's client could not make the request. {type(error).__name__}: {error}",
            phase="connect",
            request_sent=False,
        ) from None
    responses = [found for cause in chain_of(error) if (found := getattr(cause, "response", None))]
    if not responses:
        raise error
    # The first is the SDK's copy, from which it may have stripped the credentials to scrub.
    response: httpx.Response = responses[0]
    response.request = responses[-1].request
    if 300 <= response.status_code < 400:
        raise ProviderError(
            "The server redirected. Give the SDK's client the final address as its base_url.",
            status_code=response.status_code,
            phase="redirect",
            request_sent=True,
        ) from None
    return response
