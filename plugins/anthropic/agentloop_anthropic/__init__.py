"""Anthropic's Messages API as an agentloop provider."""

from agentloop_anthropic.messages import MessagesCodec
from agentloop_anthropic.providers import anthropic

__all__ = ["MessagesCodec", "anthropic"]
