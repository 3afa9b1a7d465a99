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
    "model_context_window_exceeded": errors.ContextLengthExceeded,
    "model_max_prompt_tokens_exceeded": errors.ContextLengthExceeded,
    "request_too_large": errors.ContextLengthExceeded,
    "tokens_limit_reached": errors.ContextLengthExceeded,
    "exceeded_current_quota_error": errors.InsufficientCredits,
    "billing_hard_limit_reached": errors.InsufficientCredits,
    "Arrearage": errors.InsufficientCredits,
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
    "engine_overloaded_error": errors.ProviderUnavailable,
    "overloaded_error": errors.ProviderUnavailable,
    "capacity_exceeded": errors.ProviderUnavailable,
    # Groq refuses its own model's malformed output with a 400. Another sample may be sound.
    "tool_use_failed": errors.ResponseInvalid,
    "json_validate_failed": errors.ResponseInvalid,
    "output_parse_failed": errors.ResponseInvalid,
    "schema_enforcement_failed": errors.ResponseInvalid,
}

_OVERFLOWS = (
    r"maximum (context|prompt|model|input) length|max(imum)? allowed input length",
    r"(exceed\w*|(long|great|larg)er than).{0,50}context(?! deadline)",
    r"context.(window|length|size|limit).{0,30}exceed|context length of only|context overflow",
    r"(prompt|input|conversation)( is)? too (long|large)|prompt exceeds max",
    r"(input|prompt) (token count|tokens|length).{0,40} exceed|exceeded model token limit",
    r"reduce the length of the messages|range of input length|total message token length",
    r"max_new_tokens. must be <= \d+. given|.inputs. must have less than",
    r"tokens.{0,30} exceeds? max message tokens|(max_prompt_tokens|max_seq_len|max_model_len)\b",
    r"no user query found",  # what is left when Ollama has cut the prompt
    "\u8d85\u957f|\u4e0a\u4e0b\u6587.{0,10}\u8d85",  # "too long" and "context ... exceeds"
)
# Many servers give these faults no code of their own.
_BY_WORDING: dict[str, Kind] = {
    "|".join(_OVERFLOWS): errors.ContextLengthExceeded,
    r"\bmodel\b.{0,200}(does not exist|not found)|not a valid model|model not exist": (
        errors.ModelNotFound
    ),
    r"API key not valid|pass a valid API key": errors.AuthError,
}
# These come as rate limits, but no wait helps.
_LASTING: dict[str, Kind] = {
    r"request too large for": errors.ContextLengthExceeded,  # than a minute's tokens
    r"insufficient (balance|credits?)|used all available credits|credit balance is too low": (
        errors.InsufficientCredits
    ),
}
_BY_STATUS: dict[int | None, Kind] = {
    498: errors.ProviderUnavailable,  # Groq's flex tier is full
}
_REQUEST_AT_FAULT = r"invalid|image|policy|mismatch|content_filter"
_MAX_CHARACTERS_READ = 2000


def failure_in(reply: Json) -> Json | None:
    """The error that a 200's reply, choice or chunk holds, if any."""
    if reply.get("error") or reply.get("object") == "error":
        return reply
    if (minimax := reply.get("base_resp")) and minimax.get("status_code"):
        return {"message": minimax.get("status_msg")}
    return None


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
    if in_band := status is None:
        numbers = [detail.get(name) for name in ("code", "status_code")]
        status = next((n for n in numbers if isinstance(n, int) and 400 <= n < 600), None)
    if status is None and re.search(_REQUEST_AT_FAULT, " ".join(labels)):
        status = 400
    if isinstance(param := detail.get("param"), str) and param not in message:
        message = f"{message} (param: '{param}')"
    kind = _first_match(_LASTING, message) or _by_label(labels)
    if kind is None and status in (None, 400, 404, 413, 422, 500):
        kind = _first_match(_BY_WORDING, message)
    error = (kind or _BY_STATUS.get(status) or error_class(status))(message)
    error.retry_after = _stated_wait(detail, message if in_band else "")
    if "unavailable_error" in labels and message == "Loading model":  # llama-server is starting
        error.patience_seconds = LOADING_SECONDS
    return error


def _by_label(labels: list[str]) -> Kind | None:
    kinds = [_BY_LABEL[label] for label in labels if label in _BY_LABEL]
    if errors.InsufficientCredits in kinds or labels[0].endswith("spend_limit_exceeded"):
        return errors.InsufficientCredits
    return kinds[0] if kinds else None


def _first_match(wordings: dict[str, Kind], message: str) -> Kind | None:
    start = message[:_MAX_CHARACTERS_READ]
    return next((kind for form, kind in wordings.items() if re.search(form, start, re.I)), None)


def _stated_wait(detail: Json, message: str) -> float | None:
    """Gemini has the wait in the body. An error inside a 200 has it only in its message."""
    details = detail.get("details")
    listed = (
        [each for each in details if isinstance(each, dict)] if isinstance(details, list) else []
    )
    delay = next((each["retryDelay"] for each in listed if "retryDelay" in each), None)
    said = f"retry in {delay}" if delay else message[:_MAX_CHARACTERS_READ]
    if match := re.search(r"(?:try again|retry) (?:in|after) (\d+(?:\.\d+)?) ?(ms|s)", said):
        return float(match[1]) / (1000 if match[2] == "ms" else 1)
    return None
