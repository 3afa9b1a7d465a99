"""OAuth for a server, on the SDK's flows. Tokens stay in a file that only this user can read."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import httpx2
from mcp.client import oauth
from platformdirs import user_data_path

from agentloop_mcp.config import OAuthConfig, ServerConfig
from agentloop_mcp.elicitation import call_back
from agentloop_mcp.settings import ConnectionSettings


class _TokenStore(oauth.FileOAuthStore):
    """Makes no file until there is something to keep, since most servers need no sign-in."""

    def __init__(self) -> None:
        home = os.environ.get("AGENTLOOP_HOME", "").strip()
        data = Path(home).expanduser().absolute() if home else user_data_path("agentloop", False)
        self._folder = data / "mcp-tokens"
        super().__init__(self._folder, encryption_key=None)

    async def get(self, key: oauth.StoreKey) -> str | None:
        return await super().get(key) if os.path.isdir(self._folder) else None  # noqa: ASYNC240


def uses_oauth(server: ServerConfig) -> bool:
    """A token would replace the credentials that the config gives."""
    has_own = "authorization" in map(str.lower, server.headers) or httpx2.URL(server.url).userinfo
    return bool(server.url) and server.oauth.enabled and not has_own


async def auth_for(
    server: ServerConfig,
    settings: ConnectionSettings,
    while_waiting: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> oauth.UserAuth:
    """Sends the server's token and refreshes it. `while_waiting` surrounds a person's sign-in."""

    async def open_url(url: str) -> None:
        await call_back(settings, settings.sign_in, url)

    async def authorize(auth: oauth.UserAuth, challenge: oauth.Challenge | None) -> None:
        with while_waiting():
            opener = open_url if callable(settings.sign_in) else None
            await oauth.authorize_in_browser(auth, challenge, open_url=opener)

    given = server.oauth
    is_service = given.grant_type == "client_credentials"
    store = oauth.InMemoryOAuthStore() if is_service else _TokenStore()
    issuer = given.issuer
    if given.client_id and not issuer:  # editors' configs name a client, but not its issuer
        anonymous = oauth.OAuthApp("agentloop", store=store).auth(server.url, user_id="local")
        issuer = (await anonymous.discover()).authorization_server.issuer
    app = oauth.OAuthApp(
        "agentloop",
        store=store,
        authorization_handler=authorize if settings.sign_in else None,
        client_metadata_url=given.client_metadata_url or None,
        server_settings={server.url: _server_settings(given, issuer)},
    )
    return app.auth(server.url, user_id="local")


def _server_settings(given: OAuthConfig, issuer: str) -> oauth.ServerSettings:
    client, is_service = None, given.grant_type == "client_credentials"
    if given.client_id:
        secret = given.client_secret or None
        client = oauth.RegisteredClient(
            issuer=issuer, client_id=given.client_id, client_secret=secret
        )
    redirect_uri = given.redirect_uri
    if given.callback_port and not redirect_uri:
        redirect_uri = f"http://localhost:{given.callback_port}/callback"
    return oauth.ServerSettings(
        client=client,
        issuer=issuer or None,
        grant=oauth.client_credentials if is_service else None,
        scopes=given.scopes or ([] if is_service else None),
        redirect_uri=redirect_uri or None,
        # Whoever registered a client in advance has also fixed its redirect URI.
        allow_fixed_redirect_uri=bool(redirect_uri or given.client_metadata_url),
    )


def explain(error: oauth.OAuthError, name: str) -> str:
    """What the user can do about it. The result holds the server's text, and is not scrubbed."""
    if isinstance(error, oauth.PreRegistrationRequiredError):
        return 'it takes only registered clients. Give yours as "oauth": {"clientId": ...}.'
    if isinstance(error, oauth.AuthorizationRequiredError):
        status = f"answered HTTP {error.response.status_code} and " if error.response else ""
        return (
            f"it {status}wants a sign-in ({error}). Run agentloop sign-in CONFIG {name}, "
            'pass sign_in=True, or give a token in its "headers".'
        )
    return f"the sign-in failed: {error}{f' ({error.description})' if error.description else ''}."
