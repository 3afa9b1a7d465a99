"""Our facts under their OpenTelemetry names. The SDK's constants for these are deprecated."""

import json
from typing import Any

from agentloop.provider import AttemptRecord, ModelRequest, ModelResponse, Usage
from agentloop.summary import ConversationContext, ConversationSummary, FailureCount

Attributes = dict[str, Any]


def known(attributes: Attributes) -> Attributes:
    """Without those that are None, which OpenTelemetry refuses."""
    return {name: value for name, value in attributes.items() if value is not None}


def labels(context: ConversationContext) -> Attributes:
    """What all of a run's spans and metrics carry. Ids would make a metric series of each run."""
    return {
        "gen_ai.provider.name": context.provider,
        "gen_ai.request.model": context.model,
        "gen_ai.agent.name": context.agent_name,
    }


def of_request(request: ModelRequest) -> Attributes:
    """The settings of a model call."""
    return {
        "gen_ai.request.max_tokens": request.max_tokens,
        "gen_ai.request.temperature": request.temperature,
        "gen_ai.output.type": "json" if request.output_schema else None,
    }


def of_response(response: ModelResponse) -> Attributes:
    """What came of a model call."""
    return {
        "gen_ai.response.finish_reasons": [response.stop_reason.value],
        "agentloop.request_id": response.request_id,
        "agentloop.attempts": response.attempts,
    }


def of_author(provider: str | None, model: str | None) -> Attributes:
    """Who answered an attempt, as far as that is known."""
    return known({"gen_ai.provider.name": provider or None, "gen_ai.response.model": model or None})


def of_summary(summary: ConversationSummary) -> Attributes:
    """What came of a run."""
    return {
        **of_usage(summary.usage),
        "agentloop.status": summary.status.value,
        "agentloop.iterations": summary.iterations,
        "agentloop.retries": summary.provider_retries,
        "agentloop.handoffs": summary.handoffs or None,
        "agentloop.compactions": summary.compactions or None,
        "agentloop.steering_messages": summary.steering_messages or None,
        "agentloop.stalled": summary.stalled,
        "agentloop.estimated_cost_usd": summary.estimated_cost_usd,
        "agentloop.spent_usd": summary.spent.usd,
    }


def of_failure(failure: AttemptRecord | FailureCount) -> Attributes:
    """How an attempt failed."""
    return {
        "error.type": failure.error_type,
        "agentloop.phase": failure.phase,
        "agentloop.request_sent": failure.request_sent,
    }


def of_attempt(attempt: AttemptRecord) -> Attributes:
    """One failed attempt in full."""
    return {
        **of_failure(attempt),
        "http.response.status_code": attempt.status_code,
        "agentloop.request_id": attempt.request_id,
        "agentloop.attempts": attempt.attempt,
    }


def as_messages(parts: object, **fields: str) -> str | None:
    """One message of disclosed parts, in the conventions' JSON. None if they are withheld."""
    return None if parts is None else json.dumps([{**fields, "parts": parts}], ensure_ascii=False)


def as_instructions(text: object) -> str | None:
    """A disclosed system prompt, likewise."""
    parts = [{"type": "text", "content": text}]
    return None if text is None else json.dumps(parts, ensure_ascii=False)


def of_usage(usage: Usage) -> Attributes:
    """What a model call or a run used."""
    return {
        "gen_ai.usage.input_tokens": usage.total_input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cache_read_tokens,
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
        "agentloop.cost_usd": usage.cost_usd,
    }
