"""What HTTP itself says about a failure. Codecs refine it with their API's own codes."""

import math
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from typing import Any

from agentloop import errors

_BY_STATUS: dict[int | None, type[errors.ProviderError]] = {
    401: errors.AuthError,
    402: errors.InsufficientCredits,
    403: errors.AuthError,
    408: errors.ProviderTimeout,
    409: errors.ProviderUnavailable,
    413: errors.ContextLengthExceeded,
    429: errors.RateLimited,
    504: errors.ProviderTimeout,
}

CONTEXT_OVERFLOW = (
    r"(prompt|input) (is )?too long|exceed context limit|exceeded model token limit"
    r"|maximum (context|prompt|model) length|context[ _](length|window)[ _]exceeded"
    r"|(input|prompt) token count.{0,40} exceeds|too many total text bytes"
    r"|(exceeds?|greater than|longer than) the (available |model's )?context"
)
"""A regular expression for the usual ways to say that a prompt is too long. Ignore case."""


def error_class(status: int | None) -> type[errors.ProviderError]:
    """The error that a status usually means. A failure inside a 200 counts as the server's."""
    if status in _BY_STATUS:
        return _BY_STATUS[status]
    return errors.BadRequestError if status and 400 <= status < 500 else errors.ProviderUnavailable


def error_message(body: Any) -> str:
    """The sentence in an error body, wherever the usual layouts put it."""
    if isinstance(body, list) and body:
        return error_message(body[0])
    if isinstance(body, dict):
        for field in ("error", "message", "detail"):
            if body.get(field):
                return error_message(body[field])
    return str(body) if body else "no details given"


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a reply asks us to wait: given in milliseconds, seconds or as a date."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1.0)):
        with suppress(KeyError, ValueError):
            if not math.isnan(seconds := float(headers[name]) * unit):
                return max(seconds, 0.0)
    if "retry-after" in headers:
        with suppress(ValueError, OverflowError):
            if date := parsedate_tz(headers["retry-after"]):
                return max(mktime_tz(date) - time.time(), 0.0)
    return None
