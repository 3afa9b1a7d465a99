"""Signs requests with Signature Version 4. botocore finds and refreshes the credentials.

botocore is imported where it is used, because that takes a fifth of a second and a program with
an API key needs none of this.
"""

from __future__ import annotations

from collections.abc import Mapping
from datetime import UTC, datetime
from threading import Lock
from typing import TYPE_CHECKING

from agentloop import Settings
from agentloop.errors import AuthError, ConfigurationError
from agentloop.wire import HttpRequest

if TYPE_CHECKING:
    from botocore.credentials import Credentials
    from botocore.session import Session

SIGNING_NAME = "bedrock"

_SESSION_VARIABLES = {
    "AWS_DEFAULT_PROFILE": "profile",
    "AWS_PROFILE": "profile",
    "AWS_CONFIG_FILE": "config_file",
    "AWS_SHARED_CREDENTIALS_FILE": "credentials_file",
}


class Signer:
    """An endpoint's `credentials`. It looks for none until the first request is sent."""

    def __init__(self, settings: Settings, region: str) -> None:
        self._env, self._region, self._lock = settings.env, region, Lock()
        self._credentials = _given_keys(settings)

    def __call__(self, request: HttpRequest) -> dict[str, str]:
        """The headers that sign one request."""
        from botocore.auth import SigV4Auth
        from botocore.awsrequest import AWSRequest

        keys = self._found().get_frozen_credentials()
        added = {"x-amz-date": datetime.now(UTC).strftime("%Y%m%dT%H%M%SZ")}
        if keys.token:
            added["x-amz-security-token"] = keys.token
        # Proxies rewrite the other headers at will.
        ours = {name: v for name, v in request.headers.items() if name.startswith("x-amz")}
        draft = AWSRequest(request.method, request.url, {**ours, **added}, request.body)
        draft.context["timestamp"] = added["x-amz-date"]
        # These are the steps of `add_auth`, which would write the session token to a debug log.
        auth = SigV4Auth(keys, SIGNING_NAME, self._region)
        text = auth.string_to_sign(draft, auth.canonical_request(draft))
        added["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={auth.scope(draft)}, "
            f"SignedHeaders={auth.signed_headers(auth.headers_to_sign(draft))}, "
            f"Signature={auth.signature(text, draft)}"
        )
        return added

    def _found(self) -> Credentials:
        if self._credentials is None:
            with self._lock:  # runs that start together assume a role once
                self._credentials = self._credentials or _from_chain(self._env, self._region)
        return self._credentials


def _given_keys(settings: Settings) -> Credentials | None:
    if not settings.env.keys() & {"AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"}:
        return None
    from botocore.credentials import Credentials

    token = settings.secret("AWS_SESSION_TOKEN") if "AWS_SESSION_TOKEN" in settings.env else None
    key_id, key = settings.secret("AWS_ACCESS_KEY_ID"), settings.secret("AWS_SECRET_ACCESS_KEY")
    return Credentials(key_id, key, token)


def _from_chain(env: Mapping[str, str], region: str) -> Credentials:
    session = _session(env)
    session.set_config_variable("region", region)  # where a role is assumed
    chain = session.get_component("credential_provider")
    chain.remove("env")  # keys come from the mapping that we were given, and never from the process
    if env.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        chain.remove("iam-role")
    if (credentials := session.get_credentials()) is None:
        raise AuthError(
            "No credentials were found. Set BEDROCK_API_KEY, AWS_PROFILE, or AWS_ACCESS_KEY_ID "
            "and AWS_SECRET_ACCESS_KEY.",
            phase="connect",
            request_sent=False,
        )
    return credentials


def profile_region(env: Mapping[str, str]) -> str | None:
    """The region in AWS's config file."""
    from botocore.exceptions import BotoCoreError

    try:
        region: str | None = _session(env).get_scoped_config().get("region")
    except BotoCoreError as error:
        raise ConfigurationError(f"The AWS profile cannot be read. {error}") from None
    return region


def _session(env: Mapping[str, str]) -> Session:
    from botocore.session import Session

    session = Session()
    for variable, name in _SESSION_VARIABLES.items():
        if variable in env:
            session.set_config_variable(name, env[variable])
    return session
