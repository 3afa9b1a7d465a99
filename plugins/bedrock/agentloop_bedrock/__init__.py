"""Amazon Bedrock's Converse API as an agentloop provider."""

from agentloop_bedrock.converse import ConverseCodec
from agentloop_bedrock.providers import bedrock

__all__ = ["ConverseCodec", "bedrock"]
