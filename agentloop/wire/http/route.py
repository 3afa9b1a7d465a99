"""The way to a server, as the usual proxy and CA variables describe it."""

import ipaddress
import os
import re
import ssl
from binascii import b2a_base64
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import httpx

from agentloop.config import Environment
from agentloop.errors import ConfigurationError


class Route:
    """The proxy and certificates for a URL. The process's variables fill in for those not given."""

    def __init__(self, url: httpx.URL, given: Mapping[str, str]) -> None:
        env = Environment(ChainMap(_relevant(given), _relevant(os.environ)))
        self.host, self.port = _address(url)
        self.first_hop = self.host, self.port
        self.proxy_headers: list[tuple[bytes, bytes]] | None = None
        self.tls: ssl.SSLContext | None = None
        if url.scheme == "https":
            self.tls = _tls_context(env.get("SSL_CERT_FILE"), env.get("SSL_CERT_DIR"))
        variable = next((v for v in (f"{url.scheme.upper()}_PROXY", "ALL_PROXY") if v in env), None)
        exceptions = re.findall(r"[^\s,;]+", env.get("NO_PROXY", ""))
        if variable and not any(map(self._matches, exceptions)):
            self._use_proxy(variable, env)

    def _use_proxy(self, variable: str, env: Environment) -> None:
        proxy = httpx.URL()
        with suppress(httpx.InvalidURL):
            proxy = httpx.URL(("" if "://" in env[variable] else "http://") + env[variable])
        # A bare "/", "?" or "#" in a password makes the login look like the host and port.
        login_misread = "@" in env[variable] and not proxy.userinfo
        if proxy.scheme != "http" or not proxy.host or login_misread or (proxy.port or 0) >= 2**16:
            raise ConfigurationError(
                f"{variable} must be an http:// URL, with any login percent-encoded. For another "
                "kind of proxy, pass an httpx client as http_client."
            )
        self.first_hop, self.proxy_headers = _address(proxy), []
        if proxy.userinfo:
            login = b2a_base64(f"{proxy.username}:{proxy.password}".encode(), newline=False)
            self.proxy_headers.append((b"proxy-authorization", b"Basic " + login))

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


def _address(url: httpx.URL) -> tuple[str, int]:
    return url.raw_host.decode(), url.port or (443 if url.scheme == "https" else 80)


@lru_cache(maxsize=8)
def _tls_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Loading certificates is slow, so all clients share a context."""
    if not (file or folder):
        return httpx.create_ssl_context(trust_env=False)
    try:
        return ssl.create_default_context(cafile=file, capath=folder)
    except OSError as error:
        raise ConfigurationError(f"SSL_CERT_FILE ({file}) cannot be used: {error}") from None
