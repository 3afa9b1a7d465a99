"""Small tools, hooks and replies that many tests share."""

import pytest

from agentloop import Agent, ApprovalRequired, Transcript, hookimpl
from agentloop.provider import ModelResponse, StopReason, Usage
from agentloop.transcript import TextPart


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def reply(*content, stop=StopReason.END_TURN, **fields):
    parts = tuple(TextPart(text=part) if isinstance(part, str) else part for part in content)
    fields.setdefault("usage", Usage(input_tokens=10, output_tokens=5))
    return ModelResponse(content=parts, stop_reason=stop, **fields)


def results(transcript):
    return [result for message in transcript.messages for result in message.tool_results]


def chat_env(server, **more):
    """Variables for the provider `compatible` on a scripted server, with very short retry waits."""
    return {
        "LLM_PROVIDER": "compatible",
        "COMPATIBLE_BASE_URL": f"{server.url}/v1",
        "COMPATIBLE_MODEL": "scripted",
        "LLM_RETRY_WAIT_SECONDS": "0.001",
        **more,
    }


def chat_agent(server, tools=(), env=None, **arguments):
    return Agent.from_env(chat_env(server, **env or {}), tools, **arguments)


class Summaries(list):
    """A hook that keeps each summary."""

    @hookimpl
    def on_conversation_end(self, summary):
        self.append(summary)


def hook(**methods):
    """An object with these functions as its hooks."""
    return type("Hook", (), {name: staticmethod(hookimpl(f)) for name, f in methods.items()})()


def saved(transcript):
    return Transcript.model_validate_json(transcript.model_dump_json())


def pause(mode, agent, start="Go", **options):
    with pytest.raises(ApprovalRequired) as caught:
        mode.run(agent, start, **options)
    return caught.value
