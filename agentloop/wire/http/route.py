"""The way to a server, as the usual proxy and CA variables describe it."""

from __future__ import annotations

import ipaddress
import os
import re
from binascii import b2a_base64
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING
from urllib.parse import unquote_to_bytes, urlsplit

from agentloop.config import Environment
from agentloop.errors import ConfigurationError
from agentloop.secret import Secret
from agentloop.wire.http.transport import Url

if TYPE_CHECKING:
    import ssl


class Route:
    """The proxy and certificates for a URL. The process's variables fill in for those not given."""

    def __init__(self, url: Url, given: Mapping[str, str]) -> None:
        env = Environment(ChainMap(_relevant(given), _relevant(os.environ)))
        self.url, self.host, self.port = url, url.host, url.port
        self.first_hop = self.host, self.port
        self.proxy_headers: dict[str, str] | None = None
        self.secure_proxy: Url | None = None
        self._authorities = env.get("SSL_CERT_FILE"), env.get("SSL_CERT_DIR")
        self.tls = self.tls_context() if url.scheme == "https" else None
        variable = next((v for v in (f"{url.scheme.upper()}_PROXY", "ALL_PROXY") if v in env), None)
        exceptions = re.findall(r"[^\s,;]+", env.get("NO_PROXY", ""))
        if variable and not any(map(self._matches, exceptions)):
            self._use_proxy(variable, env)

    def tls_context(self) -> ssl.SSLContext:
        """Trusts the certificates that the variables name, or else certifi's."""
        return _tls_context(*self._authorities)

    def _use_proxy(self, variable: str, env: Environment) -> None:
        text = Secret(("" if "://" in env[variable] else "http://") + env[variable])
        try:
            proxy, parts = Url.parse(text), urlsplit(text)
            # A bare "/", "?" or "#" in a password makes the login look like the host and port.
            if "@" in text and parts.username is None:
                raise ValueError
        except ValueError:
            raise ConfigurationError(
                f"{variable} must be an http:// or https:// URL, with any login percent-encoded. "
                "For another kind of proxy, pass an httpx client as http_client."
            ) from None
        self.first_hop, self.proxy_headers = (proxy.host, proxy.port), {}
        self.secure_proxy = proxy if proxy.scheme == "https" else None
        if parts.username is not None:
            login = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
            encoded = b2a_base64(login, newline=False).decode()
            self.proxy_headers["proxy-authorization"] = Secret(f"Basic {encoded}")

    def _matches(self, rule: str) -> bool:
        """Whether a NO_PROXY entry covers the host: a name, a suffix, an address or a range."""
        rule = rule.lower().rpartition("://")[2].removesuffix(f":{self.port}").strip("[]")
        try:
            address = ipaddress.ip_address(self.host)
        except ValueError:
            return rule == "*" or f".{self.host}".endswith(f".{rule.lstrip('*.')}")
        with suppress(ValueError):
            return address in ipaddress.ip_network(rule, strict=False)
        return rule.endswith("*") and self.host.startswith(rule[:-1])


def _relevant(env: Mapping[str, str]) -> dict[str, str]:
    """By upper-case name. As in curl, the lower-case variable wins."""
    names = sorted(
        name for name in env if name.upper().endswith(("_PROXY", "CERT_FILE", "CERT_DIR"))
    )
    return {name.upper(): env[name] for name in names}


@lru_cache(maxsize=8)
def _tls_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Loading certificates is slow, so all clients share a context."""
    import ssl

    import certifi

    file = file or (None if folder else certifi.where())
    try:
        return ssl.create_default_context(cafile=file, capath=folder)
    except OSError as error:
        raise ConfigurationError(f"SSL_CERT_FILE ({file}) cannot be used: {error}") from None
