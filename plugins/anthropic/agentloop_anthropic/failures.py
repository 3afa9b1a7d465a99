"""The error types of the Messages API, of the clouds that host it and of servers that copy it."""

import re
from typing import Any

from agentloop import errors
from agentloop.wire import CONTEXT_OVERFLOW, error_class, error_message, text_at, value_at

Kind = type[errors.ProviderError]

LOADING_SECONDS = 300.0

_BY_LABEL: dict[str, Kind] = {
    "authentication_error": errors.AuthError,
    "billing_error": errors.InsufficientCredits,
    "overloaded_error": errors.ProviderUnavailable,
    "permission_error": errors.AuthError,
    "rate_limit_error": errors.RateLimited,
    "request_too_large": errors.ContextLengthExceeded,
    "timeout_error": errors.ProviderTimeout,
    # Codes, which say more than the type that they come with
    "cmek_key_unreachable": errors.ProviderUnavailable,
    "compaction_unavailable": errors.ProviderUnavailable,
    "contract_spend_limit_reached": errors.InsufficientCredits,
    "document_text_limit_exceeded": errors.ContextLengthExceeded,
    "enforced_spend_limit_reached": errors.InsufficientCredits,
    "linked_organization_spend_limit_reached": errors.InsufficientCredits,
    "request_body_timeout": errors.ProviderTimeout,
    "request_body_too_large_after_decoding": errors.ContextLengthExceeded,
    "request_json_values_limit_exceeded": errors.ContextLengthExceeded,
    "schema_compilation_rate_limit_exceeded": errors.RateLimited,
    "storage_not_ready": errors.ProviderUnavailable,
    # Gateways and llama-server
    "context_length_exceeded": errors.ContextLengthExceeded,
    "exceed_context_size_error": errors.ContextLengthExceeded,
    "insufficient_quota": errors.InsufficientCredits,
    # Bedrock, inside a stream
    "modelTimeoutException": errors.ProviderTimeout,
    "throttlingException": errors.RateLimited,
}
# Other servers give these types to any failure, so they count only where there is no status.
_STATUS_OF_LABEL = {
    "invalid_request_error": 400,
    "not_found_error": 404,
    "validationException": 400,
}
_BY_STATUS: dict[int | None, Kind] = {
    424: errors.ProviderUnavailable,  # Bedrock's model failed
}
_OVERFLOW = (
    CONTEXT_OVERFLOW,
    r"context window exceeds limit",  # MiniMax
    r"range of input length",  # Qwen
    r"prompt exceeds max length",  # Z.ai
)
# These bad requests have no code of their own.
_BY_WORDING: dict[str, Kind] = {
    "|".join(_OVERFLOW): errors.ContextLengthExceeded,
    r"credit balance is too low|API usage limits": errors.InsufficientCredits,
    r"^model: |^model .* not found|^publisher model|model identifier is invalid": (
        errors.ModelNotFound
    ),
}


def classify(body: Any, status: int | None) -> errors.ProviderError:
    """The error that a body stands for. `status` is None for an error inside a 200."""
    paths = ("details", "error_code"), ("code",), ("type",)
    labels = [text_at(body, "error", *path) or "" for path in paths]
    status = status or _stated_status(body) or _STATUS_OF_LABEL.get(labels[-1])
    usual = _BY_STATUS.get(status) or error_class(status)
    kind = next((_BY_LABEL[label] for label in labels if label in _BY_LABEL), usual)
    message = error_message(body)
    # Gateways pass a refusal on as their own failure, with a 500 or inside a stream.
    if kind is errors.BadRequestError or (kind is usual and status in (None, 500)):
        matches = (k for words, k in _BY_WORDING.items() if re.search(words, message[:2000], re.I))
        kind = next(matches, kind)
    error = kind(message, request_id=text_at(body, "request_id"))
    if message == "Loading model":  # llama-server is starting
        error.patience_seconds = LOADING_SECONDS
    return error


def _stated_status(body: Any) -> int | None:
    code = value_at(body, "error", "code")
    return code if isinstance(code, int) and 400 <= code < 600 else None
