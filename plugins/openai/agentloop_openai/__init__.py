"""OpenAI, and any server that speaks its APIs, as agentloop providers."""

from agentloop_openai.chat import ChatCodec, ChatQuirks
from agentloop_openai.providers import compatible, openai

__all__ = ["ChatCodec", "ChatQuirks", "compatible", "openai"]
