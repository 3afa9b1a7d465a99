"""Replies as vLLM gives them, for the conformance suite."""

from typing import Any

from agentloop_openai.testing import CHAT_SAMPLES, chat_reply, error_reply

from agentloop import errors
from agentloop.provider import StopReason
from agentloop.testing import Reply

TOO_LONG = error_reply(
    400,
    "This model's maximum context length is 4096 tokens. However, your request has 5000 input "
    "tokens.",
    type="BadRequestError",
    code=400,
)

SAMPLES: list[tuple[Any, Any]] = [
    *CHAT_SAMPLES,
    (StopReason.ERROR, chat_reply("He", finish="abort")),
    (StopReason.UNKNOWN, chat_reply("He he he", finish="repetition")),
    (errors.ContextLengthExceeded, TOO_LONG),
    (errors.AuthError, Reply({"error": "Unauthorized"}, 401)),
    (errors.ModelNotFound, error_reply(404, "The model `x` does not exist.", code=404)),
    (errors.ProviderUnavailable, error_reply(200, type="InternalServerError", code=500)),
]
"""Outcomes and replies."""
