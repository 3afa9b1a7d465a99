"""Replies as OpenRouter gives them, for the conformance suite."""

from typing import Any

from agentloop_openai.testing import CHAT_SAMPLES, USAGE, chat_reply, error_reply

from agentloop import errors
from agentloop.provider import HostedTool, Usage

_SEARCHED = {**USAGE, "server_tool_use_details": {"web_search_requests": 1}}
_FETCHED = {**USAGE, "server_tool_use_details": {"tool_calls_executed": 1}}
_OWN_KEY = {"cost": 0.25, "is_byok": True, "cost_details": {"upstream_inference_cost": 5}}

SAMPLES: list[tuple[Any, Any]] = [
    *CHAT_SAMPLES,
    (
        Usage(input_tokens=10, output_tokens=5, cost_usd=0.25),
        chat_reply("Here.", usage={**USAGE, "cost": 0.25}),
    ),
    (
        Usage(input_tokens=10, output_tokens=5, cost_usd=5.25),
        chat_reply("Here.", usage={**USAGE, **_OWN_KEY}),
    ),
    (HostedTool(kind="web_search"), chat_reply("At six.", usage=_SEARCHED)),
    (Usage(input_tokens=10, output_tokens=5, web_searches=1), chat_reply("Six.", usage=_SEARCHED)),
    (HostedTool(kind="web_fetch"), chat_reply("At six.", usage=_FETCHED)),
    (errors.InsufficientCredits, error_reply(402, code=402)),
    (errors.RateLimited, error_reply(200, code=429)),
    (errors.ProviderUnavailable, error_reply(200, code=502)),
    (errors.BadRequestError, error_reply(403, code=403, metadata={"reasons": ["violence"]})),
    (errors.ModelNotFound, error_reply(400, "acme/none is not a valid model ID", code=400)),
    (
        errors.ContextLengthExceeded,
        error_reply(200, code=400, metadata={"error_type": "context_length_exceeded"}),
    ),
]
"""Outcomes and replies."""
