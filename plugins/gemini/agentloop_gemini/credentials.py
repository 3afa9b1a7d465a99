"""Access tokens for Vertex, from google-auth. Nothing is looked up before the first request."""

import re
import warnings
from collections.abc import Mapping
from threading import Lock
from typing import Any

import google.auth
import requests
from google.auth import exceptions
from google.auth.credentials import Credentials, with_scopes_if_required
from google.auth.transport.requests import Request

from agentloop.errors import AuthError, ProviderError, ProviderUnavailable
from agentloop.wire import HttpRequest

SCOPES = ("https://www.googleapis.com/auth/cloud-platform",)

_ADVICE = (
    "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS to a "
    "key file."
)


class AccessTokens:
    """Gives each request a token that is still valid. It serves as `Endpoint.credentials`.

    Args:
        credentials: Those to use.
        key_file: Or else where to read them. With neither, google-auth finds the default ones.
    """

    def __init__(self, credentials: Credentials | None, key_file: str | None) -> None:
        self._credentials: Any = credentials and with_scopes_if_required(credentials, SCOPES)  # type: ignore[no-untyped-call]
        self._key_file = key_file
        self._refreshing = Lock()

    def __call__(self, request: HttpRequest) -> dict[str, str]:
        """The token, and the project that pays if the credentials name one."""
        headers: dict[str, str] = {}
        try:
            with self._refreshing:
                if not (self._credentials and self._credentials.valid):
                    self._refresh()
                self._credentials.apply(headers)
        except exceptions.GoogleAuthError as error:
            raise self._explained(error) from None
        return headers

    def renew(self, refused: Mapping[str, str]) -> None:
        """Replace a token that Vertex has refused, unless another run has done so already."""
        try:
            with self._refreshing:
                if refused.get("authorization") == f"Bearer {self._credentials.token}":
                    self._refresh()
        except exceptions.GoogleAuthError as error:
            raise self._explained(error) from None

    def _refresh(self) -> None:
        with requests.Session() as session:
            transport = Request(session)
            self._credentials = self._credentials or self._find(transport)
            self._credentials.refresh(transport)

    def _find(self, transport: Request) -> Any:
        if self._key_file is None:
            return google.auth.default(SCOPES, transport)[0]
        # The warning is for files from strangers. google-auth hides it too for this variable.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return google.auth.load_credentials_from_file(  # type: ignore[no-untyped-call]
                self._key_file, SCOPES, request=transport
            )[0]

    def _explained(self, error: exceptions.GoogleAuthError) -> ProviderError:
        """Google's own text is left out, since it can quote a token or a key."""
        kind: type[ProviderError] = AuthError
        if isinstance(error, exceptions.TransportError) or error.retryable:
            kind, message = ProviderUnavailable, "Google's token service gave no answer."
        elif not isinstance(error, exceptions.DefaultCredentialsError):
            code = re.search(r"\b(invalid|unauthorized|access)_[a-z_]+(?=:)", str(error))
            reason = code[0] if code else type(error).__name__
            message = f"Google refused the credentials ({reason}). {_ADVICE}"
        elif self._key_file:
            message = "GOOGLE_APPLICATION_CREDENTIALS names no readable file of credentials."
        else:
            message = f"No Google credentials were found. {_ADVICE}"
        return kind(message, phase="connect", request_sent=False)
