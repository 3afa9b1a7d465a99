"""The error codes of OpenAI's APIs, and of the servers that copy them."""

import re
from typing import Any

from agentloop import errors
from agentloop.wire import Json, error_class, error_message

Kind = type[errors.ProviderError]

LOADING_SECONDS = 300.0

_BY_LABEL: dict[str, Kind] = {
    "context_length_exceeded": errors.ContextLengthExceeded,
    "exceed_context_size_error": errors.ContextLengthExceeded,
    "insufficient_quota": errors.InsufficientCredits,
    "credit_balance_exhausted": errors.InsufficientCredits,
    "organization_usage_limit_exceeded": errors.InsufficientCredits,
    "invalid_api_key": errors.AuthError,
    "authentication_error": errors.AuthError,
    "model_not_found": errors.ModelNotFound,
    "invalid_model": errors.ModelNotFound,
    "DeploymentNotFound": errors.ModelNotFound,
    "rate_limit_exceeded": errors.RateLimited,
    "rate_limit_error": errors.RateLimited,
    "slow_down": errors.RateLimited,
    "server_is_overloaded": errors.ProviderUnavailable,
    # Groq refuses its own model's malformed call with a 400. Another sample may be sound.
    "tool_use_failed": errors.ResponseInvalid,
}

# Many servers give these faults no code of their own.
_BY_WORDING: dict[str, Kind] = {
    r"maximum context length|exceeds? the (available )?context|prompt is too long"
    r"|maximum model length|input token count.{0,40} exceeds"
    r"|reduce the length of the messages|no user query found": errors.ContextLengthExceeded,
    r"\bmodel\b.{0,200}(does not exist|not found)|not a valid model|model not exist": (
        errors.ModelNotFound
    ),
    r"API key not valid|pass a valid API key": errors.AuthError,
}
_REQUEST_AT_FAULT = r"invalid|image|policy|mismatch|content_filter"


def error_detail(body: Any) -> Json:
    """The object that describes the error. Gemini wraps it in a list, and some events are flat."""
    body = body[0] if isinstance(body, list) and body else body
    if not isinstance(body, dict):
        return {}
    return body["error"] if isinstance(body.get("error"), dict) else body


def classify(body: Any, status: int | None) -> errors.ProviderError:
    """The error that a body stands for. `status` is None for an error inside a 200."""
    detail, message = error_detail(body), error_message(body)
    labels = [str(detail.get(name)) for name in ("code", "type")]
    if status is None:
        numbers = [detail.get(name) for name in ("code", "status_code")]
        status = next((n for n in numbers if isinstance(n, int) and 400 <= n < 600), None)
    if status is None and re.search(_REQUEST_AT_FAULT, " ".join(labels)):
        status = 400
    kind = _by_label(labels) or _by_wording(message, status) or error_class(status)
    error = kind(message)
    if "unavailable_error" in labels and message == "Loading model":  # llama-server is starting
        error.patience_seconds = LOADING_SECONDS
    return error


def _by_label(labels: list[str]) -> Kind | None:
    kinds = [_BY_LABEL[label] for label in labels if label in _BY_LABEL]
    if errors.InsufficientCredits in kinds or labels[0].endswith("spend_limit_exceeded"):
        return errors.InsufficientCredits
    return kinds[0] if kinds else None


def _by_wording(message: str, status: int | None) -> Kind | None:
    if status in (None, 400, 404, 413, 422, 500):
        for wording, kind in _BY_WORDING.items():
            if re.search(wording, message[:2000], re.IGNORECASE):
                return kind
    return None
