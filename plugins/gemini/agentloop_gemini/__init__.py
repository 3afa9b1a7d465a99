"""Gemini's generateContent API as an agentloop provider."""

from agentloop_gemini.codec import GeminiCodec
from agentloop_gemini.providers import gemini

__all__ = ["GeminiCodec", "gemini"]
