"""The error types of the Messages API, of the clouds that host it and of servers that copy it."""

import re
from typing import Any

from agentloop import errors
from agentloop.wire import error_class, error_message

_BY_LABEL: dict[str, type[errors.ProviderError]] = {
    "api_error": errors.ProviderUnavailable,
    "authentication_error": errors.AuthError,
    "billing_error": errors.InsufficientCredits,
    "contract_spend_limit_reached": errors.InsufficientCredits,
    "enforced_spend_limit_reached": errors.InsufficientCredits,
    "linked_organization_spend_limit_reached": errors.InsufficientCredits,
    "invalid_request_error": errors.BadRequestError,
    "not_found_error": errors.BadRequestError,
    "overloaded_error": errors.ProviderUnavailable,
    "permission_error": errors.AuthError,
    "rate_limit_error": errors.RateLimited,
    "request_too_large": errors.BadRequestError,
    "timeout_error": errors.ProviderTimeout,
    # llama-server
    "exceed_context_size_error": errors.ContextLengthExceeded,
    # Bedrock, inside a stream
    "modelTimeoutException": errors.ProviderTimeout,
    "throttlingException": errors.RateLimited,
    "validationException": errors.BadRequestError,
}
# These bad requests have no code of their own.
_BY_WORDING: dict[str, type[errors.ProviderError]] = {
    r"(prompt|input) is too long|exceed context limit": errors.ContextLengthExceeded,
    r"credit balance is too low|API usage limits": errors.InsufficientCredits,
    r"^model: |^model .* not found|^publisher model|model identifier is invalid": (
        errors.ModelNotFound
    ),
}


def classify(body: Any, status: int | None) -> errors.ProviderError:
    """The error that a body stands for."""
    labels = [_at(body, "error", "details", "error_code"), _at(body, "error", "type")]
    kind = next((_BY_LABEL[label] for label in labels if label in _BY_LABEL), error_class(status))
    message = error_message(body)
    if kind is errors.BadRequestError:
        matches = (k for words, k in _BY_WORDING.items() if re.search(words, message, re.I))
        kind = next(matches, kind)
    return kind(message, request_id=_at(body, "request_id"))


def _at(value: Any, *path: str) -> str | None:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, str) else None
