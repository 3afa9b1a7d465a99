"""Tool-using LLM conversations on any provider, with every attempt and token accounted for."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from agentloop.agent import Agent, run_conversation_result
from agentloop.config import Settings, build_client
from agentloop.decisions import Allow, Ask, Deny
from agentloop.errors import AgentLoopError, ApprovalRequired, ToolError
from agentloop.provider import HostedTool, ModelOptions
from agentloop.scope import current_call
from agentloop.spending import SpendLimit
from agentloop.summary import ConversationResult, SummaryOptions
from agentloop.tools import tool
from agentloop.transcript import Transcript

if TYPE_CHECKING:
    from agentloop.compaction import Compaction
    from agentloop.fallback import Fallback
    from agentloop.hookspecs import hookimpl
    from agentloop.limiter import Limiter

__all__ = [
    "Agent",
    "AgentLoopError",
    "Allow",
    "ApprovalRequired",
    "Ask",
    "Compaction",
    "ConversationResult",
    "Deny",
    "Fallback",
    "HostedTool",
    "Limiter",
    "ModelOptions",
    "Settings",
    "SpendLimit",
    "SummaryOptions",
    "ToolError",
    "Transcript",
    "build_client",
    "current_call",
    "hookimpl",
    "run_conversation_result",
    "tool",
]

# Imported when first named, so that a program which has no use for them starts sooner.
_LAZY = {
    "Compaction": "compaction",
    "Fallback": "fallback",
    "Limiter": "limiter",
    "hookimpl": "hookspecs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _LAZY:
            raise AttributeError(f"module 'agentloop' has no attribute {name!r}")
        return getattr(import_module(f"agentloop.{_LAZY[name]}"), name)
