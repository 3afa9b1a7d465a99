"""Tool-using LLM conversations on any provider, with every attempt and token accounted for."""

from agentloop.agent import Agent, run_conversation_result
from agentloop.cache_watch import CacheWatch
from agentloop.compaction import Compaction
from agentloop.config import Settings, build_client
from agentloop.decisions import Allow, Ask, Deny, Result
from agentloop.errors import AgentLoopError, ApprovalRequired, ToolError
from agentloop.fallback import Fallback
from agentloop.hooks import hookimpl
from agentloop.limiter import Limiter
from agentloop.loop import LoopOptions, SpendLimit
from agentloop.provider import HostedTool, ModelOptions
from agentloop.scope import current_call
from agentloop.summary import ConversationResult, SummaryOptions
from agentloop.tools import tool
from agentloop.transcript import Transcript

__all__ = [
    "Agent",
    "AgentLoopError",
    "Allow",
    "ApprovalRequired",
    "Ask",
    "CacheWatch",
    "Compaction",
    "ConversationResult",
    "Deny",
    "Fallback",
    "HostedTool",
    "Limiter",
    "LoopOptions",
    "ModelOptions",
    "Result",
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
