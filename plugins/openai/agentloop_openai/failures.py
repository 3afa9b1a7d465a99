"""The error codes of OpenAI's APIs, and of the servers that copy them."""

from typing import Any

from agentloop import errors
from agentloop.wire import error_class, error_message

_BY_CODE: dict[str, type[errors.ProviderError]] = {
    "context_length_exceeded": errors.ContextLengthExceeded,
    "insufficient_quota": errors.InsufficientCredits,
    "invalid_api_key": errors.AuthError,
    "model_not_found": errors.ModelNotFound,
    "rate_limit_exceeded": errors.RateLimited,
}


def classify(body: Any, status: int | None) -> errors.ProviderError:
    """The error that a body stands for."""
    detail = body.get("error") if isinstance(body, dict) else None
    labels = (
        [str(detail.get(name)) for name in ("code", "type")] if isinstance(detail, dict) else []
    )
    kind = next((_BY_CODE[label] for label in labels if label in _BY_CODE), error_class(status))
    return kind(error_message(body))
