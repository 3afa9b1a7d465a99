"""The Vercel AI SDK's UI message stream, version 1, as the `ai` package 7 reads it.

A prompt's whole answer is one assistant message, with a step for each of the model's replies.
"""

from agentloop_web.ai_sdk.history import history
from agentloop_web.ai_sdk.reading import AISDKPost, resumed_span
from agentloop_web.ai_sdk.writing import AISDKWriter

__all__ = ["AISDKPost", "AISDKWriter", "history", "resumed_span"]
