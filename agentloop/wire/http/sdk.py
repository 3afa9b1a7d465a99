"""Sends through a vendor SDK's client that the user has configured, sync or async.

The SDK adds the address, credentials and signature. It does not retry, follow a redirect or read
the reply, so the codec, the error classes and the attempt log are the same as without it.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json

from agentloop.errors import ProviderError
from agentloop.secret import chain_of, credentials_in
from agentloop.wire.http.borrowed import BorrowedTransport
from agentloop.wire.http.transport import Request

# Tokens and signatures change as time passes, and an error echoes only a recent one.
_MAX_SECRETS = 256
# The SDKs share a generator. This is how their `with_streaming_response` asks for an unread body.
_UNREAD = {"X-Stainless-Raw-Response": "stream"}


def is_sdk_client(client: object) -> bool:
    """Whether `Settings.http_client` is for `SdkTransport`, and so needs no key variable."""
    return all(hasattr(client, name) for name in ("post", "base_url", "max_retries"))


class SdkTransport(BorrowedTransport):
    """The transport for a `WireClient` whose `Endpoint` has this `url` and no credentials.

    Args:
        client: The SDK's client.
        path: As the SDK itself would post to it, such as "/chat/completions".
    """

    def __init__(self, client: Any, path: str) -> None:
        is_async = inspect.iscoroutinefunction(client.post)
        super().__init__(self._post_async if is_async else self._post)
        self._client, self._path = client, path
        self.url = f"{str(client.base_url).rstrip('/')}{path}"

    def _post(self, request: Request, seconds: float) -> Any:
        try:
            return self._response(self._begin(request, seconds).http_response)
        except Exception as error:
            return self._response(self._refusal(error))

    async def _post_async(self, request: Request, seconds: float) -> Any:
        try:
            return self._response((await self._begin(request, seconds)).http_response)
        except Exception as error:
            return self._response(self._refusal(error))

    def _begin(self, request: Request, seconds: float) -> Any:
        self._note_secrets(vars(self._client))
        # Decoded, because the client of a cloud moves some of them into the URL.
        fields = from_json(b"".join(request.body))
        headers = {name: value for name, value in request.headers.items() if name != "host"}
        options = {
            "headers": headers | _UNREAD,
            "max_retries": 0,
            "follow_redirects": False,
            "timeout": seconds,
        }
        stream = bool(fields.get("stream"))
        return self._client.post(
            self._path, body=fields, cast_to=object, options=options, stream=stream
        )

    def _response(self, response: Any) -> Any:
        self._note_secrets(response.request.headers)
        return response

    def _refusal(self, error: Exception) -> Any:
        """The response behind an error for a status. Any other error is raised."""
        if not hasattr(error, "request"):
            raise ProviderError(
                f"The SDK's client could not make the request. {type(error).__name__}: {error}",
                phase="connect",
                request_sent=False,
            ) from None
        if (response := getattr(error, "response", None)) is None:
            raise error
        for cause in chain_of(error):  # an SDK may strip the credentials from its own error
            if sent := getattr(getattr(cause, "response", None), "request", None):
                self._note_secrets(sent.headers)
        if 300 <= response.status_code < 400:
            raise ProviderError(
                "The server redirected. Give the SDK's client the final address as its base_url.",
                status_code=response.status_code,
                phase="redirect",
                request_sent=True,
            ) from None
        return response

    def _note_secrets(self, named: Mapping[str, object]) -> None:
        found = credentials_in(dict(named))
        self.secrets = tuple(dict.fromkeys((*found, *self.secrets)))[:_MAX_SECRETS]
