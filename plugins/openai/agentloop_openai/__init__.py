"""OpenAI, and any server that speaks its APIs, as agentloop providers.

The other names are for the provider of a further server that speaks Chat Completions.
"""

from agentloop_openai.chat import ChatCodec
from agentloop_openai.client import MaxTokensFallback
from agentloop_openai.endpoints import find_endpoint
from agentloop_openai.providers import compatible, openai
from agentloop_openai.quirks import Quirks

__all__ = ["ChatCodec", "MaxTokensFallback", "Quirks", "compatible", "find_endpoint", "openai"]
