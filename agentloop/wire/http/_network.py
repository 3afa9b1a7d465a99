"""Reads the usual proxy and CA variables into httpx's settings.

httpx reads them only for a whole `Client`, only from the process, and fails on an IPv6 range.
"""

import ipaddress
import os
import re
import ssl
from collections import ChainMap
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache

import certifi
import httpx

from agentloop.config import Environment
from agentloop.errors import ConfigurationError
from agentloop.secret import Secret

_PORTS = {"http": 80, "https": 443}


def parse_url(text: str, base: str = "") -> httpx.URL:
    """Raise `ValueError` unless `text` is an http or https URL, or a reference from `base`."""
    try:
        url = httpx.URL(base).join(text) if base else httpx.URL(text)
    except httpx.InvalidURL:
        raise ValueError("its host or port is malformed") from None
    if url.scheme not in _PORTS or not url.host or not 0 < port_of(url) < 2**16:
        raise ValueError("it must start with http:// or https://, and name a host")
    return url


def port_of(url: httpx.URL) -> int:
    """The port, also where the scheme implies it."""
    return _PORTS[url.scheme] if url.port is None else url.port


class Network:
    """The proxy and certificates for a URL. The process's variables fill in for those not given."""

    proxy: httpx.Proxy | None = None
    proxy_address: str | None = None
    secrets: tuple[str, ...] = ()

    def __init__(self, url: httpx.URL, given: Mapping[str, str]) -> None:
        env = Environment(ChainMap(_relevant(given), _relevant(os.environ)))
        self._authorities = env.get("SSL_CERT_FILE"), env.get("SSL_CERT_DIR")
        # Left to itself, httpx would load certificates for plain http too.
        unused = url.scheme == "http"
        self.tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT) if unused else self._trusted()
        variable = next((v for v in (f"{url.scheme.upper()}_PROXY", "ALL_PROXY") if v in env), None)
        exceptions = re.findall(r"[^\s,;]+", env.get("NO_PROXY", ""))
        if variable and not any(_covers(rule, url) for rule in exceptions):
            self._use_proxy(variable, env)

    def _trusted(self) -> ssl.SSLContext:
        return _tls_context(*self._authorities)

    def _use_proxy(self, variable: str, env: Environment) -> None:
        text = Secret(("" if "://" in env[variable] else "http://") + env[variable])
        try:
            url = parse_url(text)
            # A bare "/", "?" or "#" in a password makes the login look like the host and port.
            if "@" in text and not url.userinfo:
                raise ValueError
        except ValueError:
            raise ConfigurationError(
                f"{variable} must be an http:// or https:// URL, with any login percent-encoded. "
                "For another kind of proxy, pass an httpx client as http_client."
            ) from None
        tls = self._trusted() if url.scheme == "https" else None
        self.proxy = httpx.Proxy(url, ssl_context=tls)
        self.proxy_address, self.secrets = f"{url.host}:{port_of(url)}", (Secret(url.password),)


def _covers(rule: str, url: httpx.URL) -> bool:
    """Whether a NO_PROXY entry covers the host: a name, a suffix, an address or a range."""
    rule = rule.lower().rpartition("://")[2].removesuffix(f":{port_of(url)}").strip("[]")
    try:
        address = ipaddress.ip_address(url.host)
    except ValueError:
        return rule == "*" or f".{url.host}".endswith(f".{rule.lstrip('*.')}")
    with suppress(ValueError):
        return address in ipaddress.ip_network(rule, strict=False)
    return rule.endswith("*") and url.host.startswith(rule[:-1])


def _relevant(env: Mapping[str, str]) -> dict[str, str]:
    """By upper-case name. As in curl, the lower-case variable wins."""
    names = sorted(
        name for name in env if name.upper().endswith(("_PROXY", "CERT_FILE", "CERT_DIR"))
    )
    return {name.upper(): env[name] for name in names}


@lru_cache(maxsize=8)
def _tls_context(file: str | None, folder: str | None) -> ssl.SSLContext:
    """Loading certificates is slow, so all clients share a context."""
    file = file or (None if folder else certifi.where())
    try:
        return ssl.create_default_context(cafile=file, capath=folder)
    except OSError as error:
        raise ConfigurationError(f"SSL_CERT_FILE ({file}) cannot be used: {error}") from None
