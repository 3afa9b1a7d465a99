"""Classifies Google's errors: by their details, then their status, and last by their wording."""

import re
from typing import Any

from agentloop import errors
from agentloop.wire import Json, error_class, error_message

Kind = type[errors.ProviderError]

_BY_REASON: dict[str, Kind] = {
    "API_KEY_INVALID": errors.AuthError,
    "API_KEY_EXPIRED": errors.AuthError,
    "BILLING_DISABLED": errors.InsufficientCredits,
}
# For an error inside a stream, which may have a name and no number.
_STATUS_OF_NAME = {
    "INVALID_ARGUMENT": 400,
    "FAILED_PRECONDITION": 400,
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "RESOURCE_EXHAUSTED": 429,
    "DEADLINE_EXCEEDED": 504,
}
_BY_STATUS: dict[int | None, Kind] = {
    499: errors.ProviderUnavailable,  # the server cancelled its own work
}
_OVERFLOW = (
    r"exceeds the maximum number of tokens|payload size exceeds|input context is too long"
    r"|(input|prompt) token count.{0,60}(exceeds|supports up to)"
)
_BY_WORDING: dict[tuple[int | None, str], Kind] = {
    (400, _OVERFLOW): errors.ContextLengthExceeded,
    (500, _OVERFLOW): errors.ContextLengthExceeded,
    (400, r"API key (not valid|expired)"): errors.AuthError,
    (400, r"unexpected model name format"): errors.ModelNotFound,
    # An upload that has expired, or a bucket that is closed. The credentials are in order.
    (403, r"permission to access the file|storage\.objects\.get"): errors.BadRequestError,
    (404, r"\bmodels?\b"): errors.ModelNotFound,
    (429, r"credits are depleted|spend(ing)? cap"): errors.InsufficientCredits,
}


def classify(body: Any, status: int | None) -> errors.ProviderError:
    """The error that a body stands for. `status` is None for an error inside a 200."""
    body = body[0] if isinstance(body, list) and body else body
    fields = body.get("error") if isinstance(body, dict) else None
    fields = fields if isinstance(fields, dict) else {}
    details = [each for each in fields.get("details") or () if isinstance(each, dict)]
    code = fields.get("code")
    status = status or (code if isinstance(code, int) and code >= 400 else None)
    status = status or _STATUS_OF_NAME.get(str(fields.get("status")))
    message = error_message(body)
    if fields.get("type") == "insufficient_quota":  # gateways report theirs as OpenAI does
        return errors.InsufficientCredits(message)
    kind = _by_details(details) or _by_wording(message, status) or _BY_STATUS.get(status)
    return (kind or error_class(status))(message, retry_after=_delay(details, message))


def _by_details(details: list[Json]) -> Kind | None:
    for detail in details:
        if kind := _BY_REASON.get(str(detail.get("reason"))):
            return kind
        # A day's quota comes with a delay of some seconds too, after which it is still spent.
        if any("PerDay" in str(each.get("quotaId")) for each in detail.get("violations") or ()):
            return errors.InsufficientCredits
    return None


def _by_wording(message: str, status: int | None) -> Kind | None:
    for (usual_status, wording), kind in _BY_WORDING.items():
        if status == usual_status and re.search(wording, message[:2000], re.IGNORECASE):
            return kind
    return None


def _delay(details: list[Json], message: str) -> float | None:
    delays = [f"retry in {detail['retryDelay']}" for detail in details if "retryDelay" in detail]
    stated = re.search(r"retry in (\d{1,9}(\.\d+)?)s\b", " ".join([*delays, message[:2000]]))
    return float(stated[1]) if stated else None
