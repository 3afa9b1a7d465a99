"""Makes `HostedTool`s whose options are checked, and in the one form that adapters translate."""

import re
from collections.abc import Iterable, Mapping
from typing import TypedDict

from agentloop import HostedTool
from agentloop.errors import ConfigurationError

_HOST = re.compile(r"[a-z0-9_-]+(\.[a-z0-9_-]+)*")
_LOCATION_FORMS = {
    "city": (r".+", "a name"),
    "region": (r".+", "a name"),
    "country": (r"[A-Za-z]{2}", 'a two-letter code, such as "GB"'),
    "timezone": (r"UTC|[A-Z]\w+(/[\w+-]+)+", 'an IANA name, such as "Europe/London"'),
}


class Location(TypedDict, total=False):
    """Roughly where the user is. `country` is a two-letter code, and `timezone` an IANA name."""

    city: str
    region: str
    country: str
    timezone: str


def web_search(
    *,
    allowed_domains: Iterable[str] | None = None,
    blocked_domains: Iterable[str] | None = None,
    max_uses: int | None = None,
    location: Location | None = None,
) -> HostedTool:
    """Let the model search the web.

    Args:
        allowed_domains: Search only these, with their subdomains.
        blocked_domains: Or search all but these.
        max_uses: The most searches in one model call.
        location: For local results.
    """
    return _tool(
        "web_search",
        **_domain_filter(allowed_domains, blocked_domains),
        max_uses=_count("max_uses", max_uses),
        location=_location(location),
    )


def web_fetch(
    *,
    allowed_domains: Iterable[str] | None = None,
    blocked_domains: Iterable[str] | None = None,
    max_uses: int | None = None,
    max_content_tokens: int | None = None,
) -> HostedTool:
    """Let the model read pages and PDFs by their URLs.

    Args:
        allowed_domains: Read only these, with their subdomains.
        blocked_domains: Or read all but these.
        max_uses: The most fetches in one model call.
        max_content_tokens: Where each page is cut off.
    """
    return _tool(
        "web_fetch",
        **_domain_filter(allowed_domains, blocked_domains),
        max_uses=_count("max_uses", max_uses),
        max_content_tokens=_count("max_content_tokens", max_content_tokens),
    )


def code_execution() -> HostedTool:
    """Let the model run code in the provider's sandbox."""
    return _tool("code_execution")


def _tool(kind: str, **options: object) -> HostedTool:
    return HostedTool(kind=kind, options={name: value for name, value in options.items() if value})


def _count(name: str, value: object) -> object:
    if value is not None and (type(value) is not int or value < 1):
        raise ConfigurationError(f"{name} must be a whole number above 0, not {value!r}.")
    return value


def _domain_filter(allowed: object, blocked: object) -> dict[str, list[str]]:
    lists = {
        "allowed_domains": _domains("allowed_domains", allowed),
        "blocked_domains": _domains("blocked_domains", blocked),
    }
    if allowed is not None and not lists["allowed_domains"]:
        # A provider would read an empty list as no filter at all.
        raise ConfigurationError("allowed_domains is empty: name a domain, or leave the tool out.")
    if all(lists.values()):
        raise ConfigurationError("Give allowed_domains or blocked_domains, but not both.")
    return lists


def _domains(name: str, entries: object) -> list[str]:
    if entries is None:
        return []
    if isinstance(entries, str) or not isinstance(entries, Iterable):
        raise ConfigurationError(f'{name} must be a list, such as ["example.com"].')
    return list(dict.fromkeys(_domain(name, entry) for entry in entries))


def _domain(name: str, entry: object) -> str:
    """Take a domain as people paste it. An entry that could match nothing is an error."""
    if isinstance(entry, str):
        host, _, path = re.sub(r"(?i)^https?://", "", entry.strip()).partition("/")
        try:
            host = host.removesuffix(".").encode("idna").decode().lower()
        except UnicodeError:
            host = ""
        if _HOST.fullmatch(host) and not re.search(r"[\s?#]", path):
            return f"{host}/{path}".rstrip("/")
    raise ConfigurationError(
        f'{name} holds {entry!r}, which is no domain. Write it like "example.com", which covers '
        "its subdomains too."
    )


def _location(location: Mapping[str, object] | None) -> dict[str, str] | None:
    if location is None:
        return None
    if not isinstance(location, Mapping) or location.keys() - _LOCATION_FORMS.keys():
        raise ConfigurationError(f"location is a dict with any of: {', '.join(_LOCATION_FORMS)}.")
    checked = {}
    for field, value in location.items():
        pattern, form = _LOCATION_FORMS[field]
        if not (isinstance(value, str) and re.fullmatch(pattern, value.strip())):
            raise ConfigurationError(f"The location's {field} must be {form}, not {value!r}.")
        checked[field] = value.strip().upper() if field == "country" else value.strip()
    return checked
