"""The hooks that an object may implement, and the questions that the deciding ones answer."""

from agentloop.hooks._questions import (
    QUESTIONS,
    AfterResponse,
    AfterTool,
    BeforePrompt,
    BeforeTool,
    CheckOutput,
    PrepareRequest,
    Question,
    Recover,
)
from agentloop.hooks._registry import WATCHERS, Registry, register
from agentloop.hooks._specs import HookSpecs, hookimpl

__all__ = [
    "QUESTIONS",
    "WATCHERS",
    "AfterResponse",
    "AfterTool",
    "BeforePrompt",
    "BeforeTool",
    "CheckOutput",
    "HookSpecs",
    "PrepareRequest",
    "Question",
    "Recover",
    "Registry",
    "hookimpl",
    "register",
]
