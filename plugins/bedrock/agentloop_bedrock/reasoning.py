"""Each family has its own fields for reasoning, which Converse passes on unread."""

from collections.abc import Callable, Sequence

from agentloop.provider import ModelRequest
from agentloop.transcript import Message, Origin
from agentloop.wire import Json
from agentloop_bedrock.models import Reasoning

IsReplayed = Callable[[Origin], bool]

MIN_BUDGET = 1024
_BUDGETS = {"minimal": MIN_BUDGET, "low": 2048, "medium": 4096, "high": 8000, "xhigh": 16_000}
_MAX_BUDGET = 32_000


def fields_for(
    style: Reasoning, effort: str, request: ModelRequest, limit: int, is_replayed: IsReplayed
) -> Json | None:
    """The `additionalModelRequestFields` for an effort, or None if this request cannot have it."""
    forced = request.tool_choice == "required"  # Claude cannot think before a forced call
    if style == "adaptive":
        thinking = {"type": "adaptive", "display": "summarized"}
        return {"output_config": {"effort": effort}} | ({} if forced else {"thinking": thinking})
    if style == "budget":
        if effort == "none":
            return {}
        possible = limit > MIN_BUDGET and not forced
        if not (possible and _began_with_thinking(request.messages, is_replayed)):
            return None
        # Thinking counts against the limit, so half of that is kept for the answer.
        tokens = max(min(_BUDGETS.get(effort, _MAX_BUDGET), limit // 2), MIN_BUDGET)
        return {"thinking": {"type": "enabled", "budget_tokens": tokens}}
    if style == "nova":
        return {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": effort}}
    return {"reasoning": {"effort": effort}} if style == "nested" else {style: effort}


def _began_with_thinking(messages: Sequence[Message], is_replayed: IsReplayed) -> bool:
    """Older Claude refuses to start thinking in the middle of a round of tool calls."""
    first = None
    for message in reversed(messages):
        if message.tool_calls:
            first = message
        elif message.role == "assistant":
            break
    if first is None:
        return True
    origin = first.intact_origin()
    return bool(origin and is_replayed(origin) and first.content[0].type == "thinking")
