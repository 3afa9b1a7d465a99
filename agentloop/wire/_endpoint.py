"""A server that speaks a codec's API, and the URLs of its requests."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from urllib.parse import urlencode, urlsplit

from agentloop.provider import Usage
from agentloop.wire._codec import Target
from agentloop.wire.http._credentials import Credentials


@dataclass(frozen=True)
class Endpoint:
    """A server that speaks a codec's API.

    Attributes:
        provider: The client's name.
        url: Where requests are posted, unless the codec adds to it.
        headers: Each `Secret` among their values is scrubbed from errors.
        key_variable: Named in an `AuthError`, as the thing to check.
        cold_start_seconds: How long a 503 may mean that the server is still starting.
        request_id_headers: Where a reply may give its id.
        credentials: Gives the headers to add to a request, each time that one is sent: a
            signature, or a token that expires. It may block, or be async. If it has a method
            `renew(refused_headers)`, that is called after a 401. Errors never show its values.
        own_hosts: The vendor's own hosts, with their subdomains: `()` for a provider that has
            none. If this is given and `url` is elsewhere, `Usage.host` says where, so that the
            vendor's prices are not applied. This machine counts as a proxy for the vendor.
    """

    provider: str
    url: str = field(repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    key_variable: str | None = None
    hosted_tools: frozenset[str] = frozenset()
    reports_cost: bool = False
    cold_start_seconds: float = 0.0
    request_id_headers: tuple[str, ...] = ("x-request-id", "request-id")
    credentials: Credentials | None = field(default=None, repr=False)
    own_hosts: tuple[str, ...] | None = None

    @cached_property
    def other_host(self) -> str | None:
        """The host of `url`, if it is known not to be the vendor's."""
        host = urlsplit(self.url).hostname
        if self.own_hosts is None or host in (None, "localhost", "127.0.0.1", "::1"):
            return None
        return None if f".{host}".endswith(tuple(f".{own}" for own in self.own_hosts)) else host

    def attributed(self, usage: Usage) -> Usage:
        """The usage, with `host` set if that is not the vendor's."""
        return usage.model_copy(update={"host": self.other_host}) if self.other_host else usage

    def url_of(self, target: Target) -> str:
        """The URL with a request's own path and query."""
        if not (target.path or target.query):
            return self.url
        return join_url(self.url, f"{target.path}?{urlencode(target.query)}")


def join_url(base: str, path: str) -> str:
    """Add `path` to a base URL, unless the URL ends in it already.

    Either may have a query. Both are kept as they were written, but where they share a name, the
    value is the one in `path`.
    """
    start, _, base_query = base.partition("#")[0].partition("?")
    path, _, path_query = path.partition("?")
    if path:
        # Google's APIs add a method to the last segment, as in ":generateContent".
        path = path if path.startswith(("/", ":")) else f"/{path}"
        start = start.rstrip("/")
        if urlsplit(start).path.endswith(path):
            start = start.removesuffix(path)
    added = [field for field in path_query.split("&") if field]
    names = {field.partition("=")[0] for field in added}
    kept = [field for field in base_query.split("&") if field.partition("=")[0] not in names]
    query = "&".join(filter(None, (*kept, *added)))
    return f"{start}{path}{'?' if query else ''}{query}"
