"""Bedrock's exceptions. A status or a stream's event names the class, and wordings refine it."""

import re
from typing import Any

from agentloop import errors
from agentloop.wire import CONTEXT_OVERFLOW, error_class, error_message

Kind = type[errors.ProviderError]

# An imported model that has been idle is restored on the next request.
RESTORING_SECONDS = 300.0

_STATUS_OF_EXCEPTION = {
    "accessdeniedexception": 403,
    "modeltimeoutexception": 408,
    "resourcenotfoundexception": 404,
    "throttlingexception": 429,
    "validationexception": 400,
}
_BY_STATUS: dict[int | None, Kind] = {
    424: errors.ProviderUnavailable,  # the model failed
}
_OVERFLOW = (
    CONTEXT_OVERFLOW,
    r"too many input tokens|input tokens (exceed|limit)",  # Nova
    r"prompt.{0,20}expected maxLength|length limit exceeded|request (entity|body) (is )?too large",
)
# For requests that are refused as bad, whatever the model behind Bedrock has called them.
_BY_WORDING: dict[str, Kind] = {
    "|".join(_OVERFLOW): errors.ContextLengthExceeded,
    r"model identifier is invalid|could not resolve the foundation model|end of its life"
    r"|on-demand throughput isn.t supported|model.{0,40}(not found|legacy)": errors.ModelNotFound,
    r"operation not allowed|use case details": errors.AuthError,
    r"service quota": errors.RateLimited,
    r"produced invalid sequence|unexpected error during processing": errors.ProviderUnavailable,
}
_UNPAID = r"INVALID_PAYMENT_INSTRUMENT|valid payment instrument"


def classify(body: Any, status: int | None, exception: str = "") -> errors.ProviderError:
    """The error that a body stands for. Inside a stream there is an `exception`, and no status."""
    fields = body if isinstance(body, dict) else {}
    # The gateway in front of Bedrock writes the field with a capital.
    message = error_message(fields.get("Message") or body)
    if (original := fields.get("originalMessage")) and str(original) not in message:
        message = f"{message} {original}"
    status = status or _STATUS_OF_EXCEPTION.get(exception.lower())
    kind = _BY_STATUS.get(status) or error_class(status)
    opening = message[:2000]
    if re.search(_UNPAID, opening, re.I):
        kind = errors.InsufficientCredits
    elif kind is errors.BadRequestError or status in (None, 424):
        matches = (k for words, k in _BY_WORDING.items() if re.search(words, opening, re.I))
        kind = next(matches, kind)
    error = kind(message)
    if status == 429 and "not ready" in opening.lower():
        error.patience_seconds = RESTORING_SECONDS
    return error
